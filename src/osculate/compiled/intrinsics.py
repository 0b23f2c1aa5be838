"""Operations that Numba's language lacks: a float's bits, pointers, and calls by address."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address

from osculate.compiled.kernels import primitive

cython_address = get_cython_function_address
Pointer = (
    Any  # To doubles. It is indexed with no checks, and is an array if kernels are not compiled.
)


def _reinterpret(source: Any, target: Any) -> Any:
    def typing(context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target))

        return target(source), generate

    return primitive(typing, lambda value: np.array(value, source.name).view(target.name)[()])


to_bits = _reinterpret(types.float64, types.int64)
from_bits = _reinterpret(types.int64, types.float64)


def _shift_typing(context: Any, source: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_array = isinstance(source, types.Array)
        first = context.make_array(source)(context, builder, args[0]).data if is_array else args[0]
        return builder.gep(first, [args[1]])

    return types.CPointer(types.float64)(source, types.int64), generate


# `shifted(array or pointer, k)` points at its entry k.
shifted = primitive(_shift_typing, lambda source, offset: source[offset:])


def _call_typing(context: Any, address: Any, numbers: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Cython's functions take a flag after their arguments.
        given = [*cgutils.unpack_tuple(builder, args[1]), ir.IntType(32)(0)]
        kind = ir.FunctionType(ir.DoubleType(), [one.type for one in given])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), given)

    return types.float64(types.int64, numbers), generate


def _call_in_python(address: int, numbers: tuple[float, ...]) -> float:
    kind = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * len(numbers), ctypes.c_int)
    return kind(int(address))(*numbers, 0)


def _fortran_typing(context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = []
        for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), arguments, strict=True):
            if isinstance(kind, types.Integer):
                value = context.cast(builder, value, kind, types.intc)
            is_pointer = isinstance(kind, types.CPointer)
            given.append(value if is_pointer else cgutils.alloca_once_value(builder, value))
        routine = ir.FunctionType(ir.VoidType(), [one.type for one in given])
        builder.call(builder.inttoptr(args[0], routine.as_pointer()), given)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate


def _fortran_in_python(address: int, arguments: tuple[Any, ...]) -> None:
    held = [
        np.asarray(one, np.intc if isinstance(one, int | np.integer) else float)
        for one in arguments
    ]
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(held))(int(address))(
        *(one.ctypes.data for one in held)
    )


call_address = primitive(_call_typing, _call_in_python)
# It passes each number by reference. A letter is given as its code, whose low byte comes first.
call_fortran = primitive(_fortran_typing, _fortran_in_python)
