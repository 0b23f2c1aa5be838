"""Choose the method for a traced function by what it would cost.

Newton's method takes few steps, each with a Hessian and its factor. A quasi-Newton method takes
cheap ones, and nobody knows beforehand how many. So unless the Hessian is cheap, a run starts as
quasi-Newton, and changes over once its own progress shows that this would be sooner done.

Costs are in the tape's unit of work, about a tenth of a nanosecond. They are counted, not timed,
so the choice is the same on every machine.
"""

import math
from functools import cached_property

from osculate.api.assembly import METHODS
from osculate.api.options import Options
from osculate.problems.taped import DENSE_SHARE, Restart, TapedObjective
from osculate.solvers.minimize import Run
from osculate.steps.model import Model

MICROSECOND = 10**4
# The interpreter's share of a quasi-Newton step, of Newton's, and of a product with the Hessian.
QUASI_NEWTON_STEP, NEWTON_STEP, PRODUCT = 15 * MICROSECOND, 50 * MICROSECOND, 5 * MICROSECOND
PAIRS_WORK, CG_WORK = 60, 30  # For each variable, in a step of L-BFGS and of conjugate gradients.
FLOPS_PER_WORK, SPARSE_FLOPS_PER_WORK = 3.0, 0.3  # Of a dense factor, and of a sparse one.
# Building a Hessian costs this much for each row of the tape and each variable that has a node. For
# a sparse one: so much for each row, and this many gradients.
BUILDING, SPARSE_BUILDING, PATTERN_GRADIENTS = 1500, 40 * MICROSECOND, 80
NEWTON_STEPS = 10  # A usual number.
LEAST_STEPS, STEPS_PER_VARIABLE = 20, 4  # Those of a quasi-Newton method, with few variables.
PRODUCTS_PER_STEP = 2  # Those that Newton-CG takes in place of one quasi-Newton step.
WINDOW = 8  # The fewest steps whose gain tells the rate of convergence.
LEFT_AT_END = 1e-11  # The share of the fall that a quasi-Newton run leaves.
# The rate may yet improve, so a change must not cost more than this many times the run so far.
BOLDNESS = 3

# Iterations. Newton's long first steps can enter a valley that leads nowhere, and that BFGS avoids.
NEWTON_PATIENCE = 50


class Economy:
    """`watch` sees each iteration of a run, and may change its method."""

    def __init__(self, problem: TapedObjective, method: str, options: Options) -> None:
        """`method` is the quasi-Newton method that suits the size."""
        self.problem, self.method, self.options = problem, method, options
        self.branch = branch = problem.tape.branch
        self.gradient = branch.for_gradient.layout.point_work
        self.step = self.gradient + QUASI_NEWTON_STEP + PAIRS_WORK * branch.size
        rows = len(branch.tape.code)
        self.building = (
            BUILDING * rows * branch.size
            if branch.tape.scalars
            else SPARSE_BUILDING * rows + PATTERN_GRADIENTS * self.gradient
        )
        self.first_model: Model | None = None
        self.next_look = 2 * WINDOW
        usual = (LEAST_STEPS + STEPS_PER_VARIABLE * branch.size) * self.step
        is_open = branch.tape.scalars and not branch.tape.has_kinks and self.building < usual / 2
        if is_open and problem.runs == 0 and self.newton < usual:
            self.method = "newton"

    @cached_property
    def newton(self) -> float:
        """The cost of a run of Newton's method."""
        branch, size = self.branch, self.branch.size
        factor = size**3 / 3 / FLOPS_PER_WORK + CG_WORK * size**2
        if program := branch.for_small_hessian:
            hessian = program.layout.point_work
        elif sparse := branch.for_sparse_hessian:
            hessian, entries = sparse[0].layout.point_work, sparse[1].nnz
            if entries <= DENSE_SHARE * size**2:  # The fill is guessed as that of a plane mesh.
                factor = min(2 * entries**1.5, size**3 / 3) / SPARSE_FLOPS_PER_WORK
        else:
            hessian = size * (branch.for_hessian_product.layout.last_work + PRODUCT)
        return NEWTON_STEPS * (self.gradient + hessian + factor + NEWTON_STEP)

    def watch(self, run: Run) -> None:
        is_first_choice = self.method == "newton" and self.first_model is None
        allowed = self.options.get("maxiter", math.inf) - run.iterations
        if is_first_choice and NEWTON_PATIENCE < run.iterations < allowed / 2:
            if allowed < math.inf:
                self.options["maxiter"] = allowed
            raise Restart(self.problem.start)
        if run.iterations < self.next_look or self.method in ("newton", "hessian-free"):
            return
        self.next_look = run.iterations + max(WINDOW, run.iterations // 4)
        spent, left = self.problem.evaluations * self.step, self._steps_left(run)
        affordable = min(BOLDNESS * spent, left * self.step)
        if self.building > affordable / 2 or self.branch.tape.has_kinks:
            return
        product = self.branch.for_hessian_product.layout.last_work + CG_WORK * self.branch.size
        if self.newton < affordable:
            self._change(run, "newton")
        elif (
            PRODUCTS_PER_STEP * (product + 4 * PRODUCT) < self.step
            and self.newton > left * self.step
        ):
            self._change(run, "hessian-free")

    def _steps_left(self, run: Run) -> float:
        """Carry on the ratio of the last two gains, each over a quarter of the run."""
        values, now = run.stopping.values, run.point.value
        span = max(WINDOW, len(values) // 4)
        earlier, latest = values[-2 * span] - values[-span], values[-span] - now
        if not 0 < latest < earlier:
            return math.inf if latest > 0 else 0.0
        wanted = LEFT_AT_END * (run.stopping.first - now)
        return span * math.log(wanted / latest) / math.log(latest / earlier)

    def _change(self, run: Run, method: str) -> None:
        self.method, self.first_model = method, run.model
        run.model, run.control = METHODS[method].build(self.problem, self.options)
        run.restart()
