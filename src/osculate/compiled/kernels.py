"""The decorators that compile kernels with Numba, or leave them to Python if it is turned off."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic, register_jitable
from numba.np import numpy_support

from osculate.compiled import cache
from osculate.compiled.interrupts import interruptible_compiler
from osculate.compiled.pipeline import InnerCompiler, KernelCompiler, before_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

JIT_DISABLED = bool(cast(Any, numba.config).DISABLE_JIT)
# Kernels allocate nothing, so they need not count references, which would dominate short calls.
C_OPTIONS = {"error_model": "numpy", "_nrt": False}
OPTIONS = C_OPTIONS | {"no_cfunc_wrapper": True, "pipeline_class": KernelCompiler}
INNER_OPTIONS = OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": InnerCompiler}
# Sums may be reordered so that they vectorize. NaN and infinity keep their meaning.
REORDER = {"reassoc", "contract", "nsz"}
FUSE = {"contract"}  # A product and a sum may round once, but nothing is reordered.

_in_kernel = ContextVar("in_kernel", default=False)


def numba_type(value: Any) -> Any:
    """Like `numba.typeof`, which would import `numpy.ma` at the first array."""
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([numba_type(one) for one in value], type(value))
    if type(value) is not np.ndarray:
        return numba.typeof(value)
    entry, layout = numpy_support.from_dtype(value.dtype), numpy_support.map_layout(value)
    return types.Array(entry, value.ndim, layout, readonly=not value.flags.writeable)


class _Typed:
    """Stands for a value whose type is known."""

    def __init__(self, kind: Any) -> None:
        self._numba_type_ = kind


class _Kernel(CPUDispatcher):
    """Python calls its machine code. Another kernel takes it in, as if it were `jitable`."""

    own_options: dict[str, Any]

    def _compilation_chain_init_hook(self) -> None:
        """Numba would search every installed package for extensions, which kernels do not use."""

    def typeof_pyval(self, value: Any) -> Any:
        is_ours = type(value) is np.ndarray or isinstance(value, tuple)
        return super().typeof_pyval(_Typed(numba_type(value)) if is_ours else value)

    @cached_property
    def _numba_type_(self) -> Any:
        function = register_jitable(**INNER_OPTIONS | self.own_options)(self.py_func)
        self.typingctx.refresh()
        return self.typingctx.resolve_value_type(function)


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` at its first call, and keep the machine code on disk."""
    if JIT_DISABLED:
        return cast(Function, _interpreted(function))
    options = {"fastmath": False} | options  # Or it would be that of the first caller.
    dispatcher = cast(Any, numba.njit)(**OPTIONS | options)(function)
    dispatcher.__class__, dispatcher.own_options = _Kernel, options
    dispatcher._cache = cache.DiskCache(function, options)
    dispatcher.compile = interruptible_compiler()(dispatcher.compile)
    return cast(Function, dispatcher)


def _interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a kernel's arithmetic: inside, floats are NumPy's, which neither raise nor warn."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = (np.float64(one) if type(one) is float else one for one in arguments)
        if _in_kernel.get():
            return function(*given, **keywords)
        token = _in_kernel.set(True)
        try:
            with np.errstate(all="ignore"):
                return _as_python(function(*given, **keywords))
        finally:
            _in_kernel.reset(token)

    return call


def _as_python(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_as_python, value))
    return value.item() if isinstance(value, np.generic) else value


def vector_kernel(function: Function) -> Function:
    """Like `kernel`, for loops whose sums should vectorize."""
    return kernel(function, fastmath=REORDER)


def jitable(function: Function, **options: Any) -> Function:
    """Leave `function` as plain Python, and let kernels call it too."""
    before_compiling(lambda: register_jitable(**INNER_OPTIONS | options)(function))
    return function


def fused_jitable(function: Function) -> Function:
    """Like `jitable`, with fused multiply-adds."""
    return jitable(function, fastmath=FUSE)


def vector_jitable(function: Function) -> Function:
    """Like `jitable`, for loops whose sums should vectorize."""
    return jitable(function, fastmath=REORDER)


def switch(cases: Sequence[Callable[[Any], Any]], default: Any) -> Callable[[int, Any], Any]:
    """Return `choose(number, argument)` for kernels: `cases[number](argument)`, or `default`."""
    inlined: Any = numba.njit(inline="always")

    def link(index: int, case: Any, rest: Any) -> Any:
        return inlined(lambda number, one: case(one) if number == index else rest(number, one))

    choose = inlined(lambda number, one: default)
    for index, case in enumerate(cases):
        choose = link(index, inlined(case), choose)
    return choose


def allocating(function: Function) -> Function:
    """Like `jitable`, for a function that makes arrays. Its kernel needs `_nrt=True` too."""
    return jitable(function, _nrt=True)


def primitive(typing: Callable[..., Any], in_python: Callable[..., Any]) -> Any:
    """Return a Numba intrinsic for kernels to call, or its equal if they are not compiled."""
    return in_python if JIT_DISABLED else intrinsic(typing)


def constants(count: int) -> list[int]:
    """Return 0, 1, ... as NumPy's integers: Numba compiles a kernel anew for each of Python's."""
    return list(np.arange(count))


def c_function(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Compile `function` now, to be called by its address."""
    kinds, options = (signature.args, signature.return_type), C_OPTIONS | options
    compiled: Any = CFunc(function, kinds, {}, dict(options), KernelCompiler)
    compiled._cache = cache.DiskCache(function, options)
    with interruptible_compiler():
        compiled.compile()
    return compiled


def compile_for(function: Any, *examples: Any) -> None:
    """Compile or load a kernel for arguments like these, and do not call it."""
    function.compile(tuple(map(numba_type, examples)))
