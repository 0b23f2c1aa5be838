"""Searching for a start, outside the solvers."""
