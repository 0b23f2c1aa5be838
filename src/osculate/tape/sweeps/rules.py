"""The rules of differentiation. Each adds the nodes of a derivative to the same table.

Those nodes have rules too, so a Hessian is a derivative of the gradient's nodes. A derivative that
is known to vanish is the node ZERO, and costs nothing.
"""

from osculate.arrays.space import Array
from osculate.compiled.kernels import jitable, kernel
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.graph import (
    ACTIVE,
    NOTE,
    SECOND_NOTE,
    count_of,
    elementwise,
    is_link,
    node,
    widened,
)
from osculate.tape.sweeps.operations import (
    FIRST_VARIABLE,
    HALF,
    MINUS_ONE,
    ONE,
    OP,
    SIDES,
    SIZE,
    ZERO,
    A,
    B,
    C,
    P,
    Q,
    R,
)

TANGENT, IS_WANTED = NOTE, SECOND_NOTE
ADJOINT, ADJOINT_CHAIN = NOTE, SECOND_NOTE  # An adjoint is the sum of these two.


@jitable
def partial(nodes: Array, k: int, side: int) -> int:
    """Return the derivative of the elementwise node k by its operand on one side."""
    operation, a, b, c = nodes[k, OP], nodes[k, A], nodes[k, B], nodes[k, C]
    if operation == op.SUBTRACT and side == 1:
        return MINUS_ONE
    if operation in (op.MULTIPLY, op.TIMES, op.TIMES_ADD) and side < 2:
        return a if side else b
    if operation == op.DIVIDE:
        inverse = elementwise(nodes, op.DIVIDE, ONE, b, ZERO)
        return product(nodes, k, product(nodes, inverse, MINUS_ONE)) if side else inverse
    if operation in (op.MAXIMUM, op.MINIMUM):
        return _is_chosen(nodes, k, side)
    if operation == op.SELECT:
        return elementwise(nodes, op.SELECT, ZERO if side else ONE, ONE if side else ZERO, c)
    if operation == op.POWER and side == 0:
        lower = elementwise(nodes, op.SUBTRACT, b, ONE, ZERO)
        return product(nodes, b, elementwise(nodes, op.POWER, a, lower, c))
    if operation == op.POWER:  # 0**b is taken as flat in b, even at the jump at b = 0.
        return product(nodes, k, elementwise(nodes, op.SELECT, c, ZERO, a))
    if operation == op.SQRT:
        return elementwise(nodes, op.DIVIDE, HALF, k, ZERO)
    if operation == op.EXP:
        return k
    if operation == op.LOG:
        return elementwise(nodes, op.DIVIDE, ONE, a, ZERO)
    if operation == op.SIN:
        return elementwise(nodes, op.COS, a, ZERO, ZERO)
    if operation == op.COS:
        return product(nodes, elementwise(nodes, op.SIN, a, ZERO, ZERO), MINUS_ONE)
    return c if operation == op.CHAIN and side == 0 else ONE


@jitable
def _is_chosen(nodes: Array, k: int, side: int) -> int:
    is_first = elementwise(nodes, op.EQUAL, k, nodes[k, A], ZERO)
    return elementwise(nodes, op.SUBTRACT, ONE, is_first, ZERO) if side else is_first


@jitable
def product(nodes: Array, a: int, b: int) -> int:
    if min(a, b) <= ONE:
        return max(a, b) if min(a, b) == ONE else ZERO
    return elementwise(nodes, op.TIMES, min(a, b), max(a, b), ZERO)


@jitable
def add_product(nodes: Array, total: int, a: int, b: int) -> int:
    """Return total + a·b."""
    if total == ZERO:
        return product(nodes, a, b)
    if a == ZERO or b == ZERO:
        return total
    if b == MINUS_ONE:
        return elementwise(nodes, op.SUBTRACT, total, a, ZERO)
    if a == ONE or b == ONE or max(nodes[a, SIZE], nodes[b, SIZE]) < nodes[total, SIZE]:
        return elementwise(nodes, op.ADD, total, product(nodes, a, b), ZERO)
    return elementwise(nodes, op.TIMES_ADD, a, b, total)


@jitable
def _extended(
    nodes: Array, chain: int, operation: int, a: int, c: int, size: int, like: int
) -> int:
    """Add a link with node `like`'s details to a chain, which is ZERO if it has none yet."""
    chain = chain or node(nodes, op.ZEROS, ZERO, ZERO, ZERO, size, 0, 0, 0)
    return node(nodes, operation, a, chain, c, size, nodes[like, P], nodes[like, Q], nodes[like, R])


@jitable
def _tangent(nodes: Array, k: int) -> int:
    """Return node k's tangent, from those of its operands."""
    operation, a, b, c = nodes[k, OP], nodes[k, A], nodes[k, B], nodes[k, C]
    size, p, q, r = nodes[k, SIZE], nodes[k, P], nodes[k, Q], nodes[k, R]
    total = nodes[b, TANGENT] if is_link(operation) else ZERO
    for side in range(1 if is_link(operation) else SIDES[operation]):
        operand = nodes[k, A + side]
        tangent = nodes[operand, TANGENT]
        if tangent == ZERO:
            continue
        if operation <= op.FILL:
            total = add_product(nodes, total, tangent, partial(nodes, k, side))
        elif operation <= op.SLICE and nodes[tangent, SIZE] == 1:
            total = tangent
        elif is_link(operation):
            tangent = widened(nodes, tangent, nodes[operand, SIZE])
            total = _extended(nodes, total, operation, tangent, c, size, k)
        else:  # It is linear in each operand.
            tangent = widened(nodes, tangent, nodes[operand, SIZE])
            left, right = a if side else tangent, tangent if side else b
            term = node(nodes, operation, left, right, c, size, p, q, r)
            total = add_product(nodes, total, term, ONE)
    return total


@kernel
def push_forward(
    nodes: Array, targets: Array, seeds: Array, variables: int, tangents: Array
) -> None:
    """Fill `tangents` with those of the targets, where the variables have `seeds`.

    With no seeds, row j is for a unit change of variable j.
    """
    count = count_of(nodes)
    for k in range(count):
        nodes[k, TANGENT], nodes[k, IS_WANTED] = ZERO, False
    for k in targets:
        nodes[k, IS_WANTED] = True
    for k in range(count - 1, 0, -1):
        for side in range(SIDES[nodes[k, OP]] if nodes[k, IS_WANTED] else 0):
            nodes[nodes[k, A + side], IS_WANTED] = True
    for j in range(len(tangents)):
        for i in range(variables):
            nodes[FIRST_VARIABLE + i, TANGENT] = seeds[i] if len(seeds) else ONE if i == j else ZERO
        for k in range(FIRST_VARIABLE + variables, count):
            if nodes[k, IS_WANTED] and nodes[k, ACTIVE]:
                nodes[k, TANGENT] = _tangent(nodes, k)
        for i in range(len(targets)):
            tangents[j, i] = nodes[targets[i], TANGENT]


@jitable
def _transposed(nodes: Array, k: int, side: int, adjoint: int) -> int:
    """Apply to an adjoint the transpose of node k, which is linear in this side's operand."""
    operation, size, other = nodes[k, OP], nodes[nodes[k, A + side], SIZE], nodes[k, B - side]
    p, q, r = nodes[k, P], nodes[k, Q], nodes[k, R]
    if is_link(operation):
        if nodes[adjoint, SIZE] == 1:
            return adjoint
        taking = op.SLICE if operation == op.PLACE else op.GATHER
        return node(nodes, taking, adjoint, ZERO, nodes[k, C], size, p, q, r)
    left, right = widened(nodes, adjoint, nodes[k, SIZE]), other
    if operation == op.MATMUL:
        inner = nodes[nodes[k, A], SIZE] * q // nodes[k, SIZE]
        is_turned, is_other_turned = (r >> side) & 1, (r >> (1 - side)) & 1
        outer, other_flag = q if side else p, 1 ^ is_other_turned ^ is_turned
        if side == is_turned:  # The adjoint is the left factor.
            p, q, turns_left, turns_right = outer, inner, is_turned, other_flag
        else:
            p, q, turns_left, turns_right = inner, outer, other_flag, is_turned
            left, right = right, left
        r = op.LEFT_TRANSPOSED * turns_left + op.RIGHT_TRANSPOSED * turns_right
    elif operation == op.CONVOLVE:
        right = node(nodes, op.REVERSE, other, ZERO, ZERO, nodes[other, SIZE], 0, 0, 0)
        p = nodes[other, SIZE] - 1 - p
    elif operation == op.RECUR:
        q = 1 - q
    elif operation == op.LINEAR:
        p ^= 1
    return node(nodes, operation, left, right, ZERO, size, p, q, r)


@jitable
def _pass_back(nodes: Array, k: int, side: int, by_point: bool) -> None:
    """Add node k's share to the adjoint of one operand."""
    operation, operand, adjoint = nodes[k, OP], nodes[k, A + side], nodes[k, ADJOINT]
    size, factor, link = nodes[operand, SIZE], ONE, 0
    if operation <= op.FILL:
        if operation == op.DIVIDE and side == 1:  # a/b² may underflow where the product does not.
            adjoint, factor = product(nodes, adjoint, k), partial(nodes, k, 0)
            factor = product(nodes, factor, MINUS_ONE)
        else:
            factor = partial(nodes, k, side)
        link = op.SUM if size < nodes[k, SIZE] and not by_point else 0
    elif operation <= op.SLICE:
        link = op.PLACE if operation == op.SLICE else op.SCATTER
    elif not (is_link(operation) and side == 1):
        adjoint = _transposed(nodes, k, side, adjoint)
    if link:
        term = widened(nodes, product(nodes, adjoint, factor), nodes[k, SIZE])
        chain, index = nodes[operand, ADJOINT_CHAIN], nodes[k, C] if link == op.SCATTER else ZERO
        chain = _extended(nodes, chain, link, term, index, size, k)
        nodes[operand, ADJOINT_CHAIN] = chain
    else:
        nodes[operand, ADJOINT] = add_product(nodes, nodes[operand, ADJOINT], adjoint, factor)


@kernel
def pull_back(nodes: Array, output: int, seed: int, by_point: bool, adjoints: Array) -> None:
    """Set `adjoints` to those of the variables, where the output has `seed`.

    `by_point` leaves out every sum over points. For a tape that is only elementwise, the adjoints
    are then the columns of the Jacobian.
    """
    for k in range(count_of(nodes)):
        nodes[k, ADJOINT], nodes[k, ADJOINT_CHAIN] = ZERO, ZERO
    nodes[output, ADJOINT] = seed
    for k in range(output, FIRST_VARIABLE - 1, -1):
        nodes[k, ADJOINT] = add_product(nodes, nodes[k, ADJOINT], nodes[k, ADJOINT_CHAIN], ONE)
        for side in range(SIDES[nodes[k, OP]] if nodes[k, ADJOINT] else 0):
            if nodes[nodes[k, A + side], ACTIVE]:
                _pass_back(nodes, k, side, by_point)
    for j in range(len(adjoints)):
        adjoints[j] = nodes[FIRST_VARIABLE + j, ADJOINT]
