"""Turn a table of nodes into steps, with as much as possible fused into each loop over points.

Every node runs as soon as it can. Numbers and whole arrays take the even times, and loops the odd
ones, so an array that is needed only point by point never leaves the registers.
"""

from osculate.arrays.space import Array
from osculate.compiled.kernels import jitable, kernel
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps import steps as st
from osculate.tape.sweeps.graph import count_of, is_link
from osculate.tape.sweeps.operations import OP, SIZE, A, B, C, P, Q, R

# A run may start at any phase: what is constant; what depends on the point; a product's vector.
CONSTANT, AT_POINT, ALONG_DIRECTION = range(3)
FOR_DERIVATIVE, FOR_VALUE = 1, 2  # Why a node is needed.

# The columns of a plan. A group is the nodes of one time and one length, and its first leads it.
SAME, NEED, PHASE, DONE, GROUP, NEXT, LAST_USE, LOCATION = range(8)
LENGTH, TAIL, NEXT_GROUP = range(8, 11)  # Of a leader.
FIRST_GROUP = 11  # Two columns: row t // 2 holds the first leaders of the times t, even and odd.
PLAN_COLUMNS, SPARE_ROWS = 13, 8
NONE, KEPT = -1, -2  # KEPT is the last use of an array that outlives its loop.

# Tenths of a nanosecond: for a step, and for a point of each kind of operation.
STEP_WORK, MOVE_WORK, ELEMENTARY_WORK, CALL_WORK = 40, 4, 5, 100
PRODUCTS_PER_WORK = 3


@jitable
def _find_needs(nodes: Array, plan: Array, outputs: Array, values: int, first_phase: int) -> None:
    """Skip the nodes that only copy a value, and find the need and the phase of the others."""
    count = count_of(nodes)
    for k in range(count):
        operation, phase = nodes[k, OP], first_phase
        for column in range(A, C + 1 if k else A):
            nodes[k, column] = plan[nodes[k, column], SAME]
            phase = max(phase, plan[nodes[k, column], PHASE])
        if operation == op.INPUT:
            phase = ALONG_DIRECTION if nodes[k, Q] == op.DIRECTION else AT_POINT
        copied = nodes[k, B] if operation == op.CHAIN else nodes[k, A]
        plan[k, SAME] = copied if operation in (op.CHAIN, op.FREEZE) else k
        plan[k, PHASE], plan[k, NEED] = phase, 0
    for i in range(len(outputs)):
        outputs[i] = k = plan[outputs[i], SAME]
        plan[k, NEED] |= FOR_VALUE if i < values else FOR_DERIVATIVE
    for k in range(count - 1, 0, -1):
        for column in range(A, C + 1):
            plan[nodes[k, column], NEED] |= plan[k, NEED]
        if is_link(nodes[k, OP]):  # A chain is summed again from its start.
            plan[nodes[k, B], PHASE] = plan[k, PHASE]


@jitable
def _join_group(plan: Array, k: int, time: int, length: int) -> None:
    row, column = time // 2, FIRST_GROUP + time % 2
    leader = plan[row, column]
    while leader != NONE and plan[leader, LENGTH] != length:
        leader = plan[leader, NEXT_GROUP]
    if leader == NONE:
        leader, plan[k, LENGTH], plan[k, NEXT_GROUP] = k, length, plan[row, column]
        plan[row, column] = k
    else:
        plan[plan[leader, TAIL], NEXT] = k
    plan[k, GROUP], plan[leader, TAIL] = leader, k


@jitable
def _find_times(nodes: Array, plan: Array, phase: int, earliest: int) -> int:
    """Put the nodes of one phase in groups, and return the last time, if there are any."""
    latest = NONE
    for k in range(count_of(nodes)):
        if not plan[k, NEED] or plan[k, PHASE] != phase:
            continue
        operation, time = nodes[k, OP], earliest
        length = nodes[nodes[k, A] if is_link(operation) else k, SIZE]
        is_view = operation == op.INPUT or (length > 1 and operation in (op.DATA, op.SLICE))
        length = 1 if operation >= op.ZEROS or is_view else length
        for column in range(A, C + 1):
            done = plan[nodes[k, column], DONE]
            is_whole = column == A and op.SEARCH <= operation <= op.SLICE
            if not (column == B and is_link(operation)):
                time = max(time, done + done % 2 if is_whole else done)
        time += (time + (length > 1)) % 2
        plan[k, DONE], latest = time, max(latest, time)
        if is_link(operation):
            plan[k, DONE] = max(time + time % 2, plan[nodes[k, B], DONE])
        if not is_view:
            _join_group(plan, k, time, length)
        for column in range(A, C + 1):
            operand = nodes[k, column]
            is_block = length > 1 and not is_link(nodes[operand, OP])
            stays = is_block and plan[operand, GROUP] == plan[k, GROUP]
            plan[operand, LAST_USE] = k if stays and plan[operand, LAST_USE] != KEPT else KEPT
    return latest


@jitable
def _streamed_group(nodes: Array, plan: Array, time: int, points: int) -> int:
    """Return the last loop over this many points, if nothing else waits for it."""
    leader = plan[time // 2, FIRST_GROUP + 1] if time % 2 else NONE
    while leader != NONE and plan[leader, LENGTH] != points:
        leader = plan[leader, NEXT_GROUP]
    k = leader
    while k != NONE and not is_link(nodes[k, OP]):
        k = plan[k, NEXT]
    return leader if k == NONE else NONE


@jitable
def _on_line(offset: int) -> int:
    return (offset + st.LINE - 1) // st.LINE * st.LINE


@jitable
def _allocate(nodes: Array, plan: Array, end: int) -> int:
    """Locate what needs no register, in the heap from `end` on. Return the new end."""
    for k in range(count_of(nodes)):
        if not plan[k, NEED]:
            continue
        operation, size = nodes[k, OP], nodes[k, SIZE]
        kind = st.IN_HEAP if size > 1 else st.UNIFORM
        if operation == op.INPUT:
            plan[k, LOCATION] = 4 * (st.FIRST_INPUT + nodes[k, P]) + kind
        elif plan[k, GROUP] == NONE:  # A view.
            whole = st.IN_DATA if operation == op.DATA else plan[nodes[k, A], LOCATION]
            plan[k, LOCATION] = whole + 4 * nodes[k, P]
        elif is_link(operation):
            plan[k, LOCATION] = plan[nodes[k, B], LOCATION]
        elif size == 1 or plan[k, LAST_USE] == KEPT:
            end = _on_line(end) if size > 1 else end
            plan[k, LOCATION], end = 4 * end + kind, end + size
            end += operation == op.ZEROS  # A sum keeps its rounding error there.
            if operation == op.CONVOLVE:
                end += max(nodes[nodes[k, A], SIZE], nodes[nodes[k, B], SIZE]) + 2 * st.TAPS
    return _on_line(end)


@jitable
def _work(nodes: Array, k: int, length: int) -> int:
    operation, size = nodes[k, OP], nodes[k, SIZE]
    first, second = nodes[nodes[k, A], SIZE], nodes[nodes[k, B], SIZE]
    if operation == op.MATMUL:
        return first + second + size + first * nodes[k, Q] // PRODUCTS_PER_WORK
    if operation == op.CONVOLVE and not nodes[k, R]:
        return size * min(first, second) // PRODUCTS_PER_WORK
    if operation >= op.CONVOLVE:
        return CALL_WORK * max(size, first)
    if operation >= op.SEARCH:
        return MOVE_WORK * length if operation < op.ZEROS else size
    if operation == op.CALL:
        return CALL_WORK * length
    return ELEMENTARY_WORK * length if op.POWER <= operation <= op.COS else length


@jitable
def _write_step(nodes: Array, plan: Array, k: int, addresses: Array, step: Array) -> None:
    operation, a, b = nodes[k, OP], nodes[k, A], nodes[k, B]
    commutes = operation in (op.ADD, op.MULTIPLY, op.TIMES, op.TIMES_ADD, op.CONVOLVE)
    if commutes and nodes[a, SIZE] < nodes[b, SIZE]:  # The interpreter wants the smaller second.
        a, b = b, a
    step[OP], step[A], step[B] = operation, plan[a, LOCATION], plan[b, LOCATION]
    step[C], step[st.OUT] = plan[nodes[k, C], LOCATION], plan[k, LOCATION]
    for column in range(SIZE, R + 1):
        step[column] = nodes[k, column]
    step[st.SIZE_OF_A], step[st.SIZE_OF_B] = nodes[a, SIZE], nodes[b, SIZE]
    step[st.FOR_VALUE] = plan[k, NEED] & FOR_VALUE
    if operation == op.MATMUL:
        step[st.ADDRESS] = addresses[st.GEMV if min(step[P], step[Q]) == 1 else st.GEMM]
    elif operation == op.CALL:
        step[st.ADDRESS] = addresses[st.FIRST_FUNCTION + step[P]]


@jitable
def _write_group(
    nodes: Array, plan: Array, leader: int, addresses: Array, steps: Array, at: int, end: int
) -> tuple[int, int, int]:
    """Write a group's steps from row `at`, with its registers in the heap from `end`.

    Return the next row, the end of the registers, and the work.
    """
    length, header, k, free, work = plan[leader, LENGTH], at, leader, NONE, 0
    at += length > 1
    while k != NONE:
        if plan[k, LOCATION] == NONE and free != NONE:
            plan[k, LOCATION], free = plan[free, LOCATION], plan[free, SAME]
        elif plan[k, LOCATION] == NONE:
            plan[k, LOCATION], end = 4 * end + st.REGISTER, end + min(_on_line(length), st.STRIDE)
        _write_step(nodes, plan, k, addresses, steps[at])
        for column in range(A, C + 1):
            operand = nodes[k, column]
            if plan[operand, LAST_USE] == k:  # SAME is spare by now, and lists the free registers.
                plan[operand, LAST_USE], plan[operand, SAME], free = NONE, free, operand
        at, work, k = at + 1, work + STEP_WORK + _work(nodes, k, length), plan[k, NEXT]
    if length > 1:
        steps[header, OP], steps[header, SIZE], steps[header, P] = st.LOOP, length, at - header - 1
        steps[header, st.FOR_VALUE] = True
    return at, end, work


@kernel
def schedule(
    nodes: Array,
    plan: Array,
    outputs: Array,
    values: int,
    inputs: int,
    first_phase: int,
    streamed_points: int,
    addresses: Array,
    steps: Array,
) -> tuple[int, int, int, int, int, int, int]:
    """Write the steps that compute `outputs`, whose nodes become locations. This spoils the table.

    The first `values` outputs are values, and the rest derivatives. Outputs of `streamed_points`
    may stay in the registers of a last loop, for the caller to run and read a block at a time.
    Return the rows at which the later phases and that loop start, and that which ends it; the
    size of the heap; the work at a point; and that along a direction, or of the last loop.
    """
    for k in range(len(plan)):
        for column in range(PLAN_COLUMNS):
            plan[k, column] = NONE
    _find_needs(nodes, plan, outputs, values, first_phase)
    starts = point_time = direction_time = latest = 0
    for phase in range(ALONG_DIRECTION + 1):
        point_time, direction_time = direction_time, starts
        latest = max(latest, _find_times(nodes, plan, phase, starts))
        starts = max(latest, starts) // 2 * 2 + 2
    streamed = _streamed_group(nodes, plan, latest, streamed_points)
    for k in outputs:
        is_streamed = streamed != NONE and plan[k, GROUP] == streamed
        plan[k, LAST_USE] = NONE if is_streamed else KEPT
    registers = end = _allocate(nodes, plan, st.FIRST_INPUT + inputs)
    at = at_point = along_direction = point_work = last_work = stream = 0
    for time in range(latest + 2):
        at_point = at if time <= point_time else at_point
        along_direction = at if time <= direction_time else along_direction
        leader = plan[time // 2, FIRST_GROUP + time % 2] if time <= latest else streamed
        stream = at
        while leader != NONE:
            if leader != streamed or time > latest:
                at, used, work = _write_group(nodes, plan, leader, addresses, steps, at, registers)
                end = max(end, used)
                last_work += work if time >= direction_time or time > latest else 0
                point_work += work if point_time <= time < direction_time or time > latest else 0
            leader = plan[leader, NEXT_GROUP] if time <= latest else NONE
    for i in range(len(outputs)):
        outputs[i] = plan[outputs[i], LOCATION]
    return at_point, along_direction, stream, at, end, point_work, last_work
