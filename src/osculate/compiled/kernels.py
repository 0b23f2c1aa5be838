"""The decorators that compile kernels with Numba, or leave them to Python if it is turned off."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, register_jitable

from osculate.compiled import cache
from osculate.compiled.interrupts import interruptible_compiler
from osculate.compiled.threads import LONGEST_WAIT, check_cancelled, core_count

Function = TypeVar("Function", bound=Callable[..., Any])

JIT_DISABLED = bool(cast(Any, numba.config).DISABLE_JIT)
# Kernels allocate nothing, so they need not count references, which would dominate short calls.
C_OPTIONS = {"error_model": "numpy", "_nrt": False}
OPTIONS = C_OPTIONS | {"no_cfunc_wrapper": True}
INNER_OPTIONS = OPTIONS | {"no_cpython_wrapper": True}
# Sums may be reordered so that they vectorize. NaN and infinity keep their meaning.
REORDER = {"reassoc", "contract", "nsz"}

_in_kernel = ContextVar("in_kernel", default=False)


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` at its first call, and keep the machine code on disk."""
    if JIT_DISABLED:
        return cast(Function, _interpreted(function))
    dispatcher = cast(Any, numba.njit)(nogil=True, **OPTIONS | options)(function)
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


def jitable(function: Function) -> Function:
    """Leave `function` as plain Python, and let kernels call it too."""
    return register_jitable(**INNER_OPTIONS)(function)


def fused_jitable(function: Function) -> Function:
    """Like `jitable`. A product and a sum may round once, but nothing is reordered."""
    return register_jitable(**INNER_OPTIONS, fastmath={"contract"})(function)


def vector_jitable(function: Function) -> Function:
    """Like `jitable`, for loops whose sums should vectorize."""
    return register_jitable(**INNER_OPTIONS, fastmath=REORDER)(function)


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
    return register_jitable(**INNER_OPTIONS | {"_nrt": True})(function)


def primitive(typing: Callable[..., Any], in_python: Callable[..., Any]) -> Any:
    """Return a Numba intrinsic for kernels to call, or its equal if they are not compiled."""
    return in_python if JIT_DISABLED else intrinsic(typing)


def constants(count: int) -> list[int]:
    """Return 0, 1, ... as NumPy's integers: Numba compiles a kernel anew for each of Python's."""
    return list(np.arange(count))


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function` now, to be called by its address."""
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, dict(C_OPTIONS))
    compiled._cache = cache.DiskCache(function, C_OPTIONS)
    with interruptible_compiler():
        compiled.compile()
    return compiled


def is_cached(function: Callable[..., Any], signature: Any) -> bool:
    """Say whether `c_function` would find its machine code on disk."""
    return cache.DiskCache(function, C_OPTIONS).holds(signature)


@contextmanager
def in_another_process(statement: str) -> Iterator[None]:
    """Fill the cache from a second interpreter meanwhile. If that fails, this one does the work."""
    helper = _start_python(statement)
    try:
        yield
        while helper and helper.poll() is None:
            check_cancelled()
            with suppress(subprocess.TimeoutExpired):
                helper.wait(LONGEST_WAIT)
    finally:
        if helper:
            helper.kill()
            helper.wait()


def _start_python(statement: str) -> subprocess.Popen[bytes] | None:
    # In a frozen or embedding application, the executable is the application itself.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if not is_python or core_count() == 1 or not cache.is_writable(cache.FOLDERS[-1]):
        return None
    command = [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {statement}"]
    quiet = subprocess.DEVNULL
    try:
        return subprocess.Popen([*command, *sys.path], stdin=quiet, stdout=quiet, stderr=quiet)
    except OSError:
        return None
