"""Compile a front door's kernels on two cores, the first time that it is used after installing."""

import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from osculate.compiled import cache
from osculate.compiled.kernels import JIT_DISABLED
from osculate.compiled.threads import LONGEST_WAIT, check_cancelled, core_count

_one_at_a_time = threading.RLock()  # Other threads wait here, and then find it done.


def compile_ahead(module: str, what: str) -> None:
    """Run the module's `FIRST_JOBS`, each of which compiles some kernels, unless that is done.

    A second process runs them from the other end, so the two meet in the cache.
    """
    with _one_at_a_time:
        check_cancelled()
        if JIT_DISABLED or cache.is_done(module):
            return
        print(f"osculate: compiling {what}; this takes some seconds, once.", file=sys.stderr)
        jobs: Sequence[Callable[[], object]] = sys.modules[module].FIRST_JOBS
        helper = _start_python(f"import {module}, {__name__} as run; run.help_with({module!r})")
        try:
            for job in jobs[:-1]:
                job()
            # The last job is the longest, and the helper has a start on it.
            while helper and helper.poll() is None and not cache.is_done(f"{module}, last"):
                check_cancelled()
                with suppress(subprocess.TimeoutExpired):
                    helper.wait(LONGEST_WAIT)
            jobs[-1]()
        finally:
            if helper:
                helper.kill()
                helper.wait()
        cache.mark_done(module)


def help_with(module: str) -> None:
    """This is the second process."""
    for job in sys.modules[module].FIRST_JOBS[::-1]:
        job()
        cache.mark_done(f"{module}, last")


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
