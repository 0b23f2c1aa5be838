"""The table of steps that the scheduler writes and the interpreter runs.

A step has a node's columns, with locations for operands. A LOOP is followed by the P steps that it
runs on SIZE points, a block at a time. Any other step is of one number, or of whole arrays.
"""

from osculate.tape.sweeps.operations import HOST

LOOP = HOST + 1
OUT, SIZE_OF_A, SIZE_OF_B = 8, 9, 10
FOR_VALUE = 11  # Whether the value needs the step, and not only a derivative.
ADDRESS = 12  # Of the library's function that it calls.
COLUMNS = 13

# A location is 4·offset + kind. A register holds one block, and lies in the heap as numbers do.
UNIFORM, REGISTER, IN_HEAP, IN_DATA = range(4)

BLOCK = 256  # Points whose registers stay in the first cache together.
LINE = 8  # Numbers in a line of the cache. Arrays start on one.
STRIDE = BLOCK + LINE  # Registers a power of two apart would share a set of the cache.
# The heap starts with a register for each operand, to broadcast a number in. Inputs follow.
FIRST_INPUT = 3 * STRIDE
TAPS = 8  # That a convolution applies in one pass. It needs as many zeros beside its operand.

# A table of addresses starts with BLAS's two products.
GEMV, GEMM, FIRST_FUNCTION = range(3)
