"""`fit_many`: one model, fitted separately to many traces."""
