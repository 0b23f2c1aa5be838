"""Operations that Numba's language lacks: a float's bits, and a call by address."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address

from osculate.compiled.kernels import primitive

cython_address = get_cython_function_address


def _reinterpret(source: Any, target: Any) -> Any:
    def typing(context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target))

        return target(source), generate

    return primitive(typing, lambda value: np.array(value, source.name).view(target.name)[()])


to_bits = _reinterpret(types.float64, types.int64)
from_bits = _reinterpret(types.int64, types.float64)


def _call_typing(context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Cython's functions take a flag after their arguments.
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), ir.IntType(32)])
        function = builder.inttoptr(args[0], kind.as_pointer())
        return builder.call(function, [args[1], ir.IntType(32)(0)])

    return types.float64(types.int64, types.float64), generate


_CYTHON_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_int)
call_address = primitive(_call_typing, lambda address, x: _CYTHON_FUNCTION(int(address))(x, 0))
