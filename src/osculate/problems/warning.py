"""Warnings that point at the caller's own line."""

import inspect
import warnings

# Our own frames, and those that may lie between them and the caller: `scipy.optimize.minimize`
# with one of our methods, and PyTorch's wrappers of `step`.
PASSED_OVER = ("osculate", "scipy", "torch", "contextlib")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Python shows a warning once for each line, so a line of ours would hide it from others."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in PASSED_OVER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
