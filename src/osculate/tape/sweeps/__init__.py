"""The compiled half of the tape: differentiate a graph of operations, schedule it, and run it."""
