"""A table of nodes that kernels can extend, in which no operation stands twice.

The table's length is a power of two. Once it is full, it takes no more and is worthless: the
caller starts again with a longer one.
"""

from osculate.arrays.space import Array
from osculate.compiled.kernels import jitable, kernel
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.operations import ONE, OP, SIDES, SIZE, ZERO, A, B, C, P, Q, R

ACTIVE = 8  # Whether the node has a derivative by the variables.
BUCKET, NEXT = 9, 10  # A hash table. The first node's NEXT holds the count of nodes.
NOTE, SECOND_NOTE = 11, 12  # For the use of one pass.
COLUMNS = 13
NEIGHBOURS = 255
# A slice of a convolution is computed by itself, unless so small that many may overlap.
MOST_SLICES = 4


@jitable
def count_of(nodes: Array) -> int:
    return nodes[ZERO, NEXT]


@jitable
def is_link(operation: int) -> bool:
    return op.SUM <= operation <= op.SCATTER


@jitable
def node(
    nodes: Array, operation: int, a: int, b: int, c: int, size: int, p: int, q: int, r: int
) -> int:
    """Return the node for an operation, and add it if it is new."""
    # A node's bucket lies near its newest operand, which is still in the cache.
    scatter = (operation * 7 + min(a, b) * 13 + c * 5) & NEIGHBOURS
    bucket = (max(a, b, c) + scatter + p) & (len(nodes) - 1)
    is_shared = not op.SUM <= operation <= op.ZEROS  # Chains are changed in place.
    k = nodes[bucket, BUCKET] if is_shared else 0
    while k:
        differs = (nodes[k, OP] ^ operation) | (nodes[k, A] ^ a) | (nodes[k, B] ^ b)
        differs |= (nodes[k, C] ^ c) | (nodes[k, SIZE] ^ size)
        if not differs | (nodes[k, P] ^ p) | (nodes[k, Q] ^ q) | (nodes[k, R] ^ r):
            return k
        k = nodes[k, NEXT]
    k = count_of(nodes)
    if k == len(nodes):
        return ZERO
    nodes[k, OP], nodes[k, A], nodes[k, B], nodes[k, C] = operation, a, b, c
    nodes[k, SIZE], nodes[k, P], nodes[k, Q], nodes[k, R] = size, p, q, r
    is_active = operation == op.INPUT and q == op.VARIABLE
    for side in range(SIDES[operation]):
        is_active |= nodes[nodes[k, A + side], ACTIVE] > 0
    nodes[k, ACTIVE] = is_active
    if is_shared:
        nodes[k, NEXT], nodes[bucket, BUCKET] = nodes[bucket, BUCKET], k
    nodes[ZERO, NEXT] = k + 1
    return k


@jitable
def elementwise(nodes: Array, operation: int, a: int, b: int, c: int) -> int:
    size = max(nodes[a, SIZE], nodes[b, SIZE], nodes[c, SIZE])
    return node(nodes, operation, a, b, c, size, 0, 0, 0)


@jitable
def widened(nodes: Array, k: int, size: int) -> int:
    """Return node k at this size. A derivative that is the same everywhere has size one."""
    return k if nodes[k, SIZE] == size else node(nodes, op.FILL, k, ZERO, ZERO, size, 0, 0, 0)


@kernel
def load(nodes: Array, code: Array, order: int) -> tuple[int, int]:
    """Fill a blank table from recorded code, for derivatives up to `order`.

    The last row of the code names two others, the output and the guard. Return their nodes.
    """
    row, last = 0, len(code) - 1
    while row < last:
        operation, rows = code[row, 0], 1
        if operation <= op.DATA:
            a = b = c = r = 0
            p, size, q = code[row, 1], code[row, 2], code[row, 3]
        else:
            a, b = nodes[code[row, 1], NOTE], nodes[code[row, 2], NOTE]
            c, p, q, r = nodes[code[row, 3], NOTE], 0, 0, 0
            size = max(nodes[a, SIZE], nodes[b, SIZE], nodes[c, SIZE])
        if operation >= op.CALL:
            size = code[row + 1, 0] or size
            p, q, r, rows = code[row + 1, 1], code[row + 1, 2], code[row + 1, 3], 2
        is_large_slice = operation == op.SLICE and MOST_SLICES * size >= nodes[a, SIZE]
        if is_large_slice and nodes[a, OP] == op.CONVOLVE:
            operation, b, p, r = op.CONVOLVE, nodes[a, B], p + nodes[a, P], nodes[a, R]
            a = nodes[a, A]
        if operation == op.MULTIPLY and a == b and nodes[a, OP] == op.SQRT:
            # A squared norm takes its derivatives from the sum, which is smooth at zero too.
            square = elementwise(
                nodes, op.FREEZE, elementwise(nodes, operation, a, a, c), ZERO, ZERO
            )
            operation, a, b, c = op.CHAIN, nodes[a, A], square, ONE
        if operation == op.SECOND_ORDER:
            nodes[row, NOTE] = a if order > 1 else ZERO
        else:
            nodes[row, NOTE] = node(nodes, operation, a, b, c, size, p, q, r)
        row += rows
    return nodes[code[last, 0], NOTE], nodes[code[last, 1], NOTE]
