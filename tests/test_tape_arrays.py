"""Each operation on whole arrays: its value against NumPy's, its slopes against differences."""

import cmath
import math

import numpy as np
import pytest
import scipy.fft
import scipy.linalg as sl
import scipy.sparse as sp
import scipy.sparse.linalg
from scipy import integrate, interpolate, ndimage, signal, special, stats
from scipy.spatial import distance

from osculate.tape.function import TracedFunction, trace_function
from osculate.tape.library.distributions import FAMILIES
from osculate.tape.trace import Call

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0.2, 1.8, 24)
V, W, TALL = RANDOM.normal(size=24), RANDOM.normal(size=(20, 24)), RANDOM.normal(size=(300, 3))
GRID = np.sort(RANDOM.uniform(0, 2, 24))
INDEX, SPARSE = RANDOM.integers(24, size=60), sp.csr_array(W * (W > 1))
SPLINE = interpolate.CubicSpline(GRID, np.sin(3 * GRID))
SPLINES = [
    interpolate.PchipInterpolator(GRID, V),
    interpolate.make_interp_spline(GRID, np.cos(GRID), 4),
    interpolate.UnivariateSpline(GRID, np.cos(GRID), s=0),
    interpolate.interp1d(GRID, V, fill_value="extrapolate"),
    interpolate.interp1d(GRID, np.cos(GRID), "cubic", bounds_error=False, fill_value=(1, 2)),
]
TCK = interpolate.splrep(GRID, np.cos(GRID))
BRANCHING = np.vectorize(lambda u, v: math.sin(u * v) if u > 1 else u * u)
FROZEN = stats.gamma(2.5, scale=0.7)


def m(x):
    return x.reshape(4, 6)


def cube(x):
    return x.reshape(2, 3, 4)


def wide(x):
    """Too long on both axes to be recorded in parts."""
    return np.sin(np.outer(x, x[:20]) + W.T)


def square(x):
    return x[:16].reshape(4, 4) + 2 * np.eye(4)


def definite(x):
    return m(x) @ m(x).T + np.eye(4)


def z(x):
    return x[:12] - 1 + 1j * (x[12:] - 1)


def views(x):
    y = np.zeros((4, 6))
    row, flat = y[1], y.reshape(-1)
    row += x[:6]
    flat[::5] = x[6:11] ** 2
    y.T[2] *= x[3]
    y[3, [0, 1]] = 7.0
    return np.concatenate([flat * x, row])


def masked(x):
    y, large = np.ones_like(x), x > 1
    y[large] = np.log(x[large]) * V[large]
    y[~large] += x[~large] ** 2
    y[y < 0] = 0.5
    return np.append(y, [x[large].sum(), x[x < 1].mean(), len(x[large]), *x[large][:2]])


def accumulated(x):
    y = np.zeros(24)
    np.add.at(y, INDEX, x[INDEX[::-1]] ** 2)
    np.fill_diagonal(y[:16].reshape(4, 4), x[0])
    np.multiply(y, x, out=y, where=V > 0)
    return y


def template(x):
    y = V.copy()
    y[3:9] = x[:6]
    state = np.array([1.0, 2.0])
    state[1] = x[7]
    return y * x + state.prod()


def loop(x):
    total, history = 0.0, []
    for k, one in enumerate(x):
        total = total * 0.9 + (math.sin(one) if one > 1 else math.pow(one, k % 3 + 0.5))
        history.append(max(total, 0.7, float(one)))
    return history


def complex_buffer(x):
    y = np.zeros(14, complex)
    y[1:13] = z(x)
    y[0] = complex(x[0], x[1])
    y *= 1 + 2j
    return y


CASES = {
    "reductions": [
        lambda x: np.sum(cube(x) ** 2, axis=(0, 2)),
        lambda x: cube(np.sin(x)).mean(1, keepdims=True),
        lambda x: np.concatenate([wide(x).sum(0), wide(x).sum(1), wide(x).max(0), wide(x).min(1)]),
        lambda x: (TALL * x[:3]).sum(1) ** 2 + np.exp(TALL * x[3:6]).mean(0) @ x[:3],
        lambda x: [x.prod(), x.max(), x.min(), x.var(ddof=1), x.std(), np.ptp(x), np.median(x)],
        lambda x: m(x).prod(0) + np.average(m(x), 0, V[:4] ** 2) + np.percentile(m(x), 30, axis=0),
        lambda x: np.sort(m(x), 0) * x[np.argsort(x)].reshape(4, 6) * x[np.argmax(x)],
        lambda x: np.nansum(np.log(x - 0.5)) + np.nanmean(np.sqrt(x - 1)) + np.add.reduce(x * x),
        lambda x: np.sum(x * x, where=V > 0) + np.count_nonzero(x > 1) + np.trace(square(x * x)),
        lambda x: special.logsumexp(wide(x), axis=0) + special.logsumexp(x, b=x),
        lambda x: special.softmax(TALL * x[:3], axis=1) + special.log_softmax(x[3:6]),
        lambda x: [np.linalg.norm(x - 1, order) for order in (None, 1, 3, np.inf)],
        lambda x: np.linalg.norm(m(x), axis=1) + sl.norm(m(x)) + np.linalg.norm(z(x)),
    ],
    "layout": [
        lambda x: (x * x)[INDEX] * x[::-1][INDEX],
        lambda x: np.roll(np.tile(np.exp(x), 2), 5) * np.repeat(x, 2),
        lambda x: np.pad(m(x), 2, constant_values=x[0]) * np.pad(m(x), 2, "reflect"),
        lambda x: np.diag(x[:4]) @ np.triu(square(x)) + np.flip(square(x)).T,
        lambda x: np.block([[m(x), np.eye(4)], [np.zeros((1, 6)), x[None, :4]]]) ** 2,
        lambda x: np.column_stack([x, V, x**2]) * np.vstack([x, x, x]).T * np.c_[x, x, V],
        lambda x: np.r_[1, x[3], x * x, 2:4] * np.insert(np.delete(x, 2), [0] * 5, x[2]),
        lambda x: np.multiply(*np.split(x, 2)) + np.multiply(*np.meshgrid(x[:3], x[3:7])).ravel(),
        lambda x: np.array([[x[0], 1], [x[2] * x[1], x[3]]]) ** 2 + np.exp([x[4], 2.0]),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3).prod(1),
        lambda x: np.bincount(INDEX, x[INDEX[::-1]] ** 2, 30) + np.linspace(x[0], x[1] ** 2, 30),
        lambda x: sl.toeplitz(x[:5]) ** 2 + sl.block_diag(square(x), x[0]) ** 2,
        lambda x: np.full(3, x[0]) * np.full_like(V[:3], x[1]) * np.atleast_2d(x[2]),
        lambda x: m(x).flatten("F") * np.moveaxis(cube(x), 0, 2).ravel() * x[(x * 10).astype(int)],
        lambda x: V[np.searchsorted(GRID[:-1], x)] * x**2 + x[np.nonzero(x > 1)].sum(),
        *(views, masked, accumulated, template, loop),
    ],
    "products": [
        lambda x: np.sin(W @ x) @ W * (x @ x),
        lambda x: wide(x) @ wide(x).T,
        lambda x: wide(x).T @ wide(x) + W @ wide(x) + wide(x).T @ W.T,
        lambda x: np.tanh(np.tile(W, (9, 1)) @ np.outer(x, x[:3])),
        lambda x: cube(x) @ cube(x).mT + np.dot(cube(x), m(x)[:, :3]),
        lambda x: np.stack([wide(x), wide(x * x)]) @ np.stack([W, wide(x).T]),
        lambda x: np.einsum("ij,jk,k->i", W, wide(x), x[:20]) + np.einsum("ii", square(x * x)),
        lambda x: (
            np.einsum("...j,...j", cube(x), cube(x)) + np.einsum("abc,c->ba", cube(x), x[:4]).T
        ),
        lambda x: np.einsum("ni,nj,ij->nj", TALL, np.sin(TALL * x[:3]), x[:9].reshape(3, 3)),
        lambda x: np.cross(TALL * x[:3], x[3:6]) + np.inner(x[:3], x[6:9]) + np.vdot(x, x),
        lambda x: np.kron(m(x), square(x)[:2]) + np.tensordot(cube(x), cube(x), 3),
        lambda x: np.linalg.matrix_power(square(x), 5) + np.subtract.outer(x[:4], x[4:8]),
        lambda x: (SPARSE @ x) ** 2 @ SPARSE + SPARSE.T.dot(np.outer(x[:20], x[:2]))[:, 1],
        lambda x: sp.csr_matrix(SPARSE) * np.exp(x),
    ],
    "matrices": [
        lambda x: np.linalg.solve(square(x), x[20:]) + sl.solve(square(V), x[20:] ** 2),
        lambda x: np.linalg.inv(square(x)) + sl.solve(definite(x), square(x), assume_a="pos"),
        lambda x: np.linalg.solve(x.reshape(6, 2, 2) + 2 * np.eye(2), x[:2]),
        lambda x: (
            np.linalg.cholesky(definite(x) + np.triu(square(x), 1)) + sl.cholesky(definite(x))
        ),
        lambda x: np.linalg.cholesky(np.stack([definite(x), definite(x * x)])),
        lambda x: sl.cho_solve(sl.cho_factor(definite(x)), x[:4]),
        lambda x: sl.solve_triangular(square(x), m(x), lower=True, trans="T"),
        lambda x: [
            *np.linalg.slogdet(-square(x)[::-1]),
            sl.det(square(x)),
            sl.det(square(x)[1:, 1:]),
        ],
        lambda x: sl.solve_banded((1, 2), m(x) + np.array([[0], [0], [4], [0]]), x[:6]),
        lambda x: np.linalg.eigvalsh(square(x)) + np.linalg.eigvalsh(np.cov(m(x))),
        lambda x: np.append(*np.linalg.lstsq(m(x).T, x[:6] ** 2)[:2]) + sl.lstsq(W.T, x * x)[0][:5],
        *(
            lambda x, n=n: (
                np.linalg.inv(np.linalg.cholesky(a := definite(x)[:n, :n]))
                * np.linalg.slogdet(a)[1]
            )
            for n in (1, 2, 3)
        ),
        lambda x: np.linalg.solve(np.stack([square(x), definite(x)]), x[:4]),
        lambda x: sl.expm(square(x) - 3),
        lambda x: scipy.sparse.linalg.spsolve(sp.csc_array(W[:, :20]), x[:20] ** 2),
        lambda x: np.linalg.solve(z(x)[:9].reshape(3, 3) + 2 * np.eye(3), z(x)[9:]),
    ],
    "signals": [
        lambda x: (
            np.cumsum(x * x)
            + np.cumprod(x)
            + np.diff(x * x, prepend=x[5])
            + np.gradient(x * x, GRID)
        ),
        lambda x: np.cumsum(wide(x), 0)[2:] * np.diff(wide(x), 2, 0),
        lambda x: [
            np.trapezoid(x * x, GRID),
            np.trapezoid(V, x * x),
            integrate.simpson(x * x, x=GRID),
        ],
        lambda x: integrate.cumulative_trapezoid(m(x * x), dx=x[0], initial=0),
        *(
            lambda x, f=f, mode=mode, n=n: np.append(f(x[:17], x[-n:], mode), f(V[:n], x * x, mode))
            for f in (np.convolve, np.correlate, signal.fftconvolve, signal.correlate)
            for mode in ("full", "same", "valid")
            for n in (4, 11)
        ),
        lambda x: np.convolve(x * x, V)[5:30],
        lambda x: signal.fftconvolve(np.tile(x, 70), np.sin(np.tile(x, 80)), "valid") / 1000,
        lambda x: (
            signal.convolve2d(wide(x), m(x), "same") + signal.convolve(wide(x), W[:3, :3], "same")
        ),
        lambda x: ndimage.convolve1d(x, x[:4]) + ndimage.correlate1d(x, x[:4], mode="wrap"),
        lambda x: ndimage.convolve(wide(x), m(x), mode="constant", cval=1.0),
        lambda x: ndimage.gaussian_filter(wide(x), x[0], mode="nearest"),
        lambda x: ndimage.gaussian_filter1d(x * x, 2.0) + ndimage.uniform_filter1d(x * x, 4),
        lambda x: (
            signal.lfilter(x[:3], [2, x[3], 0.3 * x[4]], x) + signal.lfilter([1], [1, -x[0] / 2], V)
        ),
        lambda x: signal.lfilter([1, 2], [1, 0.5], m(x * x), axis=0),
        lambda x: np.fft.irfft(np.fft.rfft(x, 31) ** 2, 31) + np.fft.irfft(z(x), 31),
        lambda x: np.fft.ifft(scipy.fft.fft(z(x), norm="ortho") ** 2) + np.fft.irfft(z(x))[:12],
        lambda x: np.fft.fftshift(np.fft.fft2(m(x * x))),
    ],
    "interpolation": [
        lambda x: np.interp(1.3 * x - 0.3, GRID, V) * np.interp(V, GRID, x, -1, x[0]),
        lambda x: np.interp(x, GRID * x[0], x * x),
        lambda x: SPLINE(x) + SPLINE(x, 1) + interpolate.splev(x, TCK),
        *(lambda x, spline=spline: spline(1.3 * x - 0.3) for spline in SPLINES),
        lambda x: interpolate.CubicSpline(np.arange(12) / 6, x[:12])(x[12:]) ** 2,
        lambda x: interpolate.make_interp_spline(np.arange(24), x * x)(10 * GRID),
        lambda x: interpolate.BSpline(np.arange(28) / 10 - 0.3, x, 3)(x),
        lambda x: (
            interpolate.interp1d(np.arange(24) / 10, x)(x)
            + interpolate.CubicSpline(GRID, V)(x) / 1e3
        ),
    ],
    "complex": [
        *(
            lambda x, f=f: f(z(x))
            for f in (np.exp, np.log, np.sqrt, np.sin, np.cos, np.tan, np.sinh, np.tanh, np.conj)
        ),
        lambda x: special.wofz(2 * z(x)) + special.wofz(x[:12]),
        lambda x: abs(z(x)) * np.angle(z(x)) + z(x).real * z(x).imag,
        lambda x: (
            z(x) ** 3 / (z(x) + 2) ** -2 + (1j * GRID[:12]) ** x[0] + z(x) ** z(x) + x[0] ** 1j
        ),
        lambda x: np.append(z(x) @ z(x) + z(x).mean(), np.convolve(z(x), z(x)[:3])),
        lambda x: (W[:, :12] + 1j * W[:, 12:]) @ z(x) + np.einsum("i,ji", z(x), W[:, :12]),
        lambda x: np.where(x[:12] > 1, z(x), 2j)[::-1].reshape(3, 4).T * z(x).prod(),
        lambda x: np.array([cmath.exp(1j * x[0]), cmath.sqrt(-x[1]), 2]) * complex(x[2]),
        lambda x: np.exp(x.view(complex)).view(float),
        complex_buffer,
    ],
    "others": [
        lambda x: np.polyval(x[:4], x) + np.polynomial.polynomial.polyval(V, x[:3]),
        lambda x: (
            np.polynomial.chebyshev.chebval(x, x[:5]) + np.polynomial.legendre.legval(x, V[:5])
        ),
        lambda x: np.piecewise(x, [x < 0.6, x > 1.2], [np.exp, 2.0, lambda u: u**3]),
        lambda x: np.select([x < 0.6, V > 0], [x * x, np.sin(x)], x[0]) + x.clip(0.5, x[1]),
        lambda x: np.sinc(x) + np.nan_to_num(np.log(x - 1)) + (x - np.round(x)) ** 2 + np.i0(x),
        lambda x: [math.hypot(*x[:3]), math.log(x[0], x[1]), math.lgamma(x[2]), math.atan2(*x[:2])],
        lambda x: (
            distance.squareform(distance.pdist(m(x))) + distance.cdist(m(x), m(V), "cityblock")
        ),
        lambda x: np.choose(INDEX[:4] % 2, [x[0], x[:4] ** 2]) + np.vander(x[:4], 3).sum(1),
        lambda x: BRANCHING(x, x[3]) + W.T.dot(W.dot(x * x)),
        lambda x: np.fft.irfft2(np.fft.rfft2(m(x)) ** 2),
        lambda x: FROZEN.logpdf(x) + stats.norm(x[0], x[1]).cdf(V),
        lambda x: stats.multivariate_normal.logpdf(TALL, x[:3], definite(x)[1:, 1:]),
    ],
}


def differences(function, x, step=1e-5):
    def column(unit):
        at = lambda k: function(x + k * step * unit)
        return (8 * (at(1) - at(-1)) - at(2) + at(-2)) / (12 * step)

    return np.transpose([column(unit) for unit in np.eye(len(x))])


def dense(matrix):
    return matrix.toarray() if sp.issparse(matrix) else matrix


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, 0, tolerance * max(abs(expected).max(), 1))


def check(function, x):
    call = Call(function, is_complex=None)
    values, jacobian = call.with_numbers(x), differences(call.with_numbers, x)
    weights, vector = np.cos(np.arange(len(values))), np.cos(np.arange(len(x)) ** 2)
    for scalars in (False, True):
        tape = TracedFunction(call, x, scalars, 2)
        assert tape.obstacle is None
        assert_close(tape.values(x), values, 1e-12)
        assert_close(dense(tape.jacobian(x)), jacobian, 1e-8)
        assert_close(tape.gradient(x, weights), weights @ jacobian, 1e-7)
        assert_close(tape.jacobian_product(x, vector), jacobian @ vector, 1e-7)
        hessian = differences(lambda y, tape=tape: tape.gradient(y, weights), x)
        assert_close(dense(tape.hessian(x, weights)), hessian, 1e-7)
        assert_close(tape.hessian_product(x, weights, vector), hessian @ vector, 1e-6)
        assert tape.agrees_at(x)
    # What a function keeps of its stand-ins has the same values.
    kept = []
    TracedFunction(call._replace(function=lambda y: kept.append(function(y)) or y), x, False, 2)
    assert_close(call._replace(function=lambda _: kept[0]).with_numbers(x), values, 1e-12)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("group", "number"), [(group, k) for group, cases in CASES.items() for k in range(len(cases))]
)
def test_an_operation(group, number):
    check(CASES[group][number], X)


SHAPES = {
    "truncnorm": (-1.1, 2.2),
    "binom": (9, 0.4),
    "nbinom": (2.5, 0.4),
    "betabinom": (9, 1.5, 2.5),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_distribution(name):
    family, distribution = FAMILIES[name], getattr(stats, name)
    is_discrete = hasattr(distribution, "pmf")
    shapes = SHAPES.get(name, (0.3, 1.7)[: distribution.numargs])
    fixed = shapes[:1] if name in ("binom", "betabinom") else ()
    start = np.array([*shapes[len(fixed) :], *(() if is_discrete else (0.1, 1.3))])
    points = np.arange(-1, 12) if is_discrete else np.linspace(-2.5, 4, 30)
    methods = ["pmf", "logpmf"] if is_discrete else ["pdf", "logpdf"]
    methods += ["cdf", "sf", "logcdf", "logsf"] * any(family[1:5]) + ["ppf"] * bool(family.ppf)
    for method in methods:
        given = np.linspace(0.1, 0.9, 5) if method == "ppf" else points
        evaluate = getattr(distribution, method)
        finite = np.isfinite(expected := evaluate(given, *fixed, *start))
        tape = TracedFunction(Call(evaluate, (given, *fixed), spread=True), start, True, 1)
        np.testing.assert_allclose(tape.values(start), expected, rtol=1e-9, atol=1e-13)
        check(lambda p, f=evaluate, at=given[finite]: f(at, *fixed, *p), start)


def test_the_columns_of_picked_rows_share_one_index():
    picked = np.random.default_rng(0).integers(0, 50, 1000)
    x = np.linspace(0, 1, 200)
    traced = trace_function(lambda x: np.prod(x.reshape(-1, 4)[picked], axis=1).sum(), x)
    rows, expected = x.reshape(-1, 4)[picked], np.zeros((50, 4))
    for j in range(4):
        np.add.at(expected[:, j], picked, np.delete(rows, j, axis=1).prod(axis=1))
    np.testing.assert_allclose(traced.gradient(x), expected.ravel())
    assert traced.branch.tape.data.size < 2 * len(picked)
