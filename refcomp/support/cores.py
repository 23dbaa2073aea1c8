"""How many cores this process can keep busy: those that it may run on, within its cgroups' CPU quotas."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """A quota of part of a core rounds up. Threads beyond it would only spend it sooner, and then all stall."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def _quotas() -> Iterator[int]:
    """The quota of the process's own group and of each above it. A container sees its group at the top."""
    for line in _read(MEMBERSHIPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            top, files = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(ValueError):  # the files are absent, or say "max"
                quota, period = map(int, " ".join(_read(top / folder / file) for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
