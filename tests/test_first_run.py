"""The first compilation among forks, pools and folders that cannot be written."""

import ast
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from osculate.compiled import cache, first_run

FORK = """
import faulthandler, gc, os, sys, threading, time
from osculate.compiled.first_run import compile_ahead
from osculate.compiled import first_run
from osculate.compiled.interrupts import interruptible_compiler

first_run.core_count = lambda: 1
began = threading.Event()

def job():
    with interruptible_compiler():
        if not began.is_set():
            began.set()
            time.sleep(0.5)

FIRST_JOBS = [job]
ahead = lambda: compile_ahead("__main__", "a job")
threading.Thread(target=ahead if sys.argv[1] == "ahead" else job).start()
began.wait()
child = os.fork()
faulthandler.dump_traceback_later(20, exit=True)
assert gc.isenabled()
later = threading.Thread(target=lambda: (ahead(), job()))
later.start(), later.join()
if child:
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork.")
@pytest.mark.parametrize("kind", ["ahead", "one kernel"])
def test_both_sides_of_a_fork_during_a_compilation_can_compile(kind, tmp_path):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FORK, kind], env=settings, check=True, timeout=120)


@pytest.fixture
def first_use(tmp_path, monkeypatch):
    """Return a function that makes a first use, and lists what was done."""
    events = []
    monkeypatch.setattr(cache, "FOLDERS", (tmp_path / "cache",))
    monkeypatch.setattr(first_run, "_jobs", lambda module: [lambda: events.append("compiled")])
    monkeypatch.setattr(first_run, "_share", lambda module: events.append("shared"))
    return lambda: first_run.compile_ahead(__name__, "a job") or events


def test_a_first_use_is_shared_and_comes_once(first_use, capsys):
    first_use()
    assert first_use() == ["shared", "compiled"]
    assert capsys.readouterr().err == "osculate: compiling a job; this takes some seconds, once.\n"


def test_a_worker_of_a_pool_starts_no_helpers(first_use, monkeypatch):
    monkeypatch.setattr(multiprocessing, "parent_process", multiprocessing.current_process)
    assert first_use() == ["compiled"]


def test_a_cache_that_cannot_be_written_is_named(first_use, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert first_use() == ["compiled"]
    said = capsys.readouterr().err
    assert f"every process, since {tmp_path / 'cache'} cannot be written" in said
    assert "NUMBA_CACHE_DIR" in said


def files_behind_kernels(path):
    """Yield this file if it decorates a kernel, and those of the imports that its kernels use."""
    origins, tree = {}, ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("osculate."):
            source = Path(cache.PACKAGE.parent, *node.module.split("."))
            for alias in node.names:
                file = source / alias.name if source.is_dir() else source
                origins[alias.asname or alias.name] = file.with_suffix(".py")
    for node in ast.walk(tree):
        marks = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
        if any(word in marks for word in ("kernel", "jitable", "allocating")):
            yield path
            names = {getattr(one, "id", None) for line in node.body for one in ast.walk(line)}
            yield from (origins[name] for name in names & origins.keys())


def test_the_hash_covers_every_kernel_and_what_it_imports():
    needed = {one for path in cache.PACKAGE.rglob("*.py") for one in files_behind_kernels(path)}
    hashed = set(cache.hashed_files())
    assert cache.PACKAGE / "tape" / "sparsity.py" in needed
    assert needed - hashed == set()
    assert all(path.is_file() for path in hashed)
