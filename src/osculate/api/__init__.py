"""Front doors: check input, translate SciPy's names, choose a method, build the result."""
