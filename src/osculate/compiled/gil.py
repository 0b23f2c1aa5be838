"""Release the interpreter's lock around a kernel only if its arrays are large, as NumPy does.

Beside a busy thread, taking the lock back costs 5 ms, and a small solve calls hundreds of kernels.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callwrapper import PyCallWrapper
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

MANY_ENTRIES = 10_000  # In all arrays together. A thread takes longer to wake than a pass on them.


def _array_sizes(context: Any, builder: Any, kinds: Any, values: Iterable[Any]) -> Iterator[Any]:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, types.Array):
            yield context.make_array(kind)(context, builder, value).nitems
        elif isinstance(kind, types.BaseTuple):
            parts = cgutils.unpack_tuple(builder, value, len(kind))
            yield from _array_sizes(context, builder, kind, parts)


def _define_gate(context: Any, kernel: Any, kinds: Iterable[Any]) -> Any:
    """Return a function that passes its arguments on to `kernel`, with or without the lock."""
    gate = ir.Function(kernel.module, kernel.function_type, f"gate.{kernel.name}")
    gate.linkage = "internal"
    builder = ir.IRBuilder(gate.append_basic_block())
    values = context.call_conv.decode_arguments(builder, kinds, gate)
    entries = cgutils.intp_t(0)
    for size in _array_sizes(context, builder, kinds, values):
        entries = builder.add(entries, size)
    with builder.if_then(builder.icmp_signed("<", entries, entries.type(MANY_ENTRIES))):
        builder.ret(builder.call(kernel, gate.args, tail=True, attrs=("noinline",)))
    python = context.get_python_api(builder)
    thread = python.save_thread()
    status = builder.call(kernel, gate.args, attrs=("noinline",))
    python.restore_thread(thread)
    builder.ret(status)
    return gate


class _Lower(Lower):
    def create_cpython_wrapper(self, release_gil: bool = False) -> None:
        context, described = self.context, self.fndesc
        module = context.create_module("wrapper")
        signature = context.call_conv.get_function_type(described.restype, described.argtypes)
        kernel = ir.Function(module, signature, described.llvm_func_name)
        gate = _define_gate(context, kernel, described.argtypes)
        PyCallWrapper(context, module, gate, described, self.env, self.call_helper, False).build()
        self.library.add_ir_module(module)


@register_pass(mutates_CFG=True, analysis_only=False)
class GatedLowering(NativeLowering):
    """Takes the place of Numba's `NativeLowering`, whose `nogil` holds for every call or none."""

    _name = "osculate_gated_lowering"
    lowering_class = _Lower
