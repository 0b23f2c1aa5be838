"""What watches a run: the caller's callback, and the history."""

import inspect
from collections.abc import Callable
from typing import Any

from osculate.api.results import Result
from osculate.core.reasons import Halt, Reason


class Observer:
    """Is told of every iteration, with its state as a result."""

    def __init__(self, callback: Callable[..., Any] | None, keep: bool) -> None:
        self.callback, self.history = callback, list[Result]() if keep else None
        self.parameters = _parameter_names(callback) if callback is not None else []

    def record(self, state: Result) -> None:
        if self.history is not None:
            self.history.append(state)

    def notify(self, describe: Callable[[], Result]) -> None:
        """`describe` makes a fresh copy of the state, so a callback cannot spoil the history."""
        if self.history is not None:
            self.record(describe())
        if self.callback is None:
            return
        state = describe()
        try:
            if self.parameters == ["intermediate_result"]:
                self.callback(intermediate_result=state)
            elif len(self.parameters) != 2:
                self.callback(state.x)
            elif self.callback(state.x, state):  # The form of SciPy's trust-constr.
                raise StopIteration
        except StopIteration:
            raise Halt(Reason.STOPPED, "`callback` raised `StopIteration`.") from None


def _parameter_names(callback: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters that a call must fill, or of the only one."""
    if not callable(callback):
        raise TypeError(f"`callback` must be callable, not {callback!r}.")
    try:
        parameters = list(inspect.signature(callback).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return []
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [p.name for p in (parameters if len(parameters) == 1 else needed)]
