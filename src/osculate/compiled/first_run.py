"""Compile a front door's kernels on several cores, the first time that it is used."""

import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from osculate.compiled import cache
from osculate.compiled.containers import memory_limit
from osculate.compiled.interrupts import hold_across_forks
from osculate.compiled.kernels import JIT_DISABLED
from osculate.compiled.threads import LONGEST_WAIT, check_cancelled, core_count

MOST_PROCESSES = 4  # With these, the longest job sets the time.
PROCESS_BYTES = 2**29  # Twice what each takes.
NOT_KEPT = "in every process, since {} cannot be written. Set NUMBA_CACHE_DIR to another folder."

_one_at_a_time = threading.RLock()  # Other threads wait here, and then find it done.
hold_across_forks(_one_at_a_time)  # A fork takes it before the compiler's lock, as a job does.


def compile_ahead(module: str, what: str) -> None:
    """Run the module's `FIRST_JOBS`, each of which compiles some kernels, unless that is done.

    Other processes take some of the jobs, and pass their code on through the cache.
    """
    with _one_at_a_time:
        check_cancelled()
        if JIT_DISABLED or cache.is_done(module):
            return
        is_kept = cache.is_writable(cache.FOLDERS[-1])
        when = "once." if is_kept else NOT_KEPT.format(cache.FOLDERS[-1])
        print(f"osculate: compiling {what}; this takes some seconds, {when}", file=sys.stderr)
        if is_kept and _may_start_helpers():
            with suppress(OSError):  # Then this process does them all.
                _share(module)
        for job in _jobs(module):
            job()
        cache.mark_done(module)


def _jobs(module: str) -> Sequence[Callable[[], object]]:
    """They are listed longest first, so that the processes finish together."""
    return sys.modules[module].FIRST_JOBS


def _may_start_helpers() -> bool:
    # In a frozen or embedding application, the executable is the application itself.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    # The other workers of a pool have the cores, and each would start helpers of its own.
    multiprocessing = sys.modules.get("multiprocessing")
    return is_python and not (multiprocessing and multiprocessing.parent_process())


def _share(module: str) -> None:
    with TemporaryDirectory() as claims, ExitStack() as stack:
        helpers = []
        for _ in range(1, int(min(core_count(), memory_limit() / PROCESS_BYTES, MOST_PROCESSES))):
            helpers.append(_start_helper(module, claims))
            stack.callback(helpers[-1].wait)
            stack.callback(helpers[-1].kill)
        take_jobs(module, claims)
        for helper in helpers:
            while helper.poll() is None:
                check_cancelled()
                with suppress(subprocess.TimeoutExpired):
                    helper.wait(LONGEST_WAIT)


def take_jobs(module: str, claims: str) -> None:
    """Do each job that no other process has claimed, by making a file in the folder `claims`."""
    for number, job in enumerate(_jobs(module)):
        try:
            Path(claims, str(number)).touch(exist_ok=False)
        except FileExistsError:
            continue
        job()


def _start_helper(module: str, claims: str) -> subprocess.Popen[bytes]:
    # It makes little garbage, and has nothing to clean up.
    script = f"""
import gc, os, sys
gc.disable()
sys.path[:] = sys.argv[2:]
import {module}, {__name__} as first_run
first_run.take_jobs({module!r}, sys.argv[1])
os._exit(0)"""
    command = [sys.executable, "-c", script, claims, *sys.path]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
