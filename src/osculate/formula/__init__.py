"""Formulas as models."""
