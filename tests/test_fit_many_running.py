"""`fit_many` among threads, processes, signals, files and Dask."""

import io
import multiprocessing
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tqdm

from osculate import fit_many
from osculate.fitting.many import batch

X = np.linspace(0, 4, 64)
decay = lambda x, a, rate: a * np.exp(-rate * x)


def decays(*shape):
    random = np.random.default_rng(0)
    return decay(X, *random.uniform(1, 2, (2, *shape, 1))) + 0.01 * random.normal(size=(*shape, 64))


YS = decays(3000)


def fitted(workers=2):
    fits = fit_many(decay, X, YS, [1, 1], workers=workers)
    return np.column_stack([fits.x, fits.stderr, fits.chi_squared, fits.reason])


def test_the_number_of_threads_changes_nothing():
    for workers in (2, 7, None):
        np.testing.assert_array_equal(fitted(workers), fitted(1))


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(fitted, [1, 2, 2, 3]):
            np.testing.assert_array_equal(result, fitted())


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks safely.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork():
    before = fitted()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(fitted).get(60), before)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_memory_map_is_read_a_chunk_at_a_time(tmp_path, order):
    def extra_memory(rows):
        path, counts = tmp_path / f"{rows}.npy", (1000 * decays(rows, 100) + 100).astype(np.uint16)
        np.save(path, np.asarray(counts, order=order))
        model = lambda x, a, rate: 1000 * decay(x, a, rate) + 100
        expected = fit_many(model, X, counts[-1].astype(float), [1, 1]).x
        tracemalloc.start()
        fits = fit_many(model, X, np.load(path, mmap_mode="r"), [1, 1], workers=1)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        np.testing.assert_array_equal(fits.x[-1], expected)
        return peak - kept

    assert extra_memory(300) < 1.1 * extra_memory(40)


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_ctrl_c_stops_the_run_and_its_threads(jac, monkeypatch):
    calls, threads = [], threading.active_count()
    monkeypatch.setattr(batch, "CHUNK_NUMBERS", 640)

    def model(x, a, rate):
        calls.append(a)
        if len(calls) == 10:
            signal.raise_signal(signal.SIGINT)
        return decay(x, a, rate)

    with pytest.raises(KeyboardInterrupt):
        fit_many(model, X, YS, [1, 1], jac=jac, workers=2)
    assert len(calls) < 15
    assert threading.active_count() <= threads


@pytest.mark.parametrize("terminal", [True, False])
def test_a_bar_shows_only_on_a_terminal(terminal, monkeypatch):
    stream, bar = io.StringIO(), partial(tqdm.tqdm, mininterval=0, miniters=1)
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    fitted()
    assert ("3000/3000" in stream.getvalue()) == terminal


def test_dask_arrays_are_fitted_lazily_on_the_cluster():
    da, distributed = pytest.importorskip("dask.array"), pytest.importorskip("distributed")
    ys, starts = decays(8, 10), np.random.default_rng(1).uniform(1, 2, (8, 10, 2))
    ys[:2, :5] = np.nan  # A whole block.
    xs, sigma = X + np.zeros((8, 1, 1)), np.linspace(1, 2, 64)
    expected = fit_many(decay, xs, ys, starts, sigma)
    model = lambda x, a, rate: a * np.exp(-rate * x)  # Workers cannot import this module.
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with distributed.Client(**cluster, dashboard_address=None) as client:
        lazy = fit_many(model, da.from_array(xs), da.from_array(ys, (2, 5, 16)), starts, sigma)
        assert isinstance(lazy.success, da.Array)
        assert "lazy" in repr(lazy)
        with distributed.get_task_stream(client) as stream:
            fits = lazy.compute()
    assert len({task["worker"] for task in stream.data}) == 2
    for name in ("x", "stderr", "chi_squared", "reason"):
        np.testing.assert_array_equal(getattr(fits, name), getattr(expected, name))


def test_a_trace_that_raises_fails_alone_in_a_dask_block_of_its_own():
    def fragile(x, a, rate):
        if a < 0:
            raise ValueError("negative")
        return decay(x, a, rate)

    ys = pytest.importorskip("dask.array").from_array(YS[:2], (1, -1))
    assert fit_many(fragile, X, ys, [[1, 1], [-1, 1]]).compute().success.tolist() == [True, False]


def test_dask_with_shared_inputs_and_fixed_values():
    da = pytest.importorskip("dask.array")
    given = {"p0": {"a": 1}, "fixed": {"rate": np.linspace(1, 2, 30)}}
    lazy = fit_many(decay, X, da.from_array(YS[:30], (7, -1)), **given)
    np.testing.assert_array_equal(lazy.x.compute(), fit_many(decay, X, YS[:30], **given).x)
