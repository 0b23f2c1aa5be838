"""Decorators, the cache and threads: the only package that knows Numba's internals."""
