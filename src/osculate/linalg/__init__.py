"""Dense, banded, sparse and Schur solves, and truncated conjugate gradients."""
