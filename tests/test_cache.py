"""The cache of machine code, on a kernel small enough to compile many times."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from osculate.compiled import cache
from osculate.compiled.kernels import c_function, kernel


def double(x):
    return 2 * x


def compiles(value=1.5, **options):
    """Call a new kernel, as a new process would, and say whether it had to be compiled."""
    fresh = kernel(double, **options)
    result = fresh(value)
    assert (result, type(result)) == (2 * value, type(value))
    return bool(fresh.stats.cache_misses)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDERS", (tmp_path / "cache",))
    return tmp_path / "cache"


def test_each_signature_and_option_has_its_own_code(folder):
    for expected in (True, False):
        assert [compiles(1.5), compiles(3), compiles(3, fastmath={"nsz"})] == [expected] * 3
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("module", [numba, np])
def test_another_version_has_its_own_code(folder, monkeypatch, module):
    assert compiles()
    monkeypatch.setattr(module, "__version__", module.__version__ + ".1")
    assert compiles()


def extremes(a, b):
    return min(a, b), max(a, b), max(a, 2, b), int(min(1.5, a))


@pytest.mark.parametrize("pair", [(1.0, 3.0), (-2.5, 1), (np.nan, 1.0), (1.0, np.nan), (7, True)])
def test_min_max_and_int_are_as_in_python(folder, pair):
    np.testing.assert_equal(kernel(extremes)(*pair), extremes(*pair))


def test_a_c_function_is_cached(folder):
    signature = numba.float64(numba.float64)
    for hits in (0, 1):
        compiled = c_function(double, signature)
        assert (compiled.ctypes(2.5), compiled.cache_hits) == (5.0, hits)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(len(content)),
        lambda content: content[:999] + bytes([content[999] ^ 1]) + content[1000:],
    ],
)
def test_a_damaged_file_is_rebuilt(folder, damage):
    compiles()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_one_signature_never_gets_the_code_of_another(folder):
    compiles(1.5), compiles(3)
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    assert [compiles(1.5), compiles(3)] == [True, True]


def test_a_full_disk_is_survived_and_left_clean(folder, monkeypatch):
    write = Path.write_bytes

    def write_a_part(path, content):
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_a_part)
    assert [compiles(), compiles()] == [True, True]
    assert list(folder.iterdir()) == []


def test_a_file_in_place_of_the_folder_is_survived(folder):
    folder.touch()
    assert [compiles(), compiles()] == [True, True]


def test_a_read_only_folder_is_still_read(folder, tmp_path, monkeypatch):
    compiles(1.5)
    monkeypatch.setattr(cache, "FOLDERS", (folder, tmp_path / "user"))
    assert [compiles(1.5), compiles(3), compiles(3)] == [False, True, False]
    assert len(list(folder.iterdir())) == 1


def test_a_closure_is_refused():
    factor = 2
    with pytest.raises(TypeError, match="closure"):
        kernel(lambda x: factor * x)


def test_paths_are_no_longer_than_those_of_the_bytecode(folder):
    compiles()
    (path,) = folder.iterdir()
    ours = Path("__pycache__", cache._folders()[0].name, path.name)
    bytecode = Path("derivatives", "__pycache__", "jax_programs.cpython-311.pyc")
    assert len(str(ours)) <= len(str(bytecode))


RACE = """
import sys, numpy as np
from osculate.compiled.kernels import kernel
double = kernel(lambda x: x + x)
print(flush=True), input()
for name in sys.argv[1:]:
    assert double(np.dtype(name).type(21)) == 42
print(len(double.stats.cache_misses))
"""


def test_first_runs_at_the_same_time(tmp_path):
    def race(*orders):
        options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "text": True}
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        runs = [subprocess.Popen([sys.executable, "-c", RACE, *one], **options) for one in orders]
        for run in runs:
            run.stdout.readline()
        for run in runs:
            print(file=run.stdin, flush=True)
        return [int(run.communicate(timeout=120)[0]) for run in runs]

    kinds = ["f8", "i8", "f4", "i4", "c16"]
    race(kinds, kinds[::-1], kinds)
    assert race(kinds) == [0]
