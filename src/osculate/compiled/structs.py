"""Let kernels use a plain Python class: its annotated fields in an array, its methods compiled.

Numba's own structs count references to every array on every access, which takes most of the time
of a small fit and most of its compilation. These count nothing, so the caller of a kernel must
own every array that the kernel puts in a field.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial, wraps
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    overload_method,
    register_model,
)

from osculate.compiled.kernels import INNER_OPTIONS
from osculate.compiled.pipeline import before_compiling
from osculate.compiled.separate import Separate, signature_of, type_of

WORD_BYTES = 8  # The state is an array of int64.
_METHODS: dict[tuple[Any, str], Any] = {}  # The types of separate methods, by class and name.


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
        if name in struct.names:
            return struct.layout[struct.names.index(name)]
        return _METHODS.get((struct, name))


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
    held in a field, it gives that object's `CompiledClass`. Methods named in `separate` are each
    compiled as a `Separate`.
    """

    def __init__(self, source: type, examples: dict[Any, Any], separate: tuple[str, ...]) -> None:
        self.separate: list[Separate] = []
        hints = {
            name: hint
            for owner in source.__mro__
            for name, hint in inspect.get_annotations(owner).items()
        }
        held = {name: examples.get(hint) for name, hint in hints.items()}
        self.parts = {name: part for name, part in held.items() if isinstance(part, CompiledClass)}
        examples = {hint: getattr(one, "struct", one) for hint, one in examples.items()}
        fields = {name: type_of(hint, examples) for name, hint in hints.items()}
        kind = type(source.__name__, (Struct,), {})
        register_model(kind)(_Model)
        self.struct = struct = kind(source.__name__, fields)
        for name, method in inspect.getmembers(source, inspect.isfunction):
            if name in separate:
                signature = signature_of(method, examples, struct)
                self.separate.append(Separate(f"{struct}_{name}", method, signature))
                _METHODS[struct, name] = _bound(struct, name, self.separate[-1])
            else:
                before_compiling(partial(_overload, kind, name, method))

        def attach(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            words = context.make_array(signature.args[0])(context, builder, args[0]).data
            return self._attach(context, builder, words)

        # In a kernel, `view(state)` is the object in a copy of `blank`. It outlasts the call.
        self.view: Any = intrinsic(lambda context, state: (struct(state), attach))

    def _field_words(self) -> int:
        context = cpu_target.target_context
        return context.get_abi_sizeof(context.get_value_type(self.struct.layout)) // WORD_BYTES

    def _words(self) -> int:
        return self._field_words() + sum(part._words() for part in self.parts.values())

    def _attach(self, context: Any, builder: Any, words: Any) -> Any:
        """Point the object at its parts, wherever the state lies now."""
        pointer = builder.bitcast(words, context.get_value_type(self.struct))
        offset = self._field_words()
        for name, part in self.parts.items():
            inner = part._attach(context, builder, cgutils.gep_inbounds(builder, words, offset))
            index = self.struct.names.index(name)
            builder.store(inner, cgutils.gep_inbounds(builder, pointer, 0, index))
            offset += part._words()
        return pointer

    def load(self) -> None:
        for method in self.separate:
            method.load()
        for part in self.parts.values():
            part.load()

    @cached_property
    def blank(self) -> Any:
        """The state of a new object, whose methods are ready: its fields and parts, at zero."""
        self.load()
        return np.zeros(self._words(), np.int64)


def _bound(struct: Struct, name: str, method: Separate) -> Any:
    """Return the type of a separate method, and tell Numba how to call it."""

    class Call(AbstractTemplate):
        key = type(struct), name

        def generic(self, args: Any, kws: Any) -> Any:
            return method.signature.replace(args=method.signature.args[1:], recvr=struct)

    @lower_builtin(Call.key, type(struct), types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return method.emit_call(context, builder, args, signature.args)

    return types.BoundFunction(Call, struct)


def _overload(kind: type, name: str, method: Callable[..., Any]) -> None:
    options: dict[str, Any] = {"strict": False, "jit_options": INNER_OPTIONS}
    # Numba reads the signature from the wrapper.
    overload_method(kind, name, **options)(wraps(method)(lambda *types: method))
