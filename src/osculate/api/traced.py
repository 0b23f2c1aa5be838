"""Minimize a NumPy function on its tape, if it can be traced."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from osculate.api.assembly import METHOD_OPTIONS, METHODS
from osculate.api.economy import Economy
from osculate.api.options import Options
from osculate.api.results import Result
from osculate.api.running import solve
from osculate.api.selection import ALIASES, DENSE_SIZE, choose_method
from osculate.arrays.space import Array
from osculate.compiled.first_run import compile_ahead
from osculate.problems.bounds import Box
from osculate.problems.objective import Objective
from osculate.problems.taped import Restart, TapedObjective
from osculate.tape.function import FEW_VARIABLES, NOT_SMOOTH, TracedFunction, Untraceable
from osculate.tape.program import GRAPH_JOBS, PROGRAM_JOBS
from osculate.tape.trace import Call

FEWEST_CALLS = 4  # To record the function, check it twice, and evaluate the start.
MOST_RUNS = 4  # A restart leaves a point where the tape had no slope, or gives up Newton's method.


def _compile_solver(method: str) -> None:
    """Minimize a function that comes with its derivatives."""
    start, both = np.ones(2), lambda x: (x @ x, 2 * x)
    problem = Objective(both, True, lambda x: 2 * np.eye(2), None, start.shape, None)
    solve(problem, partial(problem.evaluate, start), start, method, method, {}, None)


FIRST_JOBS = [
    *GRAPH_JOBS,
    *(partial(_compile_solver, m) for m in ("bfgs", "newton")),
    *PROGRAM_JOBS,
]


@cache
def _prepare_kernels() -> None:
    compile_ahead(__name__, "the solvers for `minimize`")


class TracedAttempt:
    evaluations = 0  # Those that a failed attempt has spent.
    obstacle: str | None = None

    def __init__(
        self,
        unbound: tuple[Any, Any, Any],
        functions: tuple[Any, Any, Any],
        x: Array,
        box: Box | None,
    ) -> None:
        """`unbound` is `fun`, `args` and x's shape. `fun`, `hess` and `hessp` take a flat x."""
        fun, args, shape = unbound
        self.call = Call(fun, args, shape=shape)
        self.functions, self.x, self.box = functions, x, box

    def solve(
        self, method: Any, options: Options, callback: Callable[..., Any] | None
    ) -> Result | None:
        """Return None if the function must be taken as a black box."""
        x, (_, hess, hessp) = self.x, self.functions
        if (options.get("maxfev") or options.get("maxfun") or FEWEST_CALLS) < FEWEST_CALLS:
            return None
        with np.errstate(all="ignore"):
            inside = self.box.clip if self.box else None
            tape = TracedFunction(self.call, x, len(x) <= FEW_VARIABLES, 2, inside)
        self.evaluations, self.obstacle = 1, tape.obstacle
        if tape.obstacle or tape.branch.points != 1:
            return None
        _prepare_kernels()
        problem = TapedObjective(tape, *self.functions, self.call.shape or x.shape, self.box)
        is_open = method is None and not (hess or hessp or options.keys() & METHOD_OPTIONS)
        own_options = dict(options)
        try:
            if method is not None and hess is None and _has_matrix(tape, method):
                hess = problem.hess
            name, scipy_method = choose_method(method, own_options, len(x), self.box, hess, hessp)
            for _ in range(MOST_RUNS):
                economy = Economy(problem, name, own_options) if is_open else None
                first, begin = economy.method if economy else name, partial(problem.begin, x)
                try:
                    return solve(
                        problem, begin, x, first, scipy_method, own_options, callback, economy
                    )
                except Restart as restart:
                    (x,) = restart.args
            raise Untraceable(NOT_SMOOTH)
        except Untraceable as error:
            self.evaluations, self.obstacle = problem.evaluations, str(error)
            for key in options.keys() - own_options.keys():  # They have had their warning.
                del options[key]
            return None


def _has_matrix(tape: TracedFunction, method: Any) -> bool:
    """Say whether the method could use the Hessian's entries, and they are few enough."""
    name = str(method).lower()
    known = METHODS.get(ALIASES.get(name, name))
    if known is None or known.matrix != "hessian":
        return False
    return tape.branch.size <= DENSE_SIZE or tape.branch.for_sparse_hessian is not None
