"""Kernels keep the interpreter's lock for small jobs, and let other threads run in large ones."""

import sys
import threading
import time

import numpy as np
import pytest

from osculate.arrays.space import dot
from osculate.compiled.gil import MANY_ENTRIES
from osculate.compiled.kernels import JIT_DISABLED, kernel

pytestmark = pytest.mark.skipif(JIT_DISABLED, reason="It takes compiled kernels.")


@kernel
def nested_dot(pair, factor):
    return factor * dot(pair[0], pair[1])


@kernel
def refuse(vector):
    raise ValueError("refused")


def lets_others_run(call, calls=20_000):
    """With so long a switch interval, another thread runs only if this one gives up the lock."""
    call()
    turns, is_over, interval = [], threading.Event(), sys.getswitchinterval()

    def wait_for_turns():
        while not is_over.is_set():
            turns.append(None)
            time.sleep(1e-5)

    sys.setswitchinterval(1000)
    other = threading.Thread(target=wait_for_turns)
    other.start()
    try:
        before = len(turns)
        for _ in range(calls):
            call()
            if len(turns) > before:
                return True
        return False
    finally:
        is_over.set()
        other.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("size", "is_shared"), [(10, False), (100 * MANY_ENTRIES, True)])
def test_only_large_arrays_release_the_lock(size, is_shared):
    vector = np.ones(size)
    assert lets_others_run(lambda: dot(vector, vector)) == is_shared
    assert lets_others_run(lambda: nested_dot((vector, vector), 2.0)) == is_shared
    assert nested_dot((vector, vector), 2.0) == 2 * size


@pytest.mark.parametrize("size", [10, MANY_ENTRIES])
def test_an_error_in_a_kernel_reaches_python_either_way(size):
    with pytest.raises(ValueError, match="refused"):
        refuse(np.ones(size))
