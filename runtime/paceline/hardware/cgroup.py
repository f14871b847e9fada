"""The limits of this process's container, and what the process holds."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

CGROUP = Path("/sys/fs/cgroup")
_PLENTY = 2.0**60
_FILES = ("memory.max", "memory/memory.limit_in_bytes")


def free_memory(sharers: int) -> float:
    """What this process may yet take of its part of the limit."""
    limit = cgroup_limit()
    return limit / sharers - resident().private if limit else _PLENTY


class Resident(NamedTuple):
    private: int
    files: int
    shared: int


def resident() -> Resident:
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    sizes = {row[0]: int(row[1]) * 1024 for row in rows if row[0].startswith("Rss")}
    return Resident(*(sizes.get(name, 0) for name in ("RssAnon:", "RssFile:", "RssShmem:")))


def cgroup_limit(root: Path = CGROUP) -> int | None:
    for name in _FILES:
        try:
            limit = int((root / name).read_text())
        except (OSError, ValueError):  # Not this version of cgroups, or "max".
            continue
        return limit if limit < 2**60 else None
    return None


def cpu_quota(root: Path = CGROUP, membership: Path = Path("/proc/self/cgroup")) -> float:
    """In cores: the least of this process's group and of those above it that it can see."""
    quotas = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if "cpu" in controllers.split(","):
            top, names = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            top, names = root, [] if controllers else ["cpu.max"]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if names else ():
            with contextlib.suppress(OSError, ValueError):  # Not mounted here, or "max".
                quota, period = " ".join((top / group / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period))
    return min(quota for quota in quotas if quota > 0)
