"""The loops. Each is state, a step, and a status."""
