"""How far to go: the line search, the trust region and damping."""
