"""Let Ctrl-C stop Numba's compiler, but only between its passes.

LLVM calls back into Python, and an exception there is lost, along with the machine code.
"""

import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from osculate.compiled.threads import check_cancelled


def hold_across_forks(lock: Any) -> None:
    """Make a fork wait for `lock`: in the child, no other thread is left to release it.

    A fork takes these locks in the reverse of the order in which they were given.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


# The wrapper's methods would keep all of Numba alive for one more collection at exit.
hold_across_forks(global_compiler_lock._lock)


class _BeforeEachPass(event.Listener):
    def __init__(self, check: Callable[[], None]) -> None:
        self.check = check

    def on_start(self, event: Any) -> None:
        self.check()

    def on_end(self, event: Any) -> None:
        pass


@contextmanager
def _deferred_sigint(handler: Callable[..., Any]) -> Iterator[Callable[[], None]]:
    """Hold back Ctrl-C, and yield a function that passes it on to its `handler`."""
    pending: list[tuple[Any, ...]] = []

    def deliver() -> None:
        while pending:
            handler(*pending.pop())

    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()


@contextmanager
def interruptible_compiler() -> Iterator[None]:
    """Compile or load within this. In a worker thread, its job's cancellation acts as Ctrl-C."""
    with ExitStack() as stack:
        if not global_compiler_lock.is_locked():  # Else this thread is compiling a caller.
            # With the lock held, the listener hears of no other thread's passes.
            stack.enter_context(global_compiler_lock)
            check: Callable[[], None] = check_cancelled
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler) and threading.current_thread() is threading.main_thread():
                check = stack.enter_context(_deferred_sigint(handler))
            if gc.isenabled():  # The compiler makes many objects, and little garbage.
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(event.install_listener("numba:run_pass", _BeforeEachPass(check)))
        yield
