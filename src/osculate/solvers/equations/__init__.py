"""Systems of equations, by Newton's method in a trust region."""
