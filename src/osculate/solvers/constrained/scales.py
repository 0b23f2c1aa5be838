"""The units in which the variables, the objective and each constraint are all of about one size."""

from typing import NamedTuple

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import kernel
from osculate.linalg.triplets import Triplets
from osculate.solvers.constrained.program import Iterate

FARTHEST_LIMIT = 10.0  # In lengths. A row that is flatter than this is scaled by its value.
STIFF_SHARE = 1e-3  # Where the gradient is under this share of the curvature, that sets the unit.


class Scales(NamedTuple):
    lengths: Array  # A large move of each variable,
    rows: Array  # and what it does to each constraint
    value: float  # and to the objective.


@kernel
def _complete(rows: Array, constraints: Array, last: Array) -> None:
    for i in range(len(rows)):
        rows[i] = max(rows[i], abs(constraints[i]) / FARTHEST_LIMIT)
        rows[i] = rows[i] if rows[i] > 0 else last[i]


def scales_at(point: Iterate, hessian: Triplets, lengths: Array, last: Scales) -> Scales:
    """What is zero here, and so has no scale, keeps its last one."""
    _complete(rows := point.jacobian.row_peaks(lengths), point.constraints, last.rows)
    value = NUMPY.largest(point.gradient * lengths)
    if STIFF_SHARE * NUMPY.largest(hessian.values) * NUMPY.largest(lengths) ** 2 > value:
        stiffness = hessian.row_peaks(lengths) * lengths
        stiffness.partition(middle := len(stiffness) // 2)
        median = stiffness[middle]
        value = max(value, STIFF_SHARE * median) if value else median or stiffness.max()
    return Scales(lengths, rows, float(value) or last.value)


def grown(point: Iterate, lengths: Array, last: Scales) -> Scales:
    """Return scales that only grow. A penalty on the violation then comes to mean one thing."""
    return Scales(lengths, np.maximum(last.rows, point.jacobian.row_peaks(lengths)), last.value)
