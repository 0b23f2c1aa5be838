"""Run kernels on every core. Large ones release the interpreter's lock, so plain threads do."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from osculate.compiled.containers import cpu_quota

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

# Seconds. Ctrl-C does not end a wait on Windows, or when another thread receives the signal.
LONGEST_WAIT = 0.1

_worker = threading.local()  # In a thread of ours, `cancelled` is its pool's event.


class Cancelled(BaseException):
    """Ends a job whose outcome is no longer wanted. Like Ctrl-C, it passes `except Exception`."""


def core_count() -> int:
    """Count the cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, cpu_quota()))


def check_cancelled() -> None:
    """Call this between the parts of a long job, since only the main thread sees Ctrl-C."""
    if hasattr(_worker, "cancelled") and _worker.cancelled.is_set():
        raise Cancelled


def map_in_threads(
    work: Callable[[Job], Outcome], jobs: Iterable[Job], threads: int
) -> Generator[Outcome, None, None]:
    """Yield the outcomes in order. Few jobs run ahead, so memory stays flat.

    The pool lasts for one call, which keeps it safe after a fork.
    """
    if threads == 1:
        for job in jobs:
            check_cancelled()
            yield work(job)
        return
    cancelled = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=lambda: setattr(_worker, "cancelled", cancelled))
    running: deque[Future[Outcome]] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > 2 * threads:
                yield _wait_for(running.popleft())
        while running:
            yield _wait_for(running.popleft())
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def _wait_for(future: Future[Outcome]) -> Outcome:
    while not future.done():
        with suppress(TimeoutError):
            future.exception(LONGEST_WAIT)
    return future.result()
