"""Let kernels use a plain Python class: its annotated fields in an array, its methods compiled.

Numba's own structs count references to every array on every access, which takes most of the time
of a small fit and most of its compilation. These count nothing, so the caller of a kernel must
own every array that the kernel puts in a field.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    overload_method,
    register_model,
)

from osculate.compiled.kernels import INNER_OPTIONS, c_function

WORD_BYTES = 8  # The state is an array of int64.


class Struct(types.Type):
    """A pointer to the fields of one object. Each class has a subclass, which holds its methods."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.names, self.layout = tuple(fields), types.Tuple(tuple(fields.values()))
        super().__init__(name)


class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, struct: Struct) -> None:
        super().__init__(manager, struct, manager[struct.layout].get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = Struct

    def generic_resolve(self, struct: Struct, name: str) -> Any:  # type: ignore[override]
        return struct.layout[struct.names.index(name)] if name in struct.names else None


@lower_getattr_generic(Struct)
def _get(context: Any, builder: Any, struct: Struct, pointer: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, struct.names.index(name)))


@lower_setattr_generic(Struct)
def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    (struct, given), (pointer, value) = signature.args, args
    index = struct.names.index(name)
    value = context.cast(builder, value, given, struct.layout[index])
    builder.store(value, cgutils.gep_inbounds(builder, pointer, 0, index))


class CompiledClass:
    """The compiled form of `source`.

    `examples` gives a value for each annotation that is not `int`, `float` or `bool`; for an object
    held in a field, it gives that object's `CompiledClass`. Methods named in `separate` are called
    through a table of addresses. Numba would otherwise copy them into each caller, and optimize
    them again at every level.
    """

    def __init__(self, source: type, examples: dict[Any, Any], separate: tuple[str, ...]) -> None:
        self.examples, self.separate = examples, {name: getattr(source, name) for name in separate}
        self.functions: dict[str, Any] = {}
        hints = {
            name: hint
            for owner in source.__mro__
            for name, hint in inspect.get_annotations(owner).items()
        }
        held = {name: examples.get(hint) for name, hint in hints.items()}
        self.parts = {name: part for name, part in held.items() if isinstance(part, CompiledClass)}
        fields = {name: self._type(hint) for name, hint in hints.items()}
        kind = type(source.__name__, (Struct,), {})
        register_model(kind)(_Model)
        self.struct = struct = kind(
            source.__name__, {"table": types.CPointer(types.int64)} | fields
        )
        for name, method in inspect.getmembers(source, inspect.isfunction):
            if name in separate:
                signature = self._signature(method)
                _overload(kind, name, _through_table(name, separate.index(name), signature))
            else:
                _overload(kind, name, method)

        def attach(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            words = context.make_array(signature.args[0])(context, builder, args[0]).data
            return self._attach(context, builder, words)

        # In a kernel, `view(state)` is the object in a copy of `blank`. It outlasts the call.
        self.view: Any = intrinsic(lambda context, state: (struct(state), attach))

    def _type(self, hint: Any) -> Any:
        example = self.examples[hint] if hint in self.examples else hint and hint()
        return example.struct if isinstance(example, CompiledClass) else numba.typeof(example)

    def _signature(self, method: Callable[..., Any]) -> Any:
        *arguments, result = map(self._type, inspect.get_annotations(method).values())
        return result(self.struct, *arguments)

    def _field_words(self) -> int:
        context = cpu_target.target_context
        return context.get_abi_sizeof(context.get_value_type(self.struct.layout)) // WORD_BYTES

    def _attach(self, context: Any, builder: Any, words: Any) -> Any:
        """Point the object at its table and its parts, wherever the state lies now."""
        after_table = cgutils.gep_inbounds(builder, words, len(self.separate))
        pointer = builder.bitcast(after_table, context.get_value_type(self.struct))
        builder.store(words, cgutils.gep_inbounds(builder, pointer, 0, 0))
        offset = len(self.separate) + self._field_words()
        for name, part in self.parts.items():
            inner = part._attach(context, builder, cgutils.gep_inbounds(builder, words, offset))
            index = self.struct.names.index(name)
            builder.store(inner, cgutils.gep_inbounds(builder, pointer, 0, index))
            offset += len(part.blank)
        return pointer

    def compile(self, name: str) -> int:
        """Compile or load a separate method, and return its address."""
        if name not in self.functions:
            method = self.separate[name]
            self.functions[name] = c_function(method, self._signature(method))
        return self.functions[name].address

    @cached_property
    def blank(self) -> Any:
        """The state of a new object: the table of addresses, its fields at zero, and its parts."""
        table = np.array([self.compile(name) for name in self.separate], np.int64)
        parts = (part.blank for part in self.parts.values())
        return np.concatenate([table, np.zeros(self._field_words(), np.int64), *parts])


def _through_table(name: str, index: int, declared: Any) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, args[2]), signature.args[2], strict=True)
        values = [
            context.cast(builder, value, kind, wanted)
            for (value, kind), wanted in zip(given, declared.args[1:], strict=True)
        ]
        result, *arguments = map(context.get_value_type, (declared.return_type, *declared.args))
        function = builder.inttoptr(args[0], ir.FunctionType(result, arguments).as_pointer())
        return builder.call(function, [args[1], *values])

    jump: Any = intrinsic(
        lambda context, address, this, rest: (declared.return_type(address, this, rest), generate)
    )

    def call(self: Any, *args: Any) -> Any:
        return jump(self.table[index], self, args)

    # Numba tells closures of one name apart by a counter, which another process would repeat.
    call.__qualname__ = f"call_{declared.args[0]}_{name}"
    return call


def _overload(kind: type, name: str, method: Callable[..., Any]) -> None:
    options: dict[str, Any] = {"strict": False, "jit_options": INNER_OPTIONS}
    # Numba reads the signature from the wrapper.
    overload_method(kind, name, **options)(wraps(method)(lambda *types: method))
