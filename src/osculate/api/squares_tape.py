"""Trace the residuals of `least_squares`, for dense columns or for a sparse Jacobian."""

from osculate.problems.inputs import require_memory
from osculate.problems.squares import SquaresProblem
from osculate.tape.trace import Call

MOST_SCALARS = 200  # Variables. With more, a dense Jacobian is the last resort.
# Unless each residual has only its own data, a dense factor of this many operations, in this many
# variables, takes long enough to look for sparsity.
DEAR_FACTOR, SEVERAL_VARIABLES = 3e7, 32
MANY_VARIABLES = 1000  # From here on, a dense Jacobian's memory is worth a call to count the rows.


def trace_residuals(problem: SquaresProblem, call: Call) -> None:
    size = problem.parameters.size
    if size <= MOST_SCALARS and problem.pattern is None:
        problem.trace(call)
        tape = problem.tape and problem.tape.branch.tape
        if not tape or tape.is_pointwise or size <= SEVERAL_VARIABLES:
            return
        if tape.points * size**2 < DEAR_FACTOR:
            return
    dense = problem.tape
    problem.trace(call, scalars=False)
    if (dense or problem.pattern is not None) and not _is_sparse(problem):
        problem.tape = dense


def _is_sparse(problem: SquaresProblem) -> bool:
    return problem.tape is not None and problem.tape.branch.for_sparse_columns is not None


def require_room_for_jacobian(problem: SquaresProblem) -> None:
    size = problem.parameters.size
    if size > MANY_VARIABLES and problem.pattern is None and not _is_sparse(problem):
        advice = f"Give `jac_sparsity`. {problem.untraced or ''}".strip()
        require_memory(
            3.0 * (problem.points + 2 * size) * size, "A dense Jacobian of this size", advice
        )
