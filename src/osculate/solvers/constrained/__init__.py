"""Minimization under general constraints, by sequential quadratic programming."""
