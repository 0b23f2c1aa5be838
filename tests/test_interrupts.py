"""Ctrl-C in compiled code. Signals come at a counted call of a kernel, so no test is timed."""

import signal
import threading
import time

import numpy as np
import pytest
from numba.core import event

from osculate import Reason, curve_fit, fit_many, least_squares
from osculate.compiled import cache, threads
from osculate.compiled.kernels import kernel
from osculate.solvers.squares import fits, tall

T = np.linspace(0, 10, 600)
START = np.array([1.0, 2.5, 2.0, 1.0, 7.5, 2.0])


def peaks(t, a, b, c, d, e, f):
    return a * np.exp(-(((t - b) / c) ** 2)) + d * np.exp(-(((t - e) / f) ** 2))


YS = peaks(T, 3, 4, 1, 2, 6, 0.7) + 0.05 * np.random.default_rng(0).normal(size=(130, 600))
residuals = lambda p: peaks(T, *p) - YS[0]
# Room for a sweep or two in each call, and for less than one.
PAUSING, IN_PYTHON = 100_000, 3000


@pytest.fixture
def limit_work(monkeypatch):
    return lambda work: [monkeypatch.setattr(one, "WORK_PER_CALL", work) for one in (fits, tall)]


@pytest.fixture
def interrupt(monkeypatch, limit_work):
    """Return a function that arranges Ctrl-C after some calls, and returns the list of calls."""

    def arrange(work, after):
        limit_work(work)
        module, name = (fits, "fit_rows") if work == PAUSING else (tall, "sweep")
        run, calls, lock = getattr(module, name), [], threading.Lock()

        def counted(*arguments):
            result = run(*arguments)
            with lock:
                calls.append(name)
                count = len(calls)
            if count == after:
                signal.raise_signal(signal.SIGINT)
            if count >= after and hasattr(threads._worker, "cancelled"):
                assert threads._worker.cancelled.wait(60)
            return result

        monkeypatch.setattr(module, name, counted)
        return calls

    return arrange


@pytest.mark.parametrize(
    "options", [{}, {"loss": "soft_l1"}, {"bounds": (0.8, 9)}, {"method": "dogleg"}]
)
def test_pauses_change_nothing(limit_work, options):
    whole = fit_many(peaks, T, YS[:5], START, **options)
    limit_work(PAUSING)
    paused = fit_many(peaks, T, YS[:5], START, **options)
    assert paused.success.any()
    for name in ("x", "stderr", "chi_squared", "reason"):
        np.testing.assert_array_equal(getattr(paused, name), getattr(whole, name))


@pytest.mark.parametrize("options", [{}, {"loss": "soft_l1"}])
def test_long_sweeps_give_the_same_fits(limit_work, options):
    given = peaks, T + np.zeros((3, 1)), YS[:3], [3, 4, 1, 2, 6, 1], np.linspace(1, 2, 600)
    whole = fit_many(*given, **options)
    limit_work(IN_PYTHON)
    chunked = fit_many(*given, **options)
    assert chunked.success.all()
    np.testing.assert_allclose(chunked.x, whole.x, rtol=1e-6)
    np.testing.assert_allclose(chunked.stderr, whole.stderr, rtol=1e-5)


@pytest.mark.parametrize(("work", "after"), [(PAUSING, 3), (IN_PYTHON, 14)])
def test_least_squares_returns_its_best_point(interrupt, work, after):
    interrupt(work, after)
    result = least_squares(residuals, START)
    assert (result.reason, result.success) == (Reason.INTERRUPTED, False)
    assert result.cost == pytest.approx(0.5 * np.sum(residuals(result.x) ** 2))
    assert result.cost < 0.5 * np.sum(residuals(START) ** 2)


@pytest.mark.parametrize("work", [PAUSING, IN_PYTHON])
@pytest.mark.parametrize("job", ["one fit", "search", "interval", "threads"])
def test_nothing_runs_on_after_ctrl_c(interrupt, work, job):
    fit, before = curve_fit(peaks, T, YS[0], START), set(threading.enumerate())
    jobs = {
        "one fit": lambda: curve_fit(peaks, T, YS[0], START),
        "search": lambda: curve_fit(peaks, T, YS[0]),
        "interval": lambda: fit.interval("a"),
        "threads": lambda: fit_many(peaks, T, YS, START, workers=2, progress=False),
    }
    calls = interrupt(work, 3)
    with pytest.raises(KeyboardInterrupt):
        jobs[job]()
    for thread in set(threading.enumerate()) - before:  # One that Ctrl-C caught as it started.
        thread.join(60)
        assert not thread.is_alive()
    assert len(calls) <= 3 + (job == "threads")


def test_an_error_in_one_job_cancels_the_others():
    def work(job):
        deadline = time.monotonic() + 60
        while job and time.monotonic() < deadline:
            threads.check_cancelled()
        finished.append(job)
        raise ValueError

    finished = []
    with pytest.raises(ValueError):  # noqa: PT011
        list(threads.map_in_threads(work, range(9), 2))
    assert finished == [0]


def triple(x):
    return 3 * x


class SignalInsideLlvm(event.Listener):
    """Like LLVM's callbacks, it loses any exception."""

    def __init__(self, after):
        self.left = after

    def on_start(self, event):
        self.left -= 1
        try:
            if self.left == 0:
                signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pass

    def on_end(self, event):
        pass


@pytest.mark.parametrize("cached", [False, True])
def test_ctrl_c_in_the_compiler_is_not_lost_and_spoils_nothing(tmp_path, monkeypatch, cached):
    monkeypatch.setattr(cache, "FOLDERS", (tmp_path,))
    if cached:
        kernel(triple)(1.0)
    fresh, listener = kernel(triple), SignalInsideLlvm(5)
    with event.install_listener("numba:llvm_lock", listener), pytest.raises(KeyboardInterrupt):
        fresh(1.0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert fresh(2.0) == kernel(triple)(2.0) == 6.0
