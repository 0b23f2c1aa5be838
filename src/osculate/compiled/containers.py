"""The limits on processors and memory that Linux control groups (cgroups) put on this process."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

PROCESS = Path("/proc/self")
ASSUMED_MEMORY = 32e9  # Bytes, where the system has no `sysconf` to ask, as on Windows.


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of its ancestors, whose limits bind it too."""
    try:
        memberships, mounts = (
            os.fsdecode((PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    # The formats are in cgroups(7) and proc_pid_mountinfo(5). Version 2 lists no controllers.
    for controllers, group in re.findall(r"^\d+:([^:]*):(.*)$", memberships, re.MULTILINE):
        for top, place, version, options in re.findall(
            r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$", mounts, re.MULTILINE
        ):
            listed = controller in controllers.split(",") and controller in options.split(",")
            if listed or (version == "2" and not controllers):
                # A container often mounts only its own part of the hierarchy.
                path, root = Path(group), _unescaped(top)
                inner = path.relative_to(root) if path.is_relative_to(root) else Path()
                yield from (_unescaped(place) / part for part in (inner, *inner.parents))


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))


def _limits(group: Path, *names: str) -> list[int]:
    """Return the numbers in these files, or none if they set no limit: "max", or -1."""
    with suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (group / name).read_text().split()]
        if min(numbers) > 0:
            return numbers
    return []


@cache
def cpu_quota() -> float:
    """Return how many cores' worth of time the process may use, or infinity."""
    pairs = (
        _limits(group, "cpu.max") or _limits(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in _groups("cpu")
    )
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2), default=math.inf)


@cache
def memory_limit() -> float:
    """Return the bytes of memory in the machine, or in the container if it has fewer."""
    posix = hasattr(os, "sysconf")
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if posix else ASSUMED_MEMORY]
    for group in _groups("memory"):
        limits += _limits(group, "memory.max") or _limits(group, "memory.limit_in_bytes")
    return min(limits)
