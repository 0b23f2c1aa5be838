"""`least_squares(stderr=True)`, where there are no constraints but bounds."""

import math

import numpy as np
import scipy.sparse

from osculate.arrays.space import Array
from osculate.problems.inputs import require_covariance_memory
from osculate.problems.losses import FOR_ERRORS
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.called import weighted_rows
from osculate.solvers.squares.outcome import Outcome


def standard_errors(problem: SquaresProblem, outcome: Outcome) -> dict[str, Array]:
    """Return the errors that `curve_fit` would give; NaN after a failure."""
    # These import much that a plain solve should not wait for.
    from osculate.sensitivity.constrained import fit_covariance
    from osculate.sensitivity.covariance import estimate

    size, movable = len(outcome.x), problem.parameters.movable
    require_covariance_memory(size)
    if outcome.reason != Reason.CONVERGED:
        covariance = np.full((size, size), math.nan)
    elif outcome.is_dense:
        covariance = estimate(problem, outcome, int(movable.sum()), False)[0]
    else:
        jacobian, weights = outcome.jacobian, problem.loss.weigh(outcome.residuals, FOR_ERRORS)[2]
        jacobian = jacobian if weights is None else weighted_rows(jacobian, weights)
        rows = scipy.sparse.csr_array(
            jacobian @ np.eye(size) if hasattr(jacobian, "matvec") else jacobian
        )
        no_normals = np.empty((0, size))
        covariance = fit_covariance(rows, outcome.residuals, problem.loss, no_normals, movable)
    return {"covariance": covariance, "stderr": np.sqrt(covariance.diagonal())}
