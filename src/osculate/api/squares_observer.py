"""Let an observer watch a least-squares run."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from osculate.api.observers import Observer
from osculate.api.progress import LiveLine, display_for
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.paired import PairedDescent
from osculate.solvers.squares.run import runs_compiled
from osculate.solvers.squares.tall import CHUNK

if TYPE_CHECKING:
    from osculate.api.results import Result


def watch(
    problem: SquaresProblem,
    options: Options,
    progress: Any,
    callback: Any = None,
    keep: bool = False,
    translate: Callable[["Result"], "Result"] = lambda state: state,
) -> tuple[Options, Observer | None]:
    """Return the options with an observer, if one is wanted. The problem has its tape already."""
    display = display_for(progress)
    if callback is None and not keep:
        # A small taped fit is over long before a live line would show, unless it is watched.
        small = problem.tape is not None and problem.tape.branch.points <= CHUNK
        if display is None or (
            small and type(display) is LiveLine and runs_compiled(problem, options)
        ):
            return options, None
    observer = Observer(callback, keep, display)

    def observe(descent: PairedDescent) -> None:
        observer.notify(lambda: describe(descent), descent.optimality)

    def describe(descent: PairedDescent) -> "Result":
        from osculate.api import results  # It imports `scipy.optimize`, which takes long.

        counts = {"nit": descent.iterations, "nfev": descent.evaluations}
        state = results.Result(
            x=descent.point(), cost=descent.cost, optimality=descent.optimality(), **counts
        )
        if observer.parameters == ["intermediate_result"]:
            known = descent.source.known_residuals()
            state["fun"] = problem.residuals(state.x.copy()) if known is None else known.copy()
        return translate(state)

    return options._replace(observer=observe), observer
