"""Machine code on disk, in one file for each function, signature and platform.

Numba's own cache has an index, which two processes can corrupt, and it raises on a damaged file or
a full disk. Here a file appears whole or not at all, and one that fails its checksum is a miss.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba.core import serialize, sigutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime._nrt_python import c_helpers
from numba.misc.appdirs import AppDirs

import osculate

PACKAGE = Path(osculate.__file__).resolve().parent
# The packages and files that hold kernels, or code and constants that kernels use.
COMPILED_SOURCES = (
    *("compiled", "arrays", "linalg", "tape/sweeps", "derivatives", "problems", "steps"),
    *("curvature", "verdict", "solvers", "tape/program.py", "tape/sparsity.py"),
)
# Hexadecimal digits in the names of the folder and of a file. They keep each path shorter than
# those of the package's own bytecode, since Windows allows only 260 characters.
FOLDER_DIGITS, FILE_DIGITS = 12, 16
CHECKSUM_BYTES = hashlib.sha256().digest_size

_config = cast(Any, numba.config)


def hashed_files() -> list[Path]:
    paths = (PACKAGE / source for source in COMPILED_SOURCES)
    return [
        one for path in paths for one in ([path] if path.suffix else sorted(path.rglob("*.py")))
    ]


def _source_hash() -> str:
    """Hash all compiled source, since a kernel holds the code of its callees in other files."""
    digest = hashlib.sha256(osculate.__version__.encode())
    for path in hashed_files():
        with suppress(FileNotFoundError):  # A frozen application has no source.
            digest.update(path.read_bytes())
    return digest.hexdigest()[:FOLDER_DIGITS]


def is_writable(folder: Path) -> bool:
    """Say whether files can be made in `folder`, which need not exist yet."""
    nearest = next((one for one in (folder, *folder.parents) if os.path.exists(one)), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)


def _folders() -> tuple[Path, ...]:
    """Return the folders to read. The last is written; a read-only one may be filled already."""
    name = f"osculate-{_source_hash()}"
    first = Path(os.path.abspath(_config.CACHE_DIR or PACKAGE / "__pycache__"), name)
    if is_writable(first):
        return (first,)
    return first, Path(AppDirs("numba", appauthor=False).user_cache_dir, name)


FOLDERS = _folders()


def _file_name(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:FILE_DIGITS]


def _checksum(key: bytes, payload: bytes) -> bytes:
    """It covers the key too, so that one entry's file cannot pass for another's."""
    return hashlib.sha256(key + payload).digest()


def _read(key: bytes) -> bytes | None:
    for folder in FOLDERS:
        with suppress(OSError):
            content = (folder / _file_name(key)).read_bytes()
            checksum, payload = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
            if checksum == _checksum(key, payload):
                return payload
    return None


def _write(key: bytes, payload: bytes) -> None:
    folder = FOLDERS[-1]
    draft = folder / _file_name(os.urandom(FILE_DIGITS))
    with suppress(OSError):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(key, payload) + payload)
            os.replace(draft, folder / _file_name(key))
        finally:
            draft.unlink(missing_ok=True)


def _platform() -> tuple[Any, ...]:
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    settings = int(_config.OPT), _config.BOUNDSCHECK, _config.DEBUGINFO_DEFAULT
    return versions, settings, cpu_target.target_context.codegen().magic_tuple()


class DiskCache(NullCache):
    """Takes the place of the cache that Numba gives one compiled function."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if function.__closure__:
            raise TypeError("A kernel cannot be a closure: the cache does not see its variables.")
        self.function, self.options = function, options

    def _key(self, signature: Any) -> bytes:
        """Describe all that the machine code depends on, besides the source."""
        function, (arguments, result) = self.function, sigutils.normalize_signature(signature)
        name = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        # The order of a set differs from process to process.
        options = {k: sorted(v) if isinstance(v, set) else v for k, v in self.options.items()}
        kinds = *map(str, arguments), str(result)
        return repr((name, kinds, options, _platform())).encode()

    def load_overload(self, signature: Any, context: Any) -> Any:
        payload = _read(self._key(signature))
        if payload is None:
            return None
        _declare_runtime()
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # Those are addresses in this process.
            (name, kind, (machine_code, _)), *rest, _ = compiled._reduce()
            library = name, kind, (machine_code, _symbols_of(compiled.library))
            # Callees need no environments, and loading those would import Numba's compiler.
            _write(self._key(signature), serialize.dumps((library, *rest, ())))


@cache
def _declare_runtime() -> None:
    """Name the C functions of Numba's runtime. It would also compile some, which kernels hold."""
    for name, address in c_helpers.items():
        binding.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


def _symbols_of(library: Any) -> bytes:
    """Return bitcode that only names a library's entry points.

    Numba stores all of it, for linking into other kernels, and parsing that is most of a load.
    Ours are never linked: a caller compiles its own copy.
    """
    names = (one.name for one in library.get_defined_functions() if one.linkage.name == "external")
    stubs = "\n".join(f'define void @"{name}"() {{ ret void }}' for name in names)
    return binding.parse_assembly(stubs).as_bitcode()


def is_done(job: str) -> bool:
    """Say whether `mark_done` was called for this job, with the code and versions of today."""
    return _read(repr((job, _platform())).encode()) is not None


def mark_done(job: str) -> None:
    _write(repr((job, _platform())).encode(), b"")
