"""The first run after installing: where the cache lives, and who fills it."""

import os
import shutil
import subprocess
import sys

from osculate.compiled import cache
from osculate.solvers.squares.fits import FIRST_JOBS

SCRIPT = """
import numpy as np
from osculate.problems.bounds import _reduce
print(_reduce(np.ones(1), np.ones(1, bool), np.ones(1), np.ones(1), np.zeros(1), np.full(1, 2.0)))
"""


def test_an_edit_to_another_file_starts_a_new_cache(tmp_path):
    package = tmp_path / "osculate"
    shutil.copytree(cache.PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    settings = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path)}
    folders = []
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=settings).strip() == b"0"
        folders.append(len(list(tmp_path.glob("osculate-*"))))
        with (package / "derivatives" / "differences.py").open("a") as source:
            source.write("# An edit.\n")
    assert folders == [1, 2]


def test_a_read_only_package_keeps_the_hash_in_the_users_cache(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    first, written = cache._folders()
    assert not written.is_relative_to(cache.PACKAGE)
    assert written.name == first.name == cache.FOLDERS[0].name


# Ctrl-C comes once one method is compiled, long after every thread has asked for the kernels.
FIRST_FIT = """
import signal, threading, numba, numpy as np, osculate
from osculate.compiled import first_run as compilation
from osculate.compiled import separate

signal.signal(signal.SIGINT, signal.default_int_handler)
compilation.core_count = lambda: 2
helpers, compiled, start, compile = [], [], compilation._start_helper, separate.c_function
compilation._start_helper = lambda *given: helpers.append(start(*given)) or helpers[-1]

def compile_and_interrupt(*arguments, **options):
    compiled.append(compile(*arguments, **options))
    if len(compiled) == 1:
        signal.raise_signal(signal.SIGINT)
    return compiled[-1]

separate.c_function = compile_and_interrupt
settings = lambda: {name: value for name, value in vars(numba.config).items() if name.isupper()}
before, t = settings(), np.linspace(0, 1, 20)
try:
    osculate.fit_many(lambda t, a: np.exp(a * t), t, np.ones((1000, 20)), [1.0], workers=4)
except KeyboardInterrupt:
    assert len(helpers) == 1 and helpers[0].returncode is not None
    assert not any("ThreadPool" in thread.name for thread in threading.enumerate())
    assert settings() == before
    print(len(compiled))
"""


def test_a_first_fit_many_starts_one_compiler_and_ctrl_c_ends_it(tmp_path):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FIRST_FIT]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("compiling") == 1
    assert int(done.stdout) < len(FIRST_JOBS) / 2
