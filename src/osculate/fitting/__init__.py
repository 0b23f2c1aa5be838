"""Fitting models to data: one curve or millions, with their uncertainty."""
