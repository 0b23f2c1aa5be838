"""The tape's operations. Each makes a flat array of `size` numbers from earlier ones: a, b and c.

An operand that is not used is ZERO. Some operations also have whole numbers: p, q and r.
"""

import numpy as np

# Leaves. p is the offset in the inputs or in the data, and an input's q is its role.
INPUT, DATA = range(2)

# Elementwise. An operand of size one is broadcast.
ADD, SUBTRACT, MULTIPLY, DIVIDE = range(2, 6)
TIMES = 6  # a·b, where zero wins over NaN: so √0 and a branch not taken have the right slope.
TIMES_ADD = 7  # TIMES(a, b) + c
MAXIMUM, MINIMUM = 8, 9  # NaN wins. At a tie, the derivative is a's.
SELECT = 10  # a where c is not zero, else b.
POWER = 11  # a**b, given c = log(a).
SQRT, EXP, LOG, SIN, COS = range(12, 17)
CHAIN = 17  # The value of b, and the differential db + c·da.
SECOND_ORDER = 18  # a, which is known to vanish with its slope: only a Hessian needs it.
FREEZE = 19  # The value of a, with no derivative.
LESS, LESS_EQUAL, EQUAL = range(20, 23)

# From here on, a recorded operation has a second row: size, p, q and r.
CALL = 23  # The library's function number p, of q operands. It has no derivative.
FILL = 24  # The number a, repeated.
SEARCH = 25  # For each c, the interval of the rising array a that holds it, or the nearest.
GATHER = 26  # a[r + c]. In each run of p entries, c rises by q at a time.
SLICE = 27  # a[p : p + size]

# Links of a chain, which starts at ZEROS. Each adds a to the link b, which nothing else may use.
SUM = 28  # b + Σa
PLACE = 29  # b[p : p + len(a)] += a. As it is recorded, q is len(a).
SCATTER = 30  # b[r + c] += a, with runs as in GATHER.
ZEROS = 31

# Of whole arrays.
REVERSE = 32
MATMUL = 33  # A stack of products, each p by q. The bits of r say which factors are transposed.
CONVOLVE = 34  # Entry i is Σ b[j]·a[i + p - j]. If r is set, Python computes it by FFT.
RECUR = 35  # y[i] = a[i] - Σ b[j]·y[i - j] for j ≥ 1, in rows of p; backward if q is set.
ARGMAX = 36  # The place of the largest entry in each of `size` rows.
LINEAR = 37  # Python's function number p, of a and b, is linear in a. Its transpose is p ^ 1.
HOST = 38  # Python's function number p, of a and b. It has no derivative.

LEFT_TRANSPOSED, RIGHT_TRANSPOSED = 1, 2

# The roles of inputs: what is differentiated by; weights and a fit's own data; a product's vector.
VARIABLE, CONDITION, DIRECTION = range(3)

# Every tape starts with these constants, and then the variables: one node each, or one for all.
ZERO, ONE, MINUS_ONE, HALF, FIRST_VARIABLE = range(5)
OPENING_CONSTANTS = (0.0, 1.0, -1.0, 0.5)

# The columns of a table of nodes, and the first of a table of steps.
OP, A, B, C, SIZE, P, Q, R = range(8)

_DIFFERENTIATED = {
    **dict.fromkeys((SQRT, EXP, LOG, SIN, COS, FILL, GATHER, SLICE, REVERSE, RECUR, LINEAR), 1),
    **dict.fromkeys((ADD, SUBTRACT, MULTIPLY, DIVIDE, TIMES, SELECT, POWER, CHAIN), 2),
    **dict.fromkeys((MAXIMUM, MINIMUM, SUM, PLACE, SCATTER, MATMUL, CONVOLVE), 2),
    TIMES_ADD: 3,
}
# For each operation, the number of leading operands that pass their derivatives on.
SIDES = np.array([_DIFFERENTIATED.get(operation, 0) for operation in range(HOST + 1)])
