"""Numba's compiler, without the work that kernels do not need.

Numba optimizes every function and makes its machine code, and then does both again within each
caller, at every level. Here a function that only kernels call stops at LLVM's input, and a kernel
is linked and optimized once.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, ir, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic

from osculate.compiled.gil import GatedLowering

# Kernels have no array expressions, inlined overloads, inner functions or comprehensions.
UNUSED_PASSES = (
    typed_passes.NopythonRewrites,
    typed_passes.InlineOverloads,
    untyped_passes.InlineClosureLikes,
)


def _extreme(is_better: Callable[[Any, Any], bool]) -> Any:
    """Return `min` or `max` of numbers. As in Python, a NaN wins only in first place."""

    def typing(context: Any, *numbers: Any) -> Any:
        kind = context.unify_types(*map(types.unliteral, numbers))

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, args[0]), signature.args[0], strict=True)
            best, *rest = (context.cast(builder, *one, kind) for one in given)
            compare = context.get_function(is_better, types.boolean(kind, kind))
            for number in rest:
                best = builder.select(compare(builder, (number, best)), number, best)
            return best

        return kind(types.StarArgTuple.from_types(numbers)), generate

    return intrinsic(typing)


_BUILTINS = {min: _extreme(operator.lt), max: _extreme(operator.gt), int: np.int64}


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceBuiltins(FunctionPass):
    """Numba compiles each of these as a function of its own, for every set of types."""

    _name = "osculate_replace_builtins"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for found in (one.value for one in block.find_insts(ir.Assign)):
                if isinstance(found, ir.Global) and any(found.value is one for one in _BUILTINS):
                    found.value = _BUILTINS[found.value]
        return True


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _InnerLibrary(_Library):
    """It can be linked into a kernel, but never runs."""

    @property
    def codegen(self) -> Any:
        return self  # Numba asks it only to `set_env`.

    def set_env(self, name: str, environment: Any) -> None:
        """There is no code to give an environment to. Only Python objects would need one."""

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def finalize(self) -> None:
        self._finalized = True


class _KernelLibrary(_Library):
    def finalize(self) -> None:
        callees = list(_callees(self, set()))
        own = {function.name for function in self.get_defined_functions()}
        # Numba's own come last, since the linker drops those that nothing calls yet.
        self._linking_libraries = [one for one in callees if not isinstance(one, _InnerLibrary)]
        for library in callees:
            if isinstance(library, _InnerLibrary):
                self._final_module.link_in(library._final_module, preserve=True)
        for function in self.get_defined_functions():
            if function.name not in own:
                function.linkage = "linkonce_odr"  # So it is dropped once it is inlined.
        super().finalize()


def _callees(library: Any, seen: set[Any]) -> Iterator[Any]:
    for callee in library._linking_libraries:
        if callee not in seen:
            seen.add(callee)
            yield callee
            if isinstance(callee, _InnerLibrary):
                yield from _callees(callee, seen)


_declarations: list[Callable[[], object]] = []


def before_compiling(declare: Callable[[], object]) -> None:
    """Put off telling Numba of a function. A process that only loads kernels never needs to."""
    _declarations.append(declare)


class KernelCompiler(Compiler):
    library_class: type[_Library] = _KernelLibrary

    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any, **named: Any) -> None:
        while _declarations:
            _declarations.pop(0)()
        library = self.library_class(target.codegen(), "osculate")
        library.enable_object_caching()
        super().__init__(typing, target, library, *rest, **named)

    def define_pipelines(self) -> Any:
        (passes,) = super().define_pipelines()
        passes.passes = [
            (GatedLowering if kind is typed_passes.NativeLowering else kind, description)
            for kind, description in passes.passes
            if kind not in UNUSED_PASSES
        ]
        passes.add_pass_after(_ReplaceBuiltins, untyped_passes.InlineInlinables)
        passes.finalize()
        return [passes]


class InnerCompiler(KernelCompiler):
    library_class = _InnerLibrary
