"""Functions that are compiled on their own, and that kernels call by address.

Numba would copy such a function into each caller and optimize it again. This way it is compiled
once, and another process can compile its callers meanwhile.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from osculate.compiled.intrinsics import Pointer
from osculate.compiled.kernels import JIT_DISABLED, c_function, numba_type


def type_of(hint: Any, examples: dict[Any, Any]) -> Any:
    """`examples` gives a value for each annotation but `int`, `float`, `bool` and `Pointer`."""
    if hint is Pointer:
        return types.CPointer(types.float64)
    example = examples[hint] if hint in examples else hint and hint()
    return example if isinstance(example, types.Type) else numba_type(example)


def signature_of(function: Any, examples: dict[Any, Any], *leading: Any) -> Any:
    """`leading` are the types of first arguments that have no annotation."""
    *arguments, result = (type_of(h, examples) for h in inspect.get_annotations(function).values())
    return result(*leading, *arguments)


class Separate:
    """Call `load` before any kernel that calls it runs."""

    def __init__(self, name: str, function: Any, signature: Any, **options: Any) -> None:
        self.function, self.signature, self.options = function, signature, options
        # Callers know the slot by its symbol, so their code holds no address and can be cached.
        self.symbol, self.slot = f"osculate_{name}", np.zeros(1, np.intp)
        binding.add_symbol(self.symbol, self.slot.ctypes.data)

    def load(self) -> None:
        """Compile it, or read it from the cache."""
        if not (self.slot[0] or JIT_DISABLED):
            self.compiled = c_function(self.function, self.signature, **self.options)
            self.slot[0] = self.compiled.address

    def emit_call(
        self, context: Any, builder: Any, values: Sequence[Any], kinds: Sequence[Any]
    ) -> Any:
        wanted, result = self.signature.args, self.signature.return_type
        values = [context.cast(builder, *one) for one in zip(values, kinds, wanted, strict=True)]
        kind = ir.FunctionType(context.get_value_type(result), [one.type for one in values])
        slot = builder.module.globals.get(self.symbol) or ir.GlobalVariable(
            builder.module, kind.as_pointer(), self.symbol
        )
        return builder.call(builder.load(slot), values)

    def caller(self) -> Callable[..., Any]:
        """Return what a kernel calls in the function's place."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[0])
            return self.emit_call(context, builder, values, signature.args[0])

        def typing(context: Any, *kinds: Any) -> Any:
            return self.signature.return_type(types.StarArgTuple.from_types(kinds)), generate

        return self.function if JIT_DISABLED else intrinsic(typing)
