"""Time to the same accuracy, and peak memory."""

import ctypes
import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.meter import METER

Run = Callable[[], Any]

COLUMNS = "problem", "Osculate", "fastest peer", "its time", "ratio", "ceiling"
COLUMNS += "calls, ours / peer's", "MB, ours / peer's"
HEADER = f"| {' | '.join(COLUMNS)} |\n|---|--:|---|--:|--:|--:|--:|--:|"
TOLERANCES = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12, 1e-14)
# A peer that has missed the target for this many times our time (4 to 10 s) is given up on.
PATIENCE = 20
TURNS_SECONDS = 3.0


class Race(NamedTuple):
    """Osculate runs with its defaults. Each peer has runs at ever tighter tolerances."""

    name: str
    ours: Run
    peers: dict[str, Sequence[Run]]
    is_accurate: Callable[[Any], bool]
    # Does only what Osculate cannot avoid, where the meter does not see that.
    unavoidable: Run | None = None


def ladder(run: Callable[[float], Any]) -> list[Run]:
    return [lambda tolerance=tolerance: run(tolerance) for tolerance in TOLERANCES]


def timed(run: Run) -> tuple[float, Any]:
    begun = time.perf_counter()
    answer = run()
    return time.perf_counter() - begun, answer


def least_time(run: Run, first: float) -> float:
    times = [first]
    while len(times) < 100 and (sum(times[1:]) < 0.3 if len(times) > 1 else first < 2):
        times.append(timed(run)[0])
    return min(times)


def first_accurate(race: Race, runs: Sequence[Run], ours: float) -> tuple[float, Run | None]:
    for run in runs:
        try:
            elapsed, answer = timed(run)
        except RuntimeError:
            continue
        if race.is_accurate(answer):
            return least_time(run, elapsed), run
        if elapsed > min(max(PATIENCE * ours, 4.0), 10.0):
            break
    return math.inf, None


def in_turns(runs: Sequence[Run], known: Sequence[float]) -> list[float]:
    """Lower the `known` times by taking turns, so that a slow spell meets every run alike."""
    least, end = list(known), time.perf_counter() + TURNS_SECONDS
    while time.perf_counter() + sum(least) < end:
        for i, run in enumerate(runs):
            # Several in a row, since the first may meet cold caches or the other's threads.
            repeats = min(math.ceil(0.2 / least[i]), 100)
            least[i] = min(least[i], *(timed(run)[0] for _ in range(repeats)))
    return least


def peak_megabytes(run: Run) -> str:
    """Return the rise in resident memory during a run. Only Linux can tell."""
    if sys.platform != "linux":
        return "?"
    peak = lambda: int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    run()
    return f"{max(peak() - before, 0) / 1024:.0f}"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def limits(race: Race, ours: float, peer: float, run: Run) -> tuple[str, str]:
    """Return the ratio if all but the problem's own functions took no time, and the calls made."""
    if race.unavoidable:
        return f"{peer / least_time(race.unavoidable, timed(race.unavoidable)[0]):.2f}×", ""
    readings = sorted(METER.read(race.ours) for _ in range(9 if ours < 0.1 else 1))
    calls, share = readings[len(readings) // 2]
    if calls < 5 or share < 0.005:  # The function was traced, and runs inside the solver.
        return "", ""
    return f"{peer / (share * ours):.2f}×", f"{calls:,} / {METER.read(run)[0]:,}"


def compare(race: Race) -> str:
    """Return the race's row of a Markdown table."""
    race.ours()  # Kernels are compiled or loaded.
    ours = first_accurate(race, [race.ours], math.inf)[0]
    if ours == math.inf:
        return f"| {race.name} | **missed the target** | | | | | | |"
    results = {name: first_accurate(race, runs, ours) for name, runs in race.peers.items()}
    name, (peer, run) = min(results.items(), key=lambda result: result[1][0])
    memory = peak_megabytes(race.ours)
    if run is None:
        return f"| {race.name} | {duration(ours)} | none reached the target | | | | | {memory} |"
    memory += " / " + peak_megabytes(run)
    ours, peer = in_turns((race.ours, run), (ours, peer))
    cells = race.name, duration(ours), name, duration(peer), f"{peer / ours:.2f}×"
    return f"| {' | '.join((*cells, *limits(race, ours, peer, run), memory))} |"
