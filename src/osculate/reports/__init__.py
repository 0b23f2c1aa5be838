"""Fits and runs as text and pictures."""
