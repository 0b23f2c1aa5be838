"""Numba compilation, with a disk cache that cannot go stale."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

PACKAGE = Path(__file__).resolve().parent.parent
# Sums may be reordered so that they vectorize. NaN and infinity keep their meaning.
REORDER = {"reassoc", "contract", "nsz"}


def _cache_folder() -> str:
    """Name a folder after all compiled source: Numba misses edits to a callee in another file."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.glob("*/*.py")):
        source = path.read_bytes()
        if b"linalg.compilation import" in source:
            digest.update(source)
    root = Path(numba.config.CACHE_DIR or PACKAGE / "__pycache__")  # type: ignore[attr-defined]
    return str(root / f"osculate-{digest.hexdigest()[:16]}")


CACHE_FOLDER = _cache_folder()


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` at its first call from Python, and keep the machine code on disk."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
    config = cast(Any, numba.config)
    outer, config.CACHE_DIR = config.CACHE_DIR, CACHE_FOLDER
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # No folder is writable.
        return cast(Function, numba.njit(function, **options))
    finally:
        config.CACHE_DIR = outer


def vector_kernel(function: Function) -> Function:
    """Like `kernel`, for loops whose sums should vectorize."""
    return kernel(function, fastmath=REORDER)


def jitable(function: Function) -> Function:
    """Leave `function` as plain Python, and let kernels call it too."""
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))
