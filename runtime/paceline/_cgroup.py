"""The memory limit of this process's container."""

from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
_FILES = ("memory.max", "memory/memory.limit_in_bytes")


def cgroup_limit(root: Path = CGROUP) -> int | None:
    for name in _FILES:
        try:
            limit = int((root / name).read_text())
        except (OSError, ValueError):  # Not this version of cgroups, or "max".
            continue
        return limit if limit < 2**60 else None
    return None
