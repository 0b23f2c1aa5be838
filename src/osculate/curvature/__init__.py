"""Curvature models: each says which way to go from a point."""
