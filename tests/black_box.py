"""Hide a function from the tape, as compiled code would be hidden."""

import functools

import numpy as np


def black_box(function):
    """Return the same function, but one that turns its stand-ins into numbers first."""

    @functools.wraps(function)
    def call(*args, **options):
        plain = [np.asarray(one.__array__())[()] if hasattr(one, "tape") else one for one in args]
        return function(*plain, **options)

    return call
