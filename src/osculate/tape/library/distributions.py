"""The densities and distribution functions of the common families in scipy.stats."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import (
    betainc,
    betaln,
    expit,
    exprel,
    gammainc,
    gammaincc,
    gammaln,
    i0e,
    log_ndtr,
    logit,
    ndtr,
    ndtri,
    owens_t,
    stdtr,
    xlog1py,
    xlogy,
)

from osculate.tape.library.special import student_log_density
from osculate.tape.library.ufuncs import smooth
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.elementwise import select, tape_of
from osculate.tape.recording.standin import Rule, StandIn, follow, operand

Formula = Callable[..., Any]
LOG_ROOT_TWO_PI, LOG_TWO, INF = 0.5 * math.log(2 * math.pi), math.log(2), math.inf
SMALL_SHAPE = 1e-3  # Below this product, five terms of the series for log(1 + cx)/c are exact.
METHODS = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf", "ppf")


def _all(conditions: Any) -> Any:
    result = True
    for condition in conditions:
        result = condition if result is True else result & condition
    return result


def _are_positive(*shapes: Any) -> Any:
    return _all(one > 0 for one in shapes)


class Family(NamedTuple):
    """Formulas in the standardized variable and the shapes. A missing one follows from another."""

    logpdf: Formula
    cdf: Formula | None = None
    sf: Formula | None = None
    logcdf: Formula | None = None
    logsf: Formula | None = None
    ppf: Formula | None = None
    support: Formula = lambda *shapes: (-INF, INF)
    is_valid: Formula = _are_positive
    has_kinks: bool = False


def _positive(*shapes: Any) -> tuple[float, float]:
    return 0.0, INF


def _any_shape(*shapes: Any) -> bool:
    return True


def _is_probability(*shapes: Any) -> Any:
    return (shapes[-1] >= 0) & (shapes[-1] <= 1)


def _log1p_over(c: Any, x: Any) -> Any:
    """Return log(1 + cx)/c, which is smooth through c = 0."""
    u = c * x
    series = x * (1 - u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u * (1 / 5 - u / 6)))))
    return select(abs(u) < SMALL_SHAPE, series, np.log1p(u) / c)


def _normal(x: Any) -> Any:
    return -0.5 * x * x - LOG_ROOT_TWO_PI


def _gamma(x: Any, a: Any) -> Any:
    return xlogy(a - 1, x) - x - gammaln(a)


def _log_choose(n: Any, k: Any) -> Any:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def _exponentially_modified(x: Any, k: Any) -> Any:
    return (0.5 / k - x) / k + log_ndtr(x - 1 / k)


def _between(a: Any, b: Any) -> Any:
    """Return the normal probability between a and b, from the tail that keeps its digits."""
    return select(a > 0, ndtr(-a) - ndtr(-b), ndtr(b) - ndtr(a))


FAMILIES = {
    "norm": Family(_normal, ndtr, lambda x: ndtr(-x), log_ndtr, lambda x: log_ndtr(-x), ndtri),
    "lognorm": Family(
        lambda x, s: select(x > 0, _normal((u := np.log(x)) / s) - u - np.log(s), -INF),
        lambda x, s: ndtr(np.log(x) / s),
        lambda x, s: ndtr(-np.log(x) / s),
        lambda x, s: log_ndtr(np.log(x) / s),
        lambda x, s: log_ndtr(-np.log(x) / s),
        lambda q, s: np.exp(s * ndtri(q)),
        _positive,
    ),
    "halfnorm": Family(
        lambda x: _normal(x) + LOG_TWO, sf=lambda x: 2 * ndtr(-x), support=_positive
    ),
    "truncnorm": Family(
        lambda x, a, b: _normal(x) - np.log(_between(a, b)),
        lambda x, a, b: _between(a, x) / _between(a, b),
        lambda x, a, b: _between(x, b) / _between(a, b),
        support=lambda a, b: (a, b),
        is_valid=lambda a, b: a < b,
    ),
    "skewnorm": Family(
        lambda x, a: _normal(x) + log_ndtr(a * x) + LOG_TWO,
        lambda x, a: ndtr(x) - 2 * owens_t(x, a),
        lambda x, a: ndtr(-x) + 2 * owens_t(x, a),
        is_valid=_any_shape,
    ),
    "exponnorm": Family(
        lambda x, k: _exponentially_modified(x, k) - np.log(k),
        lambda x, k: ndtr(x) - np.exp(_exponentially_modified(x, k)),
        lambda x, k: ndtr(-x) + np.exp(_exponentially_modified(x, k)),
    ),
    "t": Family(student_log_density, lambda x, df: stdtr(df, x), lambda x, df: stdtr(df, -x)),
    "cauchy": Family(
        lambda x: -np.log1p(x * x) - math.log(math.pi),
        lambda x: np.arctan2(1.0, -x) / math.pi,
        lambda x: np.arctan2(1.0, x) / math.pi,
        ppf=lambda q: np.tan(math.pi * (q - 0.5)),
    ),
    "logistic": Family(
        lambda x: -x - 2 * np.logaddexp(0.0, -x),
        expit,
        lambda x: expit(-x),
        lambda x: -np.logaddexp(0.0, -x),
        lambda x: -np.logaddexp(0.0, x),
        logit,
    ),
    "laplace": Family(
        lambda x: -abs(x) - LOG_TWO,
        lambda x: select(x < 0, 0.5 * np.exp(x), 1 - 0.5 * np.exp(-x)),
        lambda x: select(x > 0, 0.5 * np.exp(-x), 1 - 0.5 * np.exp(x)),
        has_kinks=True,
    ),
    "uniform": Family(lambda x: 0.0 * x, lambda x: x, ppf=lambda q: q, support=lambda: (0.0, 1.0)),
    "expon": Family(
        lambda x: -x, logsf=lambda x: -x, ppf=lambda q: -np.log1p(-q), support=_positive
    ),
    "weibull_min": Family(
        lambda x, c: np.log(c) + xlogy(c - 1, x) - x**c,
        logsf=lambda x, c: -(x**c),
        ppf=lambda q, c: (-np.log1p(-q)) ** (1 / c),
        support=_positive,
    ),
    "rayleigh": Family(
        lambda x: np.log(x) - 0.5 * x * x, logsf=lambda x: -0.5 * x * x, support=_positive
    ),
    "fisk": Family(
        lambda x, c: np.log(c) + xlogy(c - 1, x) - 2 * np.log1p(x**c),
        logsf=lambda x, c: -np.log1p(x**c),
        support=_positive,
    ),
    "pareto": Family(
        lambda x, b: np.log(b) - (b + 1) * np.log(x),
        logsf=lambda x, b: -b * np.log(x),
        support=lambda b: (1.0, INF),
    ),
    "genpareto": Family(
        lambda x, c: -(1 + c) * _log1p_over(c, x),
        logsf=lambda x, c: -_log1p_over(c, x),
        ppf=lambda q, c: -(u := np.log1p(-q)) * exprel(-c * u),
        support=lambda c: (0.0, select(c < 0, np.divide(-1.0, c), INF)),
        is_valid=_any_shape,
    ),
    "genextreme": Family(
        lambda x, c: (c - 1) * (u := _log1p_over(-c, x)) - np.exp(-u),
        logcdf=lambda x, c: -np.exp(-_log1p_over(-c, x)),
        ppf=lambda q, c: -(u := np.log(-np.log(q))) * exprel(c * u),
        support=lambda c: (
            select(c < 0, edge := np.divide(1.0, c), -INF),
            select(c > 0, edge, INF),
        ),
        is_valid=_any_shape,
    ),
    "gumbel_r": Family(
        lambda x: -x - np.exp(-x), logcdf=lambda x: -np.exp(-x), ppf=lambda q: -np.log(-np.log(q))
    ),
    "gumbel_l": Family(lambda x: x - np.exp(x), logsf=lambda x: -np.exp(x)),
    "gamma": Family(
        _gamma, lambda x, a: gammainc(a, x), lambda x, a: gammaincc(a, x), support=_positive
    ),
    "chi2": Family(
        lambda x, df: _gamma(x / 2, df / 2) - LOG_TWO,
        lambda x, df: gammainc(df / 2, x / 2),
        lambda x, df: gammaincc(df / 2, x / 2),
        support=_positive,
    ),
    "invgamma": Family(
        lambda x, a: select(x > 0, _gamma(1 / x, a) - 2 * np.log(x), -INF),
        lambda x, a: gammaincc(a, 1 / x),
        lambda x, a: gammainc(a, 1 / x),
        support=_positive,
    ),
    "beta": Family(
        lambda x, a, b: xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b),
        lambda x, a, b: betainc(a, b, x),
        lambda x, a, b: betainc(b, a, 1 - x),
        support=lambda a, b: (0.0, 1.0),
    ),
    "vonmises": Family(lambda x, k: k * (np.cos(x) - 1) - np.log(2 * math.pi * i0e(k))),
    # For these, x is a whole number.
    "poisson": Family(
        lambda k, mu: xlogy(k, mu) - mu - gammaln(k + 1),
        lambda k, mu: gammaincc(k + 1, mu),
        lambda k, mu: gammainc(k + 1, mu),
        support=_positive,
        is_valid=lambda mu: mu >= 0,
    ),
    "bernoulli": Family(
        lambda k, p: xlogy(k, p) + xlog1py(1 - k, -p),
        support=lambda p: (0, 1),
        is_valid=_is_probability,
    ),
    "binom": Family(
        lambda k, n, p: _log_choose(n, k) + xlogy(k, p) + xlog1py(n - k, -p),
        lambda k, n, p: betainc(n - k, k + 1, 1 - p),
        lambda k, n, p: betainc(k + 1, n - k, p),
        support=lambda n, p: (0, n),
        is_valid=_is_probability,
    ),
    "nbinom": Family(
        lambda k, n, p: _log_choose(n + k - 1, k) + n * np.log(p) + xlog1py(k, -p),
        lambda k, n, p: betainc(n, k + 1, p),
        lambda k, n, p: betainc(k + 1, n, 1 - p),
        support=_positive,
        is_valid=lambda n, p: (n > 0) & _is_probability(p),
    ),
    "geom": Family(
        lambda k, p: xlog1py(k - 1, -p) + np.log(p),
        logsf=lambda k, p: k * np.log1p(-p),
        support=lambda p: (1, INF),
        is_valid=_is_probability,
    ),
    "betabinom": Family(
        lambda k, n, a, b: _log_choose(n, k) + betaln(k + a, n - k + b) - betaln(a, b),
        support=lambda n, a, b: (0, n),
    ),
}


def _probability(family: Family, method: str, *args: Any) -> Any:
    """Return "cdf", "sf" or the logarithm of one, from the best formula that there is."""
    if formula := getattr(family, method):
        return formula(*args)
    if method.startswith("log"):
        return np.log(_probability(family, method.removeprefix("log"), *args))
    if formula := getattr(family, f"log{method}"):
        return np.exp(formula(*args))
    other = "sf" if method == "cdf" else "cdf"
    if formula := getattr(family, f"log{other}"):
        return -np.expm1(formula(*args))
    return 1 - getattr(family, other)(*args)


def _unless(condition: Any, special: float, value: Any) -> Any:
    is_never = not isinstance(condition, StandIn) and not np.any(condition)
    return value if is_never else select(condition, special, value)


def _evaluate(real: Any, method: str, x: Any, *args: Any, **options: Any) -> Any:
    family, tape = FAMILIES[real.name], tape_of(x, args, *options.values())
    names = [*(real.shapes.replace(",", " ").split() if real.shapes else ()), "loc", "scale"]
    given = {"loc": 0, "scale": 1} | dict(zip(names, args, strict=False)) | options
    x, *shapes, loc, scale = (operand(tape, one) for one in (x, *map(given.pop, names)))
    if given or len(args) > len(names):
        raise Untraceable
    is_valid = _all(one for one in (family.is_valid(*shapes), scale > 0) if one is not True)
    if method == "ppf":
        value = loc + scale * getattr(family, method)(x, *shapes)
    else:
        is_shifted = isinstance(loc, StandIn) or np.any(loc)
        value = _at(
            family, method, hasattr(real, "pmf"), (x - loc if is_shifted else x) / scale, shapes
        )
    if method in ("pdf", "logpdf"):
        value = value / scale if method == "pdf" else value - np.log(scale)
    return value if is_valid is True else select(is_valid, value, math.nan)


def _at(family: Family, method: str, is_discrete: bool, x: Any, shapes: list[Any]) -> Any:
    lower, upper = family.support(*shapes)
    is_below = x < lower if isinstance(lower, StandIn) or np.any(lower > -INF) else False
    is_bounded = isinstance(upper, StandIn) or np.any(upper < INF)
    if method.endswith(("pdf", "pmf")):
        value = _unless(is_below, -INF, family.logpdf(x, *shapes))
        value = _unless(x > upper, -INF, value) if is_bounded else value
        value = _unless(x != np.floor(x), -INF, value) if is_discrete else value
        return value if method.startswith("log") else np.exp(value)
    ends = (-INF, 0.0) if method.startswith("log") else (0.0, 1.0)
    first, last = ends if method.endswith("cdf") else ends[::-1]
    value = _probability(family, method, np.floor(x) if is_discrete else x, *shapes)
    return _unless(is_below, first, _unless(x >= upper, last, value) if is_bounded else value)


def _multivariate_normal(method: str, x: Any, mean: Any = None, cov: Any = 1.0) -> Any:
    size = np.size(mean) if mean is not None else np.shape(cov)[0] if np.ndim(cov) else 1
    matrix = cov if np.ndim(cov) == 2 else cov * np.eye(size)
    offsets = np.reshape(x - (0.0 if mean is None else mean), (-1, size))
    factor = np.linalg.cholesky(matrix)
    squares = np.sum((offsets @ np.linalg.inv(factor).T) ** 2, axis=1)
    value = -0.5 * squares - (np.sum(np.log(np.diag(factor))) + size * LOG_ROOT_TWO_PI)
    value = np.squeeze(value.reshape(np.shape(x)[:-1] if size > 1 else np.shape(x)))
    return {"logpdf": value, "pdf": np.exp(value)}[method]


class Distribution:
    """Stands for one of SciPy's, with its parameters if it is frozen."""

    def __init__(self, real: Any, args: Any = (), options: Any = None) -> None:
        self.real, self.args, self.options = real, args, options

    def __call__(self, *args: Any, **options: Any) -> "Distribution":
        return Distribution(self.real, args, options)

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return partial(self._call, name)
        if self.options is None:
            return getattr(self.real, name)
        rule = Rule(_refuse, "general", f"a distribution's {name}")
        return getattr(follow(self.real, self.args, self.options, rule), name)

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        args, options = (*args, *self.args), options | (self.options or {})
        name = getattr(self.real, "name", "multivariate_normal")
        if name == "multivariate_normal":
            rule = Rule(partial(_multivariate_normal, method), "real", f"{name}.{method}")
        else:
            record = partial(_evaluate, self.real, method)
            has_kinks = name in FAMILIES and FAMILIES[name].has_kinks
            rule = Rule(record if has_kinks else smooth(record), "elementwise", f"{name}.{method}")
        return follow(getattr(self.real, method), args, options, rule)


def _refuse(*args: Any, **options: Any) -> None:
    raise Untraceable


def as_distribution(item: Any) -> Any:
    """Return a stand-in for a distribution of scipy.stats that has formulas here, or the item."""
    kind = type(item).__name__
    if kind.endswith("_frozen") and hasattr(item, "dist"):
        frozen = as_distribution(item.dist)
        return frozen(*item.args, **item.kwds) if frozen is not item.dist else item
    if kind == "multivariate_normal_frozen":
        return Distribution(item._dist, (item.mean, item.cov), {})
    is_known = kind == "multivariate_normal_gen" or getattr(item, "name", None) in FAMILIES
    return Distribution(item) if is_known else item
