"""`check_derivatives`: name the entries where a gradient, Jacobian or Hessian is wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from osculate.api.foreign_inputs import flat_limits, open_library, with_arguments
from osculate.arrays.space import EPSILON, Array
from osculate.derivatives.differences import Differences
from osculate.derivatives.noise import noise_around
from osculate.derivatives.steps import central_offsets
from osculate.problems.inputs import bound_arrays, paired_bounds, require_finite, starting_point
from osculate.problems.libraries import library_of
from osculate.problems.objective import bind

MOST_SHOWN = 20
RELATIVE_TOLERANCE = 1e-6  # Beyond the differences' error. It passes a float32 constant's rounding.
LEAST_SIZE = 1e6  # Times the noise. A function that is zero at x still needs steps clear of it.
STEP_ATTEMPTS = 6  # To find each variable's step, with no earlier point to learn it from.
SECOND_STEP = 0.37  # Of the first. It is no simple fraction, so the two round independently.
ERROR_MARGIN = 10  # Over an estimate of the error, which is a single sample.


@dataclass(frozen=True)
class Mismatch:
    kind: str  # "gradient", "jacobian" or "hessian"
    index: tuple[int, ...]
    given: float
    expected: float


@dataclass(frozen=True)
class DerivativeCheck:
    """True if every entry agrees with differences. `wrong` lists those that do not."""

    checked: int
    wrong: list[Mismatch]

    @property
    def ok(self) -> bool:
        return not self.wrong

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"All {self.checked} entries agree with differences."
        lines = [
            f"  {one.kind}{list(one.index)} is {one.given:.8g}, "
            f"but differences give {one.expected:.8g}"
            for one in self.wrong[:MOST_SHOWN]
        ]
        more = ["  ..."] * (len(self.wrong) > MOST_SHOWN)
        return "\n".join([f"{len(self.wrong)} of {self.checked} entries are wrong:", *lines, *more])


def check_derivatives(
    fun: Callable[..., Any],
    x: Any,
    jac: Any = None,
    hess: Callable[..., Any] | None = None,
    hessp: Callable[..., Any] | None = None,
    args: Any = (),
    bounds: Any = None,
) -> DerivativeCheck:
    """Compare derivatives at `x` with differences, allowing for the differences' own error.

    `fun` returns a number, as for `minimize`, or a vector, as for `least_squares`; the other
    arguments are those of `minimize`. A Hessian is compared with differences of `jac`.

    Examples
    --------
    >>> check_derivatives(lambda x: x @ x, [1.0, 2.0], jac=lambda x: [2 * x[0], x[1]])
    1 of 2 entries are wrong:
      gradient[1] is 2, but differences give 4
    """
    if not (jac is True or callable(jac)):
        raise ValueError("Give `jac`: a function, or True if `fun` returns its derivative too.")
    args = args if isinstance(args, tuple) else (args,)
    if library_of(x):
        return _check_foreign(
            x, bounds, *(with_arguments(f, args, {}) for f in (fun, jac, hess, hessp))
        )
    x = starting_point(x, "x")
    shape, x = x.shape, x.ravel()
    limits = None if bounds is None else bound_arrays(*paired_bounds(bounds), shape)
    both, jac, hess, hessp = (bind(function, args, shape) for function in (fun, jac, hess, hessp))
    fun = (lambda x: both(x)[0]) if jac is True else both
    jac = (lambda x: both(x)[1]) if jac is True else jac
    with np.errstate(all="ignore"):
        scalar = np.ndim(fun(x.copy())) == 0
        jobs = [("gradient" if scalar else "jacobian", fun, jac(x.copy()))]
        if hess is not None:
            jobs.append(("hessian", jac, hess(x.copy())))
        if hessp is not None:
            columns = [np.ravel(hessp(x.copy(), unit)).copy() for unit in np.eye(len(x))]
            jobs.append(("hessian", jac, np.transpose(columns)))
        checked, wrong = 0, []
        for kind, function, given in jobs:
            expected, error = _differences(function, x, limits)
            given = _as_matrix(given, expected.shape, kind)
            allowed = error + RELATIVE_TOLERANCE * np.maximum(abs(given), abs(expected))
            for i, j in np.argwhere(~(abs(given - expected) <= allowed) | np.isinf(given)).tolist():
                index = (
                    tuple(map(int, np.unravel_index(j, shape))) if kind == "gradient" else (i, j)
                )
                wrong.append(Mismatch(kind, index, float(given[i, j]), float(expected[i, j])))
            checked += given.size
    return DerivativeCheck(checked, wrong)


def _check_foreign(
    x: Any, bounds: Any, fun: Any, jac: Any, hess: Any, hessp: Any
) -> DerivativeCheck:
    """The functions get x in its own form, on its own device."""
    library = open_library(x, fun)
    shape = library.shapes[0] if len(library.shapes) == 1 else (-1,)

    def read(result: Any) -> Any:
        is_tree = len(library.shapes) > 1 and isinstance(result, type(x))
        return library.flatten(result) if is_tree else library.to_host(result)

    def on_host(function: Any, read: Any = read) -> Any:
        if not callable(function):
            return function
        return lambda *vectors: read(function(*(library.export(v.ravel()) for v in vectors)))

    limits = flat_limits(library, x, bounds, paired=True)
    return check_derivatives(
        on_host(fun, (lambda both: (read(both[0]), read(both[1]))) if jac is True else read),
        library.flatten(x).reshape(shape),
        on_host(jac),
        on_host(hess),
        on_host(hessp),
        bounds=limits and np.transpose(limits),
    )


def _as_matrix(given: Any, shape: tuple[int, ...], kind: str) -> Array:
    if hasattr(given, "toarray") or hasattr(given, "matvec"):
        given = given @ np.eye(given.shape[1])
    given = np.array(given, float)
    if given.size != np.prod(shape) or (
        given.ndim == 2 and kind != "gradient" and given.shape != shape
    ):
        raise ValueError(f"The {kind} must have shape {shape}, not {given.shape}.")
    return given.reshape(shape)


def _differences(function: Callable[[Array], Any], x: Array, limits: Any) -> tuple[Array, Array]:
    """Return the Jacobian of `function`, and a bound on the error of each entry."""

    def call(point: Array) -> Array:
        return np.array(function(point), float).ravel()

    value = call(x.copy())
    require_finite(value, "fun(x)")
    differences = Differences(lambda points: map(call, points), x, limits)
    size = float(np.linalg.norm(value))
    noise = noise_around(call, x, np.where(x == 0, 1.0, abs(x)), differences.clip, value)
    noise = max(noise, EPSILON * size)
    differences.central(x, value, noise, max(size, LEAST_SIZE * noise), STEP_ATTEMPTS)
    differences.adaptive = False
    slopes = differences.central(x, value, noise, size)
    offsets = np.empty((2, len(x)))
    central_offsets(offsets, np.ones(len(x), bool), x, differences.steps, differences.bounds)
    steps = abs(offsets[0])
    differences.steps = SECOND_STEP * steps
    other = differences.central(x, value, noise, size)
    rounding = np.where(steps > 0, ERROR_MARGIN * noise / steps, np.inf)
    return slopes.T, ERROR_MARGIN * abs(slopes - other).T + rounding
