"""The loop, and the rules for stepping and stopping that every method shares."""
