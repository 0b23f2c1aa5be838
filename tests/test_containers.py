"""Limits on cores and memory, read from imitations of Linux's control groups."""

import math
import os

import numpy as np
import pytest

from osculate import minimize
from osculate.compiled import containers
from osculate.compiled.threads import core_count

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Control groups have POSIX paths.")

GB = 10**9
V2 = "30 25 0:26 {top} {root} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 {top} {root}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {top} {root}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 {top} {root}/memory rw master:9 - cgroup cgroup rw,memory\n"
    "34 25 0:30 / {root}/unified rw - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "5:cpuset:/\n4:memory:{0}\n3:cpu,cpuacct:{0}\n0::/\n"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Return a function that puts the process in a container, on 64 cores and 64 GB."""

    def enter(groups, mounts, files, top="/"):
        root = tmp_path / "control groups"
        (tmp_path / "cgroup").write_text(groups)
        escaped = str(root).replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(mounts.format(top=top, root=escaped))
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{content}\n")

    monkeypatch.setattr(containers, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 64, "SC_PHYS_PAGES": GB}.get)
    containers.cpu_quota.cache_clear(), containers.memory_limit.cache_clear()
    yield enter
    containers.cpu_quota.cache_clear(), containers.memory_limit.cache_clear()


@pytest.mark.parametrize(
    ("cpu", "memory", "expected"),
    [
        ("200000 100000", 2 * GB, (2, 2 * GB)),
        ("250000 100000", "max", (3, 64 * GB)),
        ("10000 100000", 100 * GB, (1, 64 * GB)),
        ("max 100000", GB, (64, GB)),
        ("9000000 100000", "", (64, 64 * GB)),
    ],
)
def test_version_2(container, cpu, memory, expected):
    container("0::/\n", V2, {"cpu.max": cpu, "memory.max": memory})
    assert (core_count(), containers.memory_limit()) == expected


def test_the_tightest_ancestor_binds(container):
    files = {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}
    files |= {"pod/memory.max": 4 * GB, "pod/job/memory.max": "max", "other/memory.max": GB}
    container("0::/pod/job\n", V2, files)
    assert (core_count(), containers.memory_limit()) == (3, 4 * GB)


@pytest.mark.parametrize(("top", "inner"), [("/", "docker/abc/"), ("/docker/abc", "")])
@pytest.mark.parametrize(
    ("quota", "memory", "expected"), [(75000, GB, (2, GB)), (-1, 2**63 - 4096, (64, 64 * GB))]
)
def test_version_1(container, top, inner, quota, memory, expected):
    files = {
        f"cpu,cpuacct/{inner}cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{inner}cpu.cfs_period_us": 50000,
        f"memory/{inner}memory.limit_in_bytes": memory,
    }
    container(V1_GROUPS.format("/docker/abc"), V1, files, top)
    assert (core_count(), containers.memory_limit()) == expected


def test_a_system_without_control_groups(container):
    assert (containers.cpu_quota(), core_count()) == (math.inf, 64)
    assert containers.memory_limit() == 64 * GB


def test_a_method_too_large_for_the_container_is_refused(container):
    container("0::/\n", V2, {"memory.max": GB // 2})
    with pytest.raises(MemoryError, match=r"may use 0\.5 GB"):
        minimize(lambda x: x @ x, np.ones(6000), method="bfgs")
