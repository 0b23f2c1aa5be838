"""Numba compilation, with a disk cache that follows the source."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numba.misc.appdirs import AppDirs

from osculate.linalg.threads import core_count

Function = TypeVar("Function", bound=Callable[..., Any])

PACKAGE = Path(__file__).resolve().parent.parent
# The packages that hold kernels, or code and constants that kernels use.
COMPILED_PACKAGES = ("linalg", "core", "curvature", "derivatives", "tape", "squares")
# Kernels allocate nothing, so they need not count references, which would dominate short calls.
OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
INNER_OPTIONS = OPTIONS | {"no_cpython_wrapper": True}
# Sums may be reordered so that they vectorize. NaN and infinity keep their meaning.
REORDER = {"reassoc", "contract", "nsz"}


def _cache_folder() -> str:
    """Name a folder after all compiled source: Numba misses edits to a callee in another file."""
    digest = hashlib.sha256()
    for package in COMPILED_PACKAGES:
        for path in sorted((PACKAGE / package).glob("*.py")):
            digest.update(path.read_bytes())
    root = Path(cast(Any, numba.config).CACHE_DIR or PACKAGE / "__pycache__")
    if not os.access(root if root.exists() else root.parent, os.W_OK):
        # Numba would fall back on this folder too, but without the name that keeps it fresh.
        root = Path(AppDirs("numba", appauthor=False).user_cache_dir)
    return str(root / f"osculate-{digest.hexdigest()[:16]}")


CACHE_FOLDER = _cache_folder()


def _cached(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    config = cast(Any, numba.config)
    outer, config.CACHE_DIR = config.CACHE_DIR, CACHE_FOLDER
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # No folder is writable.
        return compiler()(function)
    finally:
        config.CACHE_DIR = outer


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` at its first call, and keep the machine code on disk."""
    return cast(Function, _cached(partial(numba.njit, nogil=True, **OPTIONS | options), function))


def is_cached(function: Any) -> bool:
    folder = function.stats.cache_path
    return bool(folder and any(Path(folder).glob(f"*.{function.__name__}-*.nbi")))


@contextmanager
def in_another_process(statement: str) -> Iterator[None]:
    """Fill the cache from a second interpreter meanwhile. If that fails, this one does the work."""
    if core_count() == 1 or not Path(sys.executable).name.lower().startswith("python"):
        yield
        return
    command = [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {statement}"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, *sys.path], stdin=quiet, stdout=quiet, stderr=quiet):
        yield


def constants(count: int) -> list[int]:
    """Return 0, 1, ... as NumPy's integers: Numba compiles a kernel anew for each of Python's."""
    return list(np.arange(count))


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function` now, to be called by its address."""
    options: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
    return _cached(partial(numba.cfunc, signature, **options), function)


def vector_kernel(function: Function) -> Function:
    """Like `kernel`, for loops whose sums should vectorize."""
    return kernel(function, fastmath=REORDER)


def jitable(function: Function) -> Function:
    """Leave `function` as plain Python, and let kernels call it too."""
    return register_jitable(**INNER_OPTIONS)(function)


def allocating(function: Function) -> Function:
    """Like `jitable`, for a function that makes arrays. Its kernel needs `_nrt=True` too."""
    return register_jitable(**INNER_OPTIONS | {"_nrt": True})(function)
