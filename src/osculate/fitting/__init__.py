"""`curve_fit`, `fit_many` and their results."""
