"""Least squares: one Gauss-Newton loop, over taped, dense, sparse and matrix-free Jacobians."""
