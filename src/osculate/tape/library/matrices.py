"""Solves, factors and determinants.

LAPACK gives each value, which has no derivative by itself. The derivatives are those of its Taylor
series in the change δ of the matrix, written in operations that the tape can differentiate.
"""

import itertools
import operator
from collections import namedtuple
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.tape.library.complexes import follows_complex
from osculate.tape.library.ufuncs import smooth
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.elementwise import (
    chained,
    frozen,
    second_order,
    select,
    tape_of,
    times,
)
from osculate.tape.recording.hosted import Shape, hosted, linear_map
from osculate.tape.recording.standin import StandIn, follows
from osculate.tape.recording.traced import Traced, as_traced
from osculate.tape.recording.values import HostFunction

SignAndLogarithm = namedtuple("SignAndLogarithm", ["sign", "logabsdet"])
SMALL_ORDER = 3  # Up to this, formulas are written out, so that they need no call of Python.
# Taylor's series for exp has every digit with this many terms, once the norm is below 1.
EXPM_TERMS, EXPM_NORM_STEP = 18, 16


def _checked(result: Any) -> Any:
    *values, failure = result
    if failure:
        raise np.linalg.LinAlgError
    return values[0] if len(values) == 1 else values


# LAPACK reads by columns, so each of these hands it the transpose.


def _lu(order: int, matrix: Array, _: Array) -> Array:
    factor, pivots = _checked(scipy.linalg.lapack.dgetrf(matrix.reshape(order, order).T))
    return np.append(factor.T, pivots)


def _lu_solve(order: int, is_transposed: bool, right: Array, factor: Array) -> Array:
    if not np.isfinite(factor[-1]):
        raise np.linalg.LinAlgError
    parts = factor[:-order].reshape(order, order).T, factor[-order:].astype(np.intc)
    return _checked(
        scipy.linalg.lapack.dgetrs(*parts, right.reshape(order, -1), trans=not is_transposed)
    )


def _lu_determinant(order: int, factor: Array, _: Array) -> Array:
    diagonal, swaps = factor[: -order : order + 1], np.sum(factor[-order:] != np.arange(order))
    return np.array([(-1.0) ** swaps * np.prod(np.sign(diagonal)), np.log(abs(diagonal)).sum()])


def _stack_solve(shape: Shape, is_transposed: bool, right: Array, matrices: Array) -> Array:
    stack = matrices.reshape(shape)
    return np.linalg.solve(stack.mT if is_transposed else stack, right.reshape(*shape[:-1], -1))


def _triangular_solve(
    order: int, lower: bool, is_transposed: bool, right: Array, matrix: Array
) -> Array:
    triangle, sides = matrix.reshape(order, order).T, right.reshape(order, -1)
    return _checked(
        scipy.linalg.lapack.dtrtrs(triangle, sides, lower=not lower, trans=not is_transposed)
    )


def _cholesky(shape: Shape, matrix: Array, _: Array) -> Array:
    if len(shape) > 2:
        return np.linalg.cholesky(matrix.reshape(shape))
    return _checked(scipy.linalg.lapack.dpotrf(matrix.reshape(shape).T)).T


def _triangular_inverse(shape: Shape, lower: Array, _: Array) -> Array:
    if len(shape) > 2:
        return np.linalg.inv(lower.reshape(shape))
    return _checked(scipy.linalg.lapack.dtrtri(lower.reshape(shape).T)).T


def _inverse_of(function: Callable[..., Array], factor: Any) -> Callable[[Any], Traced]:
    """Return the map from right sides to solutions, with the matrix held still."""
    pair: list[HostFunction] = [partial(function, False), partial(function, True)]
    return lambda right: linear_map(pair, right.shape, right, factor)


def _square(a: Any) -> int:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise Untraceable
    return a.shape[-1]


def _general_inverse(a: Traced) -> Callable[[Any], Traced]:
    order = _square(a)
    if a.ndim > 2:
        return _inverse_of(partial(_stack_solve, a.shape), a)
    return _inverse_of(partial(_lu_solve, order), hosted(partial(_lu, order), (a.size + order,), a))


def solution(a: Any, b: Any, inverse: Callable[[Any], Any], multiply: Any = np.matmul) -> Any:
    """With y = A⁻¹b, the change of y is d - A⁻¹δ·d + ..., where d = A⁻¹(b - Ay)."""
    if not isinstance(a, StandIn):
        return inverse(b)
    y = frozen(inverse(b))
    change = inverse(b - multiply(a, y))
    if a.tape.order > 1:
        change = change - second_order(inverse(multiply(a - frozen(a), change)))
    return chained(y, change)


@follows("numpy.linalg.solve")
def solve(a: Any, b: Any) -> Any:
    if _square(a) <= SMALL_ORDER:
        return np.linalg.inv(a) @ b
    if a.ndim > 2 or b.ndim > 2:
        right = b[:, None] if b.ndim == 1 else b
        stack = np.broadcast_shapes(a.shape[:-2], right.shape[:-2])
        a, right = (np.broadcast_to(one, stack + one.shape[-2:]) for one in (a, right))
        y = solution(a, right, _general_inverse(as_traced(tape_of(a, b), a)))
        return y[..., 0] if b.ndim == 1 else y
    if len(b) != _square(a):
        raise Untraceable
    return solution(a, b, _general_inverse(as_traced(tape_of(a, b), a)))


@follows_complex("numpy.linalg.solve")
def _complex_solve(a: Any, b: Any) -> Any:
    a, b, order = a + 0j, b + 0j, _square(a)
    axis = -1 if b.ndim == 1 else -2
    both = np.linalg.solve(
        np.block([[a.real, -a.imag], [a.imag, a.real]]), np.concatenate([b.real, b.imag], axis)
    )
    real, imag = np.split(both, [order], axis)
    return real + 1j * imag


@follows_complex("numpy.linalg.inv scipy.linalg.inv")
@follows("numpy.linalg.inv scipy.linalg.inv")
def _inverse(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    if (order := _square(a)) > SMALL_ORDER:
        return np.linalg.solve(a, np.eye(order))
    entries = _entries(a)
    adjugate = [[_cofactor(entries, j, i) for j in range(order)] for i in range(order)]
    inverse = 1 / sum(entries[0][k] * adjugate[k][0] for k in range(order))
    return _matrix([[one * inverse for one in row] for row in adjugate])


def _entries(a: Any) -> list[list[Any]]:
    return [
        [a[(..., i, j) if a.ndim > 2 else (i, j)] for j in range(a.shape[-1])]
        for i in range(a.shape[-1])
    ]


def _matrix(entries: list[list[Any]]) -> Any:
    flat = np.stack([one for row in entries for one in row], -1 if np.ndim(entries[0][0]) else 0)
    return flat.reshape(*flat.shape[:-1], len(entries), -1)


def _cofactor(entries: list[list[Any]], i: int, j: int) -> Any:
    minor = [row[:j] + row[j + 1 :] for row in entries[:i] + entries[i + 1 :]]
    determinant = _small_determinant(minor) if minor else 1.0
    return -determinant if (i + j) % 2 else determinant


def _small_determinant(entries: list[list[Any]]) -> Any:
    if len(entries) == 1:
        return entries[0][0]
    return reduce(
        operator.add, (one * _cofactor(entries, 0, j) for j, one in enumerate(entries[0]))
    )


def _mirrored(a: Any, lower: bool) -> Any:
    """Return the symmetric matrix that LAPACK takes one triangle to stand for."""
    rows, columns = np.indices(a.shape[-2:])
    high, low = np.maximum(rows, columns), np.minimum(rows, columns)
    return a[..., high, low] if lower else a[..., low, high]


@follows("scipy.linalg.solve")
def _scipy_solve(a: Any, b: Any, lower: bool = False, *, assume_a: Any = None, **rest: Any) -> Any:
    is_symmetric = assume_a in ("sym", "symmetric", "pos", "positive definite")
    if rest.get("transposed") or not (is_symmetric or assume_a in (None, "gen", "general")):
        raise Untraceable
    return solve(_mirrored(a, lower) if is_symmetric else a, b)


@follows("scipy.linalg.solve_triangular")
def _solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False, **rest: Any) -> Any:
    if rest.get("unit_diagonal") or a.ndim != 2 or len(b) != _square(a):
        raise Untraceable
    if trans not in (0, "N"):
        a, lower = a.T, not lower
    inverse = _inverse_of(partial(_triangular_solve, len(a), lower), as_traced(tape_of(a, b), a))
    return solution(np.tril(a) if lower else np.triu(a), b, inverse)


@follows("numpy.linalg.cholesky")
def _lower_factor(a: Traced, upper: bool = False) -> Any:
    """With S = L⁻¹δL⁻ᵀ, the change of L is L(F - Φ(FFᵀ) + ...), where F = Φ(S).

    Φ keeps the lower triangle, and halves the diagonal.
    """
    if upper:
        return _lower_factor(a.mT).mT
    if _square(a) <= SMALL_ORDER:
        return _small_factor(_entries(a))
    factor = hosted(partial(_cholesky, a.shape), a.shape, a)
    inverse = hosted(partial(_triangular_inverse, a.shape), a.shape, factor)
    halving = np.tri(_square(a)) - 0.5 * np.eye(a.shape[-1])
    change = halving * (inverse @ _mirrored(a - frozen(a), True) @ inverse.mT)
    if a.tape.order > 1:
        change = change - second_order(halving * (change @ change.mT))
    return chained(factor, factor @ change)


def _small_factor(a: list[list[Any]]) -> Any:
    for i, j in itertools.product(range(len(a)), repeat=2):
        rest = a[i][j] - sum(a[i][k] * a[j][k] for k in range(min(i, j)))
        a[i][j] = rest / a[j][j] if j < i else np.sqrt(rest) if j == i else times(rest, 0.0)
    return _matrix(a)


@follows("scipy.linalg.cholesky")
def _scipy_cholesky(a: Traced, lower: bool = False, **rest: Any) -> Any:
    return _lower_factor(a, not lower)


@follows("scipy.linalg.cho_factor")
def _cho_factor(a: Traced, lower: bool = False, **rest: Any) -> Any:
    return _lower_factor(a, not lower), lower


@follows("scipy.linalg.cho_solve", "joining")
def _cho_solve(c_and_lower: Any, b: Any, **rest: Any) -> Any:
    factor, lower = c_and_lower
    factor, b = factor if lower else factor.T, as_traced(tape_of(factor, b), b)
    return _solve_triangular(factor, _solve_triangular(factor, b, lower=True), "T", True)


@follows("scipy.linalg.solve_banded", "joining")
def _solve_banded(l_and_u: Any, ab: Any, b: Any, **rest: Any) -> Any:
    tape, (below, above), order = tape_of(ab, b), l_and_u, np.shape(ab)[1]
    bands, b = as_traced(tape, ab), as_traced(tape, b)
    if b.shape != (order,):
        raise Untraceable

    def multiply(bands: Any, y: Any) -> Any:
        terms = np.pad(bands * y, ((0, 0), (below, above)))
        return sum(row[below + above - k :][:order] for k, row in enumerate(terms))

    return solution(bands, b, _inverse_of(partial(_banded_solve, below, above), bands), multiply)


def _banded_solve(below: int, above: int, is_transposed: bool, right: Array, bands: Array) -> Array:
    padded = np.pad(bands.reshape(below + above + 1, -1), ((below, 0), (0, 0)))
    factor, pivots = _checked(scipy.linalg.lapack.dgbtrf(padded, below, above))
    return _checked(
        scipy.linalg.lapack.dgbtrs(factor, below, above, right, pivots, trans=is_transposed)
    )


@follows("numpy.linalg.slogdet")
def _log_determinant(a: Traced) -> Any:
    """With E = A⁻¹δ, log|A| changes by tr(E) - tr(E²)/2 + ..."""
    order = _square(a)
    if order <= SMALL_ORDER:
        determinant = _small_determinant(_entries(a))
        return SignAndLogarithm(smooth(np.sign)(determinant), np.log(smooth(abs)(determinant)))
    if a.ndim > 2:
        signs, logarithms = zip(*map(_log_determinant, a), strict=True)
        return SignAndLogarithm(np.stack(signs), np.stack(logarithms))
    factor = hosted(partial(_lu, order), (a.size + order,), a)
    sign, logarithm = hosted(partial(_lu_determinant, order), (2,), factor)
    inverse = frozen(_inverse_of(partial(_lu_solve, order), factor)(np.eye(order)))
    change = np.sum(inverse.T * a)
    if a.tape.order > 1:
        relative = inverse @ (a - frozen(a))
        change = change - second_order(0.5 * np.sum(relative * relative.T))
    return SignAndLogarithm(sign, chained(logarithm, change))


@follows_complex("numpy.linalg.det scipy.linalg.det")
@follows("numpy.linalg.det scipy.linalg.det")
def _determinant(a: Any, **rest: Any) -> Any:
    if _square(a) <= SMALL_ORDER:
        return 1.0 * _small_determinant(_entries(a))
    sign, logarithm = _log_determinant(as_traced(a.tape, a))
    return sign * np.exp(logarithm)


def _eigensystem(order: int, matrix: Array, _: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix.reshape(order, order))
    return np.vstack([values, vectors])


@follows("numpy.linalg.eigvalsh scipy.linalg.eigvalsh")
def _eigenvalues(a: Traced) -> Any:
    """With E = VᵀδV, λᵢ changes by Eᵢᵢ + ΣEᵢⱼ²/(λᵢ - λⱼ) + ... Equal ones are left out of it."""
    order = _square(a)
    both = hosted(partial(_eigensystem, order), (order + 1, order), a.reshape(order, order))
    values, vectors = both[0], both[1:]
    image = _mirrored(a - frozen(a), True) @ vectors
    change = np.sum(vectors * image, 0)
    if a.tape.order > 1:
        gaps = values[:, None] - values
        change = change + second_order(
            np.sum((vectors.T @ image) ** 2 * select(gaps, 1 / gaps, 0.0), 1)
        )
    return chained(values, change)


def _pseudoinverse(shape: Shape, matrix: Array, _: Array) -> Array:
    tall = matrix.reshape(shape)
    if np.linalg.matrix_rank(tall) < shape[1]:
        raise np.linalg.LinAlgError
    return np.linalg.pinv(tall)


@follows("numpy.linalg.lstsq scipy.linalg.lstsq")
def _least_squares(a: Any, b: Any, rcond: Any = None) -> Any:
    """For full rank. The solution is that of the normal equations, (AᵀA)y = Aᵀb."""
    tape, (rows, columns) = tape_of(a, b), a.shape
    if rows < columns:
        raise Untraceable
    inverse = hosted(partial(_pseudoinverse, a.shape), (columns, rows), as_traced(tape, a))
    y, gram_inverse = frozen(inverse @ b), inverse @ inverse.T
    step = gram_inverse @ (a.T @ (b - a @ y))
    if tape.order > 1:
        step = step + second_order(step - gram_inverse @ (a.T @ (a @ step)))
    y = chained(y, step)
    return y, np.atleast_1d(np.sum((b - a @ y) ** 2, 0)), columns, _singular_values(a)


def _singular_values(a: Any) -> Any:
    return np.sqrt(np.linalg.eigvalsh(a.T @ a))[::-1]


@follows_complex("scipy.linalg.expm")
@follows("scipy.linalg.expm")
def _matrix_exponential(a: Any) -> Any:
    """Scale and square. The tape holds while the norm stays within the same wide range."""
    norm, limit = np.max(np.sum(abs(a.real) + abs(a.imag), -1)), EXPM_NORM_STEP
    while not norm <= limit and limit < 1 / np.finfo(float).eps:
        limit *= EXPM_NORM_STEP
    identity, small = np.eye(_square(a)), a / limit
    excess = small / EXPM_TERMS  # exp - I, which keeps the digits of small entries.
    for k in range(EXPM_TERMS - 1, 0, -1):
        excess = (small + small @ excess) / k
    for _ in range(limit.bit_length() - 1):
        excess = 2 * excess + excess @ excess
    return identity + excess


@follows("scipy.sparse.spsolve")
def _sparse_solve(A: Any, b: Traced) -> Any:
    from scipy.sparse.linalg import splu

    factor = splu(A.tocsc())

    def solve(way: str, right: Array, _: Array) -> Array:
        return factor.solve(right.reshape(A.shape[0], -1), way)

    return linear_map([partial(solve, "N"), partial(solve, "T")], b.shape, b)
