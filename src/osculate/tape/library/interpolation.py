"""Interpolation: straight lines and splines, through points or at places that the tape computes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from osculate.tape.library.reductions import taken
from osculate.tape.library.ufuncs import smooth
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.elementwise import select, tape_of, times
from osculate.tape.recording.standin import Rule, StandIn, follow, follows, open_tape, operand
from osculate.tape.recording.traced import as_traced, traced
from osculate.tape.sweeps import operations as op

MOST_KNOTS = 2000  # Of a spline through traced values, which takes their number squared.


def _lookup(grid: Any, x: Any) -> Callable[..., list[Any]]:
    """Return the function that takes entries from a table, from the interval that holds x on."""
    if not (isinstance(grid, StandIn) or isinstance(x, StandIn)):
        places = np.searchsorted(grid[1:-1], x, "right")
        return lambda table, count=1: [table[places + k] for k in range(count)]
    tape = tape_of(grid, x)
    own, x = as_traced(tape, grid), as_traced(tape, x)
    index = traced(tape, tape.emit_array(op.SEARCH, x.size, own.whole(), c=x.whole()), x.shape)

    def entries(table: Any, count: int = 1) -> list[Any]:
        table = own if table is grid else as_traced(tape, table)
        return [taken(table, index + k if k else index) for k in range(count)]

    return entries


@follows("numpy.interp")
@smooth
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    if np.ndim(xp) != 1 or np.shape(xp) != np.shape(fp) or len(xp) < 2:
        raise Untraceable
    entry = _lookup(xp, x)
    (start, end), (height, last) = entry(xp, 2), entry(fp, 2)
    inside = height + times(x - start, (last - height) / (end - start))
    inside = select(x < xp[0], fp[0] if left is None else left, inside)
    return select(x > xp[-1], fp[-1] if right is None else right, inside)


@smooth
def _piecewise(x: Any, breaks: Any, coefficients: Any, outside: Any) -> Any:
    """Evaluate SciPy's `PPoly`. `outside` is its `extrapolate`."""
    if outside == "periodic":
        x = breaks[0] + (x - breaks[0]) % (breaks[-1] - breaks[0])
    entry = _lookup(breaks, x)
    offset, value = x - entry(breaks)[0], entry(coefficients[0])[0]
    for row in coefficients[1:]:
        value = value * offset + entry(row)[0]
    return value if outside else select((x < breaks[0]) | (x > breaks[-1]), math.nan, value)


def _as_pieces(spline: Any) -> tuple[Any, Any, Any]:
    """Return the breaks, coefficients and `extrapolate` of one of SciPy's splines."""
    from scipy import interpolate

    if isinstance(spline, interpolate.PPoly):
        return spline.x, spline.c, spline.extrapolate
    if isinstance(spline, interpolate.UnivariateSpline) and spline.ext == 0:
        spline = interpolate.BSpline(*spline._eval_args)
    if not isinstance(spline, interpolate.BSpline):
        raise Untraceable
    breaks = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
    derivatives = [spline(breaks[:-1], n) / math.factorial(n) for n in range(spline.k, -1, -1)]
    return breaks, np.array(derivatives), spline.extrapolate


def _is_table(spline: Any) -> bool:
    return type(spline).__name__ == "interp1d"


def _from_table(table: Any, y: Any, x: Any) -> Any:
    """Evaluate an `interp1d`, through the values y."""
    from scipy.interpolate import make_interp_spline

    if table._kind == "linear":
        value = _piecewise(x, table.x, [np.diff(y) / np.diff(table.x), y[:-1]], True)
    elif table._kind == "spline":
        build = partial(make_interp_spline, table.x, k=table._spline.k)
        value = _through(build, y, x) if isinstance(y, StandIn) else _evaluate(build(y), x)
    else:
        raise Untraceable
    if table._extrapolate:
        return value
    below, above = (
        (math.nan,) * 2
        if table.bounds_error
        else (table._fill_value_below, table._fill_value_above)
    )
    return select(
        x < table.x[0], np.squeeze(below), select(x > table.x[-1], np.squeeze(above), value)
    )


def _evaluate(spline: Any, x: Any, nu: int = 0) -> Any:
    if _is_table(spline) and spline.y.ndim == 1:
        return smooth(_from_table)(spline, spline.y, x)
    breaks, coefficients, outside = _as_pieces(spline.derivative(nu) if nu else spline)
    if coefficients.ndim != 2:
        raise Untraceable
    return _piecewise(x, breaks, coefficients, outside)


def _through(build: Callable[[Any], Any], y: Any, x: Any, nu: int = 0) -> Any:
    """A spline is linear in its values y, so it is a sum of those through each unit vector."""
    if y.ndim != 1 or len(y) > MOST_KNOTS:
        raise Untraceable
    basis = build(np.eye(len(y)))
    if not isinstance(x, StandIn):
        return basis(x, nu) @ y
    breaks, coefficients, outside = _as_pieces(basis.derivative(nu) if nu else basis)
    return _piecewise(x, breaks, coefficients @ y, outside)


def is_spline(item: Any) -> bool:
    return type(item).__module__.startswith("scipy.interpolate") and callable(item)


class TracedSpline:
    """A spline through traced values. For anything but a call, it is made with their numbers."""

    def __init__(self, build: Callable[[Any], Any], y: Any) -> None:
        self.build, self.y = build, y

    def __call__(self, x: Any, nu: int = 0) -> Any:
        def in_numbers(y: Any, x: Any) -> Any:
            return self.build(y)(x, nu) if nu else self.build(y)(x)

        return follow(
            in_numbers, (self.y, x), rule=Rule(partial(self._record, nu), "real", "a spline")
        )

    def _record(self, nu: int, y: Any, x: Any) -> Any:
        plain = self.build(np.zeros(y.shape))
        if not _is_table(plain):
            return _through(self.build, y, x, nu)
        return smooth(_from_table)(plain, y, x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.build(self.y.numbers(f"a spline's `{name}`")), name)


def _built(name: str, tape: Any, x: Any, y: Any, *args: Any, **options: Any) -> Any:
    """For `BSpline`, x is the knots and y the coefficients."""
    from scipy import interpolate

    kind, y = getattr(interpolate, name), operand(tape, y)
    if open_tape([x, args, *options.values()]) or not (np.diff(x) >= 0).all():
        raise Untraceable
    if not isinstance(y, StandIn):
        return PlainSpline(kind(x, y, *args, **options))
    return TracedSpline(lambda values: kind(x, values, *args, **options), y.copy())


class PlainSpline:
    """One of SciPy's splines, which may be called at traced places."""

    def __init__(self, spline: Any) -> None:
        self.spline = spline

    def __call__(self, *args: Any, **options: Any) -> Any:
        rule = Rule(partial(_evaluate, self.spline), "elementwise", type(self.spline).__name__)
        return follow(self.spline, args, options, rule)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.spline, name)


for _name in ("CubicSpline", "BSpline", "make_interp_spline", "interp1d"):
    follows(f"scipy.interpolate.{_name}", "creating")(partial(_built, _name))


@follows("scipy.interpolate.splev", "joining")
def _spline_values(x: Any, tck: Any, der: int = 0) -> Any:
    from scipy.interpolate import BSpline

    tape = tape_of(x, tck)
    spline = PlainSpline(tck) if isinstance(tck, BSpline) else _built("BSpline", tape, *tck)
    return spline(x, der)
