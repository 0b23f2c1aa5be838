"""The time that a run spends inside the problem's own functions, which no solver can shorten."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any
from unittest.mock import patch


class Meter:
    """Decorates functions, and counts their outermost calls during `read`."""

    def __init__(self) -> None:
        self.listening, self.calls, self.seconds = False, 0, 0.0

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def metered(*arguments: Any, **keywords: Any) -> Any:
            if not self.listening:
                return function(*arguments, **keywords)
            self.listening, begun = False, time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self.seconds += time.perf_counter() - begun
                self.listening, self.calls = True, self.calls + 1

        return metered

    def read(self, run: Callable[[], Any]) -> tuple[int, float]:
        """Return the number of calls that `run` makes, and their share of its time."""
        self.listening, self.calls, self.seconds = True, 0, 0.0
        begun = time.perf_counter()
        run()
        self.listening = False
        return self.calls, self.seconds / (time.perf_counter() - begun)


METER = Meter()


def backward_passes_metered() -> Any:
    """Return a context in which each of autograd's passes counts as a call."""
    import torch

    return patch("torch.autograd.grad", METER(torch.autograd.grad))
