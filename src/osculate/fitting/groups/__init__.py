"""Global fits: one model on many groups of points, with some parameters shared among them."""
