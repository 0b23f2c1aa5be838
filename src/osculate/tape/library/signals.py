"""Differences, running sums, convolutions, linear filters and Fourier transforms."""

import math
from functools import partial
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.tape.library.matrices import solution
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.elementwise import frozen, tape_of
from osculate.tape.recording.hosted import linear_map
from osculate.tape.recording.standin import StandIn, follows
from osculate.tape.recording.traced import Traced, as_traced, traced
from osculate.tape.sweeps import operations as op

MOST_TAPS = 1500  # With more that are not zero, an FFT is faster.
# The modes of scipy.ndimage, by the names that `np.pad` has for them.
PADS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def _last(x: Any, axis: int) -> Any:
    return x if axis in (-1, np.ndim(x) - 1) else np.moveaxis(x, axis, -1)


def _back(x: Any, axis: int) -> Any:
    return x if axis in (-1, np.ndim(x) - 1) else np.moveaxis(x, -1, axis)


@follows("numpy.diff", "linear")
def _difference(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if prepend is not None or append is not None:
        edge = [1 if k == axis % a.ndim else length for k, length in enumerate(a.shape)]
        pieces = [one for one in (prepend, a, append) if one is not None]
        a = np.concatenate(
            [one if np.ndim(one) else np.broadcast_to(one, edge) for one in pieces], axis
        )
    before = (slice(None),) * (axis % a.ndim)
    for _ in range(n):
        a = a[(*before, slice(1, None))] - a[(*before, slice(None, -1))]
    return a


@follows("numpy.gradient", "linear")
def _gradient(f: Any, *spacing: Any, axis: Any = None) -> Any:
    axes = list(range(f.ndim) if axis is None else np.atleast_1d(axis))
    spacing = (spacing or (1.0,)) * len(axes) if len(spacing) < len(axes) else spacing
    slopes = []
    for one, places in zip(axes, spacing, strict=True):
        y = _last(f, one)
        widths = np.diff(places) if np.ndim(places) else places * np.ones(y.shape[-1] - 1)
        sides = _difference(y) / widths
        share = widths[1:] / (widths[1:] + widths[:-1])
        inner = share * sides[..., :-1] + (1 - share) * sides[..., 1:]
        slopes.append(_back(np.concatenate([sides[..., :1], inner, sides[..., -1:]], -1), one))
    return slopes[0] if len(axes) == 1 else tuple(slopes)


def _trapezoids(y: Any, x: Any, dx: Any, axis: int) -> Any:
    y = _last(y, axis)
    widths = dx if x is None else np.diff(x if np.ndim(x) == 1 else _last(x, axis))
    return 0.5 * widths * (y[..., 1:] + y[..., :-1])


@follows("numpy.trapezoid numpy.trapz scipy.integrate.trapezoid", "linear")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if isinstance(x, StandIn) or np.ndim(x) != 1 or len(x) != y.shape[axis]:
        return np.sum(_trapezoids(y, x, dx, axis), -1)
    weights = np.convolve(x[1:] - x[:-1], [0.5, 0.5])
    return np.sum(_last(y, axis) * weights, -1)


@follows("scipy.integrate.cumulative_trapezoid", "linear")
def _running_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Any:
    areas = _trapezoids(y, x, dx, axis)
    if initial is not None:
        areas = np.concatenate([np.zeros((*areas.shape[:-1], 1)), areas], -1)
    return _back(np.cumsum(areas, -1), axis)


@follows("scipy.integrate.simpson", "linear")
def _simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    """The rule is linear in y, so its weights are what it makes of each point alone."""
    from scipy.integrate import simpson

    count = y.shape[axis]
    if isinstance(x, StandIn) or np.ndim(x) > 1 or count > MOST_TAPS:
        raise Untraceable
    return np.sum(_last(y, axis) * simpson(np.eye(count), x=x), -1) * (dx if x is None else 1.0)


def _recurrence(weights: Any, x: Any) -> Traced:
    """Solve Σ weights[j]·y[i - j] = x[i] along the last axis, where weights[0] is 1."""
    tape = tape_of(weights, x)
    rows = as_traced(tape, x).whole(), as_traced(tape, weights).whole()
    return traced(
        tape, tape.emit_array(op.RECUR, x.size, *rows, details=(x.shape[-1], 0, 0)), x.shape
    )


@follows("numpy.cumsum", "linear")
def _running_sum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    if axis is None:
        a, axis = a if a.ndim == 1 else a.ravel(), 0
    return _back(_recurrence(np.array([1.0, -1.0]), _last(a, axis)), axis)


follows("add.accumulate", "linear")(lambda a, axis=0: _running_sum(a, axis))


def _scan(combine: Any, a: Any, axis: int | None = None) -> Any:
    """Hillis and Steele's scan, which takes log₂ n passes over the whole array."""
    x, reach = a.ravel().copy() if axis is None else _last(a, axis).copy(), 1
    while reach < x.shape[-1]:
        x[..., reach:] = combine(x[..., :-reach], x[..., reach:])
        reach *= 2
    return _back(x, axis or 0)


follows("numpy.cumprod", "general")(partial(_scan, np.multiply))
for _ufunc in (np.multiply, np.maximum, np.minimum, np.logaddexp):
    follows(f"{_ufunc.__name__}.accumulate")(lambda a, axis=0, ufunc=_ufunc: _scan(ufunc, a, axis))


def _convolution(a: Any, b: Any, offset: int, size: int) -> Traced:
    """Return a stretch of the full convolution of two vectors."""
    tape = tape_of(a, b)
    a, b = (a, b) if isinstance(a, StandIn) else (b, a)
    taps = min(a.size, b.size if isinstance(b, StandIn) else np.count_nonzero(b))
    rows = as_traced(tape, a).whole(), as_traced(tape, b).whole()
    by_fft = bool(taps > MOST_TAPS)
    tape.needs_python |= by_fft
    row = tape.emit_array(op.CONVOLVE, size, *rows, details=(offset, 0, by_fft))
    return traced(tape, row, (size,))


def _kept(mode: str, length: int, other: int, same: int) -> slice:
    """Return the part of a full convolution that a mode keeps. "same" keeps this many, centred."""
    full, least = length + other - 1, min(length, other)
    start = {"full": 0, "valid": least - 1, "same": (full - same) // 2}[mode]
    return slice(start, start + same if mode == "same" else full - start)


@follows("numpy.convolve", "bilinear")
def _numpy_convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = (one if np.ndim(one) == 1 else np.reshape(one, 1) for one in (a, v))
    kept = _kept(mode, len(a), len(v), max(len(a), len(v)))
    return _convolution(a, v, kept.start, kept.stop - kept.start)


@follows("numpy.correlate")
def _numpy_correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if len(a) < len(v):
        return _numpy_convolve(v, a[::-1], mode)[::-1]
    return _numpy_convolve(a, v[::-1], mode)


@follows("scipy.signal.convolve scipy.signal.fftconvolve scipy.signal.oaconvolve", "bilinear")
@follows("scipy.signal.convolve2d", "bilinear")
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """With its rows padded to the full length, a convolution of images is one of vectors."""
    if in1.ndim != in2.ndim or method not in ("auto", "direct", "fft", "fill"):
        raise Untraceable
    kept = tuple(_kept(mode, n, m, n) for n, m in zip(in1.shape, in2.shape, strict=True))
    if in1.ndim == 1:
        return _convolution(in1, in2, kept[0].start, kept[0].stop - kept[0].start)
    full = [n + m - 1 for n, m in zip(in1.shape, in2.shape, strict=True)]

    def flat(x: Any) -> Any:
        margins = [(0, 0), *((0, n - own) for n, own in zip(full[1:], x.shape[1:], strict=True))]
        return np.pad(x, margins).ravel()

    return _convolution(flat(in1), flat(in2), 0, math.prod(full)).reshape(full)[kept]


follows("scipy.signal.correlate")(
    lambda in1, in2, *args, **rest: convolve(in1, np.flip(in2), *args, **rest)
)


def _filtered(input: Any, weights: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    """scipy.ndimage's correlation."""
    margins = [(n // 2, n - 1 - n // 2) for n in weights.shape]
    if mode == "constant":
        return convolve(np.pad(input, margins, constant_values=cval), np.flip(weights), "valid")
    return convolve(np.pad(input, margins, PADS[mode]), np.flip(weights), "valid")  # type: ignore[call-overload]


def _filtered_along(input: Any, weights: Any, axis: int = -1, **options: Any) -> Any:
    shape = [-1 if k == axis % input.ndim else 1 for k in range(input.ndim)]
    return _filtered(input, weights.reshape(shape), **options)


def _reversed(weights: Any) -> Any:
    """A kernel of even length gains a zero, which keeps its centre where SciPy has it."""
    return np.flip(np.pad(weights, [(0, 1 - n % 2) for n in weights.shape]))


follows("scipy.ndimage.correlate")(_filtered)
follows("scipy.ndimage.correlate1d")(_filtered_along)
follows("scipy.ndimage.convolve")(
    lambda x, weights, **rest: _filtered(x, _reversed(weights), **rest)
)
follows("scipy.ndimage.convolve1d")(
    lambda x, weights, *args, **rest: _filtered_along(x, _reversed(weights), *args, **rest)
)
follows("scipy.ndimage.uniform_filter1d")(
    lambda x, size, *args, **rest: _filtered_along(x, np.full(size, 1 / size), *args, **rest)
)


@follows("scipy.ndimage.gaussian_filter1d")
def _gaussian_along(
    input: Any, sigma: Any, axis: int = -1, *, truncate: float = 4.0, **rest: Any
) -> Any:
    radius = int(truncate * sigma + 0.5)
    weights = np.exp(-0.5 / sigma**2 * np.arange(-radius, radius + 1.0) ** 2)
    return _filtered_along(input, weights / weights.sum(), axis, **rest)


@follows("scipy.ndimage.gaussian_filter")
def _gaussian(input: Any, sigma: Any, **options: Any) -> Any:
    for axis, width in enumerate(sigma if np.ndim(sigma) else [sigma] * input.ndim):
        input = _gaussian_along(input, width, axis, **options) if width > 0 else input
    return input


@follows("scipy.signal.lfilter")
def _linear_filter(b: Any, a: Any, x: Any, axis: int = -1) -> Any:
    a, b, x = np.atleast_1d(a), np.atleast_1d(b), _last(x, axis)

    def causal(weights: Any, y: Any) -> Any:
        if not (isinstance(weights, StandIn) or isinstance(y, StandIn)):
            from scipy.signal import lfilter

            return lfilter(weights, [1.0], y)
        return convolve(y, weights.reshape((1,) * (y.ndim - 1) + (-1,)))[..., : y.shape[-1]]

    driven, weights = causal(b / a[0], x), a / a[0]
    if len(a) > 1:
        driven = solution(weights, driven, partial(_recurrence, frozen(weights)), causal)
    return _back(driven, axis)


def _hartley(length: int, x: Array, _: Array) -> Array:
    """It is real and symmetric, and so its own transpose."""
    spectrum = np.fft.fft(x.reshape(-1, length))
    return spectrum.real - spectrum.imag


def _resized(x: Any, length: int) -> Any:
    return np.pad(x[..., :length], [(0, 0)] * (x.ndim - 1) + [(0, max(length - x.shape[-1], 0))])


def _fourier(sign: int, a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    """Σ x·exp(sign·2πijk/n). The even part of Hartley's transform has the cosines."""
    x = _last(a, axis) if n is None else _resized(_last(a, axis), n)
    length = x.shape[-1]
    own_norm = "forward" if sign < 0 else "backward"
    scale = (
        length**-0.5 if norm == "ortho" else 1 / length if (norm or "backward") == own_norm else 1.0
    )

    def transform(part: Any) -> Any:
        both = linear_map([partial(_hartley, length)] * 2, x.shape, part * (0.5 * scale))
        mirrored = both[..., -np.arange(length)]
        return both + mirrored + sign * 1j * (both - mirrored)

    is_complex = x.dtype.kind == "c"
    return _back(transform(x.real) + 1j * transform(x.imag) if is_complex else transform(x), axis)


def _real_fourier(a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    spectrum = _last(_fourier(-1, a, n, axis, norm), axis)
    return _back(spectrum[..., : spectrum.shape[-1] // 2 + 1], axis)


def _real_inverse(a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    n = n or 2 * (a.shape[axis] - 1)
    frequencies = np.arange(n // 2 + 1)
    counts = np.where((frequencies == 0) | (2 * frequencies == n), 1.0, 2.0)
    half = _resized(_last(a, axis), len(counts)) * counts
    return _back(_fourier(1, half, n, -1, norm).real, axis)


def _fourier_of_image(sign: int, a: Any, *, norm: Any = None) -> Any:
    return _fourier(sign, _fourier(sign, a, norm=norm), axis=-2, norm=norm)


TRANSFORMS = {
    "fft": partial(_fourier, -1),
    "ifft": partial(_fourier, 1),
    "rfft": _real_fourier,
    "irfft": _real_inverse,
    "fft2": partial(_fourier_of_image, -1),
    "ifft2": partial(_fourier_of_image, 1),
    "rfft2": lambda a: _fourier(-1, _real_fourier(a), axis=-2),
    "irfft2": lambda a, s=(None, None): _real_inverse(_fourier(1, a, s[0], -2), s[1]),
}
for _name, _transform in TRANSFORMS.items():
    follows(f"numpy.fft.{_name} scipy.fft.{_name}", "general")(_transform)
