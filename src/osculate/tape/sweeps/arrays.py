"""The interpreter's operations that are not elementwise."""

import numpy as np

from osculate.arrays.space import EPSILON, Array
from osculate.compiled.intrinsics import Pointer, call_fortran, shifted
from osculate.compiled.kernels import fused_jitable, jitable, kernel, vector_jitable
from osculate.tape.sweeps.steps import TAPS

SHORTEST_RUN = 8  # Entries. Shorter runs of an index are moved faster one entry at a time.
# Of the largest. The far tail of a constant Gaussian need not be applied. Computed taps may be
# derivatives, of any range, and all count.
NEGLIGIBLE_TAP = EPSILON**2
PLAIN, TRANSPOSED = ord("N"), ord("T")


@kernel
def find_runs(index: Array) -> tuple[int, int]:
    """Return the length and the rise, 0 or 1, of equal runs that make up the index; or (1, 0)."""
    rise, length = index[min(1, len(index) - 1)] - index[0], 1
    while length < len(index) and index[length] == index[length - 1] + rise:
        length += 1
    if not 0 <= rise <= 1 or len(index) % length or length < min(SHORTEST_RUN, len(index)):
        return 1, 0
    for first in range(length, len(index), length):
        for i in range(1, length):
            if index[first + i] != index[first] + rise * i:
                return 1, 0
    return length, rise


@jitable
def fill(out: Pointer, number: float, count: int) -> None:
    for i in range(count):
        out[i] = number


@jitable
def copy(out: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        out[i] = source[i]


@jitable
def add_to(out: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        out[i] += source[i]


@vector_jitable
def total(source: Pointer, count: int) -> float:
    result = 0.0
    for i in range(count):
        result += source[i]
    return result


@fused_jitable
def add_compensated(out: Pointer, term: float) -> None:
    """Add to out[0], and keep in out[1] what rounding has lost so far (Kahan 1965)."""
    term += out[1]
    result = out[0] + term
    out[1] = term - (result - out[0]) if abs(result) < np.inf else 0.0
    out[0] = result


@jitable
def gather(
    out: Pointer, source: Pointer, index: Pointer, run: int, rise: int, start: int, count: int
) -> None:
    """Do a block that begins at the point `start`."""
    for i in range(count if run == 1 else 0):
        out[i] = source[int(index[i])]
    done, left = count if run == 1 else 0, run - start % run
    while done < count:
        length, first = min(left, count - done), shifted(source, int(index[done]))
        if rise:
            copy(shifted(out, done), first, length)
        else:
            fill(shifted(out, done), first[0], length)
        done, left = done + length, run


@jitable
def scatter(
    out: Pointer, source: Pointer, index: Pointer, run: int, rise: int, start: int, count: int
) -> None:
    if run == 1:  # Sorted places repeat, and a sum in memory would wait on itself.
        place, term = index[0], 0.0
        for i in range(count):
            if index[i] != place:
                out[int(place)] += term
                place, term = index[i], 0.0
            term += source[i]
        out[int(place)] += term
    done, left = count if run == 1 else 0, run - start % run
    while done < count:
        length, first = min(left, count - done), shifted(out, int(index[done]))
        if rise:
            add_to(first, shifted(source, done), length)
        else:
            first[0] += total(shifted(source, done), length)
        done, left = done + length, run


@jitable
def search(out: Pointer, grid: Pointer, points: Pointer, intervals: int, count: int) -> None:
    """Guess as if the grid were even, and bisect where that fails."""
    density = intervals / (grid[intervals] - grid[0])
    for i in range(count):
        x = points[i]
        guess = (x - grid[0]) * density
        low = int(min(guess, intervals - 1)) if guess > 0 else 0
        high = low + 1
        if x < grid[low]:
            low, high = 0, max(low, 1)
        elif x >= grid[high]:
            high = intervals
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if x < grid[middle] else (middle, high)
        out[i] = low


@jitable
def argmax(out: Pointer, source: Pointer, rows: int, length: int) -> None:
    """As in NumPy, the first NaN counts as largest."""
    for row in range(rows):
        best = row * length
        for i in range(best + 1, best + length):
            best = i if source[best] == source[best] and not source[i] <= source[best] else best
        out[row] = best


@jitable
def recur(
    out: Pointer, source: Pointer, weights: Pointer, terms: int, size: int, length: int, way: int
) -> None:
    for row in range(size // length):
        for done in range(length):
            i = row * length + (done if way > 0 else length - 1 - done)
            value = source[i]
            for j in range(1, min(terms, done + 1)):
                value -= weights[j] * out[i - way * j]
            out[i] = value


@fused_jitable
def _add_taps(out: Pointer, source: Pointer, taps: Pointer, first: int, end: int) -> None:
    w0, w1, w2, w3 = taps[0], taps[1], taps[2], taps[3]
    w4, w5, w6, w7 = taps[4], taps[5], taps[6], taps[7]
    for i in range(end - first):
        near = out[i] + w0 * source[i + 7] + w1 * source[i + 6] + w2 * source[i + 5]
        far = w4 * source[i + 3] + w5 * source[i + 2] + w6 * source[i + 1] + w7 * source[i]
        out[i] = near + w3 * source[i + 4] + far


@jitable
def convolve(
    out: Pointer,
    signal: Pointer,
    taps: Pointer,
    sizes: tuple[int, int, int],
    offset: int,
    group: Pointer,
    negligible: float,
) -> None:
    """`out` has room after it for the signal between zeros, and `group` has room for TAPS."""
    size, length, count = sizes
    padded, least = shifted(out, size), 0.0
    fill(out, 0.0, size + length + 2 * TAPS)
    copy(shifted(padded, TAPS), signal, length)
    for j in range(count):
        least = max(least, negligible * abs(taps[j]))
    j = 0
    while j < count:
        if taps[j] == 0 or abs(taps[j]) < least:
            j += 1
            continue
        for k in range(TAPS):
            group[k] = taps[j + k] if j + k < count else 0.0
        first, end = max(j - offset, 0), min(length + j + TAPS - 1 - offset, size)
        if first < end:
            _add_taps(
                shifted(out, first), shifted(padded, first + offset - j + 1), group, first, end
            )
        j += TAPS


@jitable
def matmul(
    out: Pointer, a: Pointer, b: Pointer, shape: tuple[int, int, int], turned: int, address: int
) -> None:
    """BLAS reads by columns, so it is asked for the product's transpose."""
    rows, inner, columns = shape
    is_left_turned, is_right_turned = turned & 1, turned >> 1
    if rows > 1 and columns > 1:
        flags = TRANSPOSED if is_right_turned else PLAIN, TRANSPOSED if is_left_turned else PLAIN
        right, left = inner if is_right_turned else columns, rows if is_left_turned else inner
        call_fortran(
            address, (*flags, columns, rows, inner, 1.0, b, right, a, left, 0.0, out, columns)
        )
        return
    is_left = columns == 1  # Whether the matrix is the left factor.
    matrix, vector = (a, b) if is_left else (b, a)
    by_rows = is_left_turned == 0 if is_left else is_right_turned == 1
    width, height = (inner, rows * columns) if by_rows else (rows * columns, inner)
    flag = TRANSPOSED if by_rows else PLAIN
    call_fortran(address, (flag, width, height, 1.0, matrix, width, vector, 1, 0.0, out, 1))
