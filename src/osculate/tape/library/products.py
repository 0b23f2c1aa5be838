"""Products of arrays. All come down to `matmul`, and that to BLAS or to a few multiplications."""

import itertools
import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from osculate.tape.library.complexes import follows_complex, is_complex
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.cells import scattered
from osculate.tape.recording.elementwise import (
    LONG,
    from_numbers,
    is_in_parts,
    number_rows,
    tape_of,
)
from osculate.tape.recording.recorder import Recorder
from osculate.tape.recording.standin import EXTENSIONS, Options, Rule, follows
from osculate.tape.recording.traced import Traced, as_traced, traced
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.operations import ONE, ZERO

FEW_TERMS = 4  # A product with so few terms in each entry is written out.


def is_sparse(item: Any) -> bool:
    return hasattr(item, "tocoo")


@follows("matmul numpy.linalg.matmul", "bilinear")
def matmul(a: Any, b: Any) -> Any:
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise Untraceable
    tape, inner = tape_of(a, b), a.shape[-1]
    if not (a.size and b.size):
        return np.zeros(a.shape) @ np.zeros(b.shape)
    if max(a.ndim, b.ndim) <= 2 and max(a.size, b.size) <= tape.most_parts:
        return _of_numbers(tape, a, b)
    if a.ndim == b.ndim == 1:
        return np.sum(a * b)
    is_small = max(a.ndim, b.ndim) > 2 or is_in_parts(a) or is_in_parts(b)
    if inner <= (tape.most_parts if is_small else FEW_TERMS):
        return reduce(operator.add, (_outer_term(a, b, k) for k in range(inner)))
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    rows, columns = left.shape[-2], right.shape[-1]
    if 1 < columns <= tape.most_parts and rows >= LONG * columns:  # Then each column is one run.
        product = _by_blas(tape, right.mT, left.mT).mT
    else:
        product = _by_blas(tape, left, right)
    if min(a.ndim, b.ndim) > 1:
        return product
    return traced(tape, product.whole(), (*product.shape[:-2], rows * columns))


def _of_numbers(tape: Recorder, a: Any, b: Any) -> Traced:
    """Multiply small matrices entry by entry. Their constant zeros and ones cost nothing."""
    left, right, inner = number_rows(tape, a, a.shape), number_rows(tape, b, b.shape), a.shape[-1]
    width, entries = len(right) // inner, []
    for start, column in itertools.product(range(0, len(left), inner), range(width)):
        total = ZERO
        for x, y in zip(left[start : start + inner], right[column::width], strict=True):
            if ZERO not in (x, y):
                term = max(x, y) if min(x, y) == ONE else tape.emit(op.MULTIPLY, x, y)
                total = tape.emit(op.ADD, total, term) if total else term
        entries.append(total)
    shape = a.shape[:-1] + b.shape[1:]
    return from_numbers(tape, entries, shape) if shape else traced(tape, entries[0], ())


def _outer_term(a: Any, b: Any, k: int) -> Any:
    if b.ndim == 1:
        return a[..., k] * b[k]
    return a[k] * b[..., k, :] if a.ndim == 1 else a[..., k, None] * b[..., k, None, :]


def _by_blas(tape: Recorder, left: Any, right: Any) -> Traced:
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if stack and right.ndim == 2:
        product = _by_blas(tape, left.reshape(-1, left.shape[-1]), right)
        return traced(tape, product.row, (*left.shape[:-1], right.shape[-1]))
    rows, turned = [], 0
    for side, factor in enumerate((left, right)):
        if factor.shape[:-2] != stack:
            factor = np.broadcast_to(factor, stack + factor.shape[-2:])
        layout = factor.held if isinstance(factor, Traced) else factor
        is_turned = (
            layout is not None and not layout.flags.c_contiguous and layout.mT.flags.c_contiguous
        )
        rows.append(as_traced(tape, factor.mT if is_turned else factor).whole())
        turned |= is_turned << side
    shape = (*stack, left.shape[-2], right.shape[-1])
    row = tape.emit_array(op.MATMUL, math.prod(shape), *rows, details=(*shape[-2:], turned))
    return traced(tape, row, shape)


def sparse_product(matrix: Any, x: Any) -> Any:
    """Return matrix @ x, as a gather, a product and a scatter."""
    if is_complex(matrix) or is_complex(x):
        real, imag = (lambda y, m=m: sparse_product(m, y) for m in (matrix.real, matrix.imag))
        x = x + 0j
        return real(x.real) - imag(x.imag) + 1j * (real(x.imag) + imag(x.real))
    if x.ndim == 2:
        return np.stack([sparse_product(matrix, column) for column in x.T], axis=1)
    entries, tape, size = matrix.tocoo(), x.tape, matrix.shape[0]
    if x.shape != matrix.shape[1:]:
        raise Untraceable
    if not entries.nnz:
        return np.zeros(size)
    terms = (x[entries.col] * entries.data).whole()
    chain = tape.emit_array(op.ZEROS, size)
    return traced(tape, scattered(tape, chain, size, terms, entries.row.astype(np.int64)), (size,))


def _extend(function: Any, rule: Rule, args: Any, options: Options) -> Any:
    if len(args) != 2 or rule.name.endswith("spsolve") or not any(map(is_sparse, args)):
        return NotImplemented
    from scipy.sparse import isspmatrix

    a, b = args
    is_product = rule.name == "multiply" and any(map(isspmatrix, args)) and a.ndim and b.ndim
    if not (is_product or rule.name == "matmul"):
        raise Untraceable("The tape follows a sparse matrix only in a product with `@`.")
    return sparse_product(a, b) if is_sparse(a) else sparse_product(b.T, a.T).T


EXTENSIONS.insert(1, _extend)


@follows("numpy.tensordot", "bilinear")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    if np.ndim(axes) == 0:
        axes = range(a.ndim - axes, a.ndim), range(axes)
    first, second = ([*np.atleast_1d(side).astype(int)] for side in axes)
    a, b = np.moveaxis(a, first, range(-len(first), 0)), np.moveaxis(b, second, range(len(second)))
    outer = a.shape[: a.ndim - len(first)], b.shape[len(second) :]
    return (a.reshape(math.prod(outer[0]), -1) @ b.reshape(-1, math.prod(outer[1]))).reshape(
        sum(outer, ())
    )


@follows("numpy.dot", "bilinear")
def _dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@follows("numpy.kron", "bilinear")
def _kron(a: Any, b: Any) -> Any:
    if np.ndim(a) != np.ndim(b):
        a, b = np.atleast_2d(a), np.atleast_2d(b)
    spread = np.expand_dims(a, tuple(range(1, 2 * a.ndim, 2)))
    product = spread * np.expand_dims(b, tuple(range(0, 2 * b.ndim, 2)))
    return product.reshape(np.multiply(a.shape, b.shape))


@follows("numpy.cross numpy.linalg.cross", "bilinear")
def _cross(a: Any, b: Any, axis: int = -1) -> Any:
    u, v = list(np.moveaxis(a, axis, 0)), list(np.moveaxis(b, axis, 0))
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    (x, y, z), (p, q, r) = u, v
    return np.stack([y * r - z * q, z * p - x * r, x * q - y * p], axis)


follows("numpy.outer numpy.linalg.outer", "bilinear")(
    lambda a, b: np.ravel(a)[:, None] * np.ravel(b)
)
follows("numpy.inner", "bilinear")(
    lambda a, b: _tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b
)
follows("numpy.vdot", "general")(lambda a, b: np.sum(np.conj(np.ravel(a)) * np.ravel(b)))
follows("vecdot numpy.linalg.vecdot", "general")(lambda a, b, axis=-1: np.sum(np.conj(a) * b, axis))
follows("numpy.linalg.multi_dot", "creating")(lambda tape, arrays: reduce(np.dot, arrays))


@follows("numpy.linalg.matrix_power", "general")
def _matrix_power(a: Any, n: int) -> Any:
    if n < 1:
        return _matrix_power(np.linalg.inv(a), -n) if n else np.eye(a.shape[-1])
    if n == 1:
        return a.copy()
    even = _matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@follows_complex("numpy.einsum")
@follows("numpy.einsum")
def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    """Contract two at a time, taking next the operand that leaves the smallest result."""
    labels, wanted = _labels(subscripts, operands)
    pending = [_without_repeats(*pair) for pair in zip(operands, labels, strict=True)]
    x, own = pending.pop(0)
    while pending:
        needed = [
            wanted + "".join(one[1] for one in pending if one is not other) for other in pending
        ]
        sizes = [
            _size_after((x, own), other, keep) for other, keep in zip(pending, needed, strict=True)
        ]
        best = sizes.index(min(sizes))
        x, own = _contracted((x, own), pending.pop(best), needed[best])
    x, own = _summed_to(x, own, wanted)
    return np.transpose(x, [own.index(label) for label in wanted])


Labelled = tuple[Any, str]


def _labels(subscripts: str, operands: Any) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with digits for an ellipsis."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    extra = [
        np.ndim(x) - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)
    ]
    digits = "0123456789"[: max(extra)]
    if not arrow:
        wanted = "..." + "".join(sorted(k for k in given if k.isalpha() and given.count(k) == 1))
    labels = [
        term.replace("...", digits[len(digits) - n :]) for term, n in zip(terms, extra, strict=True)
    ]
    return labels, wanted.replace("...", digits)


def _without_repeats(x: Any, labels: str) -> Labelled:
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            x = np.diagonal(x, 0, labels.index(label), labels.rindex(label))
            labels = labels.replace(label, "", 1)[::-1].replace(label, "", 1)[::-1] + label
    return x, labels


def _size_after(first: Labelled, second: Labelled, needed: str) -> int:
    lengths = {
        k: n for x, labels in (first, second) for k, n in zip(labels, np.shape(x), strict=True)
    }
    return math.prod(n for label, n in lengths.items() if label in needed)


def _summed_to(x: Any, labels: str, needed: str) -> Labelled:
    axes = tuple(k for k, label in enumerate(labels) if label not in needed)
    return np.sum(x, axes) if axes else x, "".join(label for label in labels if label in needed)


def _contracted(first: Labelled, second: Labelled, needed: str) -> Labelled:
    (a, left), (b, right) = (
        _summed_to(*first, needed + second[1]),
        _summed_to(*second, needed + first[1]),
    )
    stack = [k for k in left if k in right and k in needed]
    inner = [k for k in left if k in right and k not in needed]
    rows, columns = [k for k in left if k not in right], [k for k in right if k not in left]

    def as_matrices(x: Any, labels: str, down: list[str], across: list[str]) -> tuple[Any, Any]:
        x = np.transpose(x, [labels.index(k) for k in stack + down + across])
        ends = np.cumsum([len(stack), len(down)])
        lengths = x.shape[: ends[0]], x.shape[ends[0] : ends[1]], x.shape[ends[1] :]
        return x.reshape(*lengths[0], math.prod(lengths[1]), -1), lengths

    (a, a_lengths), (b, b_lengths) = (
        as_matrices(a, left, rows, inner),
        as_matrices(b, right, inner, columns),
    )
    is_dot = not (rows or columns)
    product = np.sum(a * b.mT, -1, keepdims=True) if is_dot else a @ b
    return product.reshape(product.shape[:-2] + a_lengths[1] + b_lengths[2]), "".join(
        stack + rows + columns
    )
