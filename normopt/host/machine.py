"""What this machine, or the container on it, has to offer."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory() -> int:
    """In bytes: the machine's, or the container's if that is less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**36
    limits = [_numbers(group, "memory.max", "memory.limit_in_bytes") for group in _groups("memory")]
    return min([total, *(limit[0] for limit in limits if limit)])


def processors() -> int:
    """The cores that this process may run on, or as many as its CPU quota can keep busy if that is fewer."""
    total = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu")]
    return min([total, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, whose limits bind it too.

    A container may be told the host's path for its group, and find that group at the top.
    """
    try:
        lines = os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines()
    except OSError:
        lines = ["0::/"]
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):  # version 2 names none
            top, own = _CGROUPS / controller if controllers else _CGROUPS, Path(path.lstrip("/"))
            yield from (top / group for group in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The positive numbers in those of the files that are there. No limit is spelt "max" or -1."""
    words = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (group / name).read_bytes().split()
    return [int(word) for word in words if word.isdigit() and int(word)]
