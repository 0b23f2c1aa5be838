"""The caller's function, in any array library, as a problem for the solvers."""
