"""What watches a run: the caller's callback, the history, and the display of progress."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from osculate.api.progress import Display, display_for
from osculate.problems.reasons import Halt, Reason

if TYPE_CHECKING:
    from osculate.api.results import Result


class Observer:
    """Is told of every iteration, with its state as a result."""

    def __init__(
        self,
        callback: Callable[..., Any] | None,
        keep: bool,
        display: Display | None,
        is_trust_constr: bool = False,
    ) -> None:
        """A callback of SciPy's trust-constr gets x and the state, and may return True to stop."""
        self.callback, self.display, self.is_trust_constr = callback, display, is_trust_constr
        self.history: list[Result] | None = [] if keep else None
        self.parameters = _parameter_names(callback) if callback is not None else []
        self.takes_state = len(self.parameters) == 2 or (is_trust_constr and _takes_two(callback))

    def record(self, describe: Callable[[], "Result"], slope: Callable[[], float]) -> None:
        if self.history is not None:
            self.history.append(describe())
        if self.display is not None and self.display.is_due():
            self.display.show(describe(), slope())

    def notify(self, describe: Callable[[], "Result"], slope: Callable[[], float]) -> None:
        """`describe` makes a fresh copy of the state, so a callback cannot spoil the history."""
        self.record(describe, slope)
        if self.callback is None:
            return
        state = describe()
        try:
            if self.parameters == ["intermediate_result"]:
                stop = self.callback(intermediate_result=state)
            else:
                stop = self.callback(state.x, *[state] * self.takes_state)
            if (self.is_trust_constr or self.takes_state) and stop:
                raise StopIteration
        except StopIteration:
            raise Halt(Reason.STOPPED, "`callback` raised `StopIteration`.") from None

    def close(self) -> None:
        if self.display is not None:
            self.display.close()


def observer_for(
    callback: Any, keep: bool, progress: Any, is_trust_constr: bool
) -> Observer | None:
    display = display_for(progress)
    unwatched = display is None and callback is None and not keep
    return None if unwatched else Observer(callback, keep, display, is_trust_constr)


def _takes_two(callback: Any) -> bool:
    try:
        inspect.signature(callback).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True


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
