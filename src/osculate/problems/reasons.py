"""Why a run ended."""

from enum import IntEnum


class Reason(IntEnum):
    """Why a run ended. Only `CONVERGED` is a success."""

    CONVERGED = 0
    BUDGET = 1
    STALLED = 2
    NOT_FINITE = 3
    UNBOUNDED = 4
    BAD_GRADIENT = 5
    STOPPED = 6
    INTERRUPTED = 7
    PLATEAU = 8
    INFEASIBLE = 9

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")

    def __repr__(self) -> str:
        return f"Reason.{self.name}"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


Reason.__module__ = "osculate"  # Pickles hold this name.


class Halt(Exception):
    """Ends a run from any depth; the loop turns it into a result.

    With `has_advice`, the message says what to try, in place of the usual advice for its reason.
    """

    def __init__(self, reason: Reason, message: str, has_advice: bool = False) -> None:
        super().__init__(reason, message)
        self.reason, self.message, self.has_advice = reason, message, has_advice


def interruption() -> Halt:
    return Halt(Reason.INTERRUPTED, "Interrupted from the keyboard.")
