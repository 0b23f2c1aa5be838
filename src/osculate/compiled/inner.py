"""Compile a function that only kernels call as far as LLVM's input, and no further.

Numba would optimize it and make its machine code, and then do both again within each caller, at
every level. That is over half the time of a first run.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import NopythonRewrites


class _Library(JITCodeLibrary):
    """It can be linked into another library, but never runs."""

    @property
    def codegen(self) -> Any:
        return self  # Numba asks it only to `set_env`.

    def set_env(self, name: str, environment: Any) -> None:
        """There is no code to give an environment to. Only Python objects would need one."""

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class InnerCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any, **named: Any) -> None:
        super().__init__(typing, target, _Library(target.codegen(), "inner"), *rest, **named)

    def define_pipelines(self) -> Any:
        """Leave out the fusing of array expressions, of which kernels have none."""
        (passes,) = super().define_pipelines()
        passes.passes = [one for one in passes.passes if one[0] is not NopythonRewrites]
        passes.finalize()
        return [passes]
