"""The functions of NumPy and SciPy that the tape follows, each in terms of simpler ones."""
