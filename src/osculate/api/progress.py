"""What a person sees of a run: a live line on a terminal, or a table of iterations."""

import math
import shutil
import sys
import threading
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from osculate.api.results import Result


DELAY, PERIOD = 1.0, 0.1  # Seconds before the live line appears, and between its updates.


class Display:
    def is_due(self) -> bool:
        """Say whether a state is wanted now. Making one costs more than a small iteration."""
        return True

    def show(self, state: "Result", slope: float) -> None:
        """`slope` is the largest entry of the gradient that no bound holds."""
        raise NotImplementedError

    def close(self) -> None:
        """Leave the terminal as it was."""


def _objective(state: "Result") -> tuple[str, float]:
    return ("cost", float(state.cost)) if "cost" in state else ("value", float(state.fun))


class LiveLine(Display):
    width = 0

    def __init__(self) -> None:
        self.began = monotonic()
        self.due = self.began + DELAY

    def is_due(self) -> bool:
        return monotonic() >= self.due

    def show(self, state: "Result", slope: float) -> None:
        if threading.current_thread() is not threading.main_thread():
            self.due = math.inf  # Several threads would write over each other.
            return
        (name, value), now = _objective(state), monotonic()
        self.due = now + PERIOD
        line = (
            f"iteration {state.nit:,}  {name} {value:.8g}  gradient {slope:.1e}  "
            f"{state.nfev:,} calls  {now - self.began:.0f} s"
        )
        self._write(line[: shutil.get_terminal_size().columns - 1])

    def _write(self, line: str) -> None:
        print(f"\r{line:{self.width or 1}}", end="" if line else "\r", file=sys.stderr, flush=True)
        self.width = len(line)

    def close(self) -> None:
        self.due = math.inf
        if self.width:
            self._write("")


class Table(Display):
    last: float | None = None

    def show(self, state: "Result", slope: float) -> None:
        name, value = _objective(state)
        if self.last is None:
            print(f"{'iteration':>9} {'calls':>8} {name:>18} {'decrease':>10} {'gradient':>10}")
        fall = "" if self.last is None else f"{self.last - value:.2e}"
        print(f"{state.nit:9} {state.nfev:8} {value:18.10e} {fall:>10} {slope:10.2e}", flush=True)
        self.last = value


# The stream that was last asked whether it is a terminal, and its answer: asking is a system call.
_stream: Any = None
_is_terminal = False


def display_for(progress: Any) -> Display | None:
    """None chooses the live line if standard error is a terminal, and otherwise silence."""
    global _stream, _is_terminal
    if progress is None:
        if sys.stderr is not _stream:
            _stream = sys.stderr
            _is_terminal = hasattr(_stream, "isatty") and _stream.isatty()
        return LiveLine() if _is_terminal else None
    if progress not in (True, False, "table"):
        raise ValueError(f"`progress` must be True, False, None or 'table', not {progress!r}.")
    return Table() if progress == "table" else LiveLine() if progress else None
