"""How busy the node's processors are."""

import os
from collections.abc import Iterator
from pathlib import Path

from paceline_agent.collectors import Reading, number
from paceline_core.contract import node

# The group of all pods, as the cgroupfs driver, the systemd driver and kind name it.
_PODS = ("kubepods", "kubepods.slice", "kubelet.slice/kubelet-kubepods.slice")


def collect(proc: Path, sys: Path) -> Iterator[Reading]:
    yield Reading(node.CPU_BUSY, busy_seconds(proc, sys))
    if (load := number(proc / "loadavg")) is not None:
        yield Reading(node.LOAD, load)
    if (throttled := _throttled_seconds(sys / "fs/cgroup")) is not None:
        yield Reading(node.CPU_THROTTLED, throttled)
    counts = sys.glob("devices/system/cpu/cpu[0-9]*/thermal_throttle/core_throttle_count")
    if events := [number(count) or 0 for count in counts]:
        yield Reading(node.CPU_THERMAL_EVENTS, sum(events))


def busy_seconds(proc: Path, sys: Path) -> float:
    """The root cgroup's count first: where nodes share a kernel, /proc/stat covers them all."""
    if (seconds := _usage(sys / "fs/cgroup", "")) is not None:
        return seconds
    return used_and_stolen(proc)[0]


def used_and_stolen(proc: Path) -> tuple[float, float]:
    """Seconds that the processors have run, and that a hypervisor has kept them waiting."""
    user, nice, system, _, _, irq, soft, steal = map(int, (proc / "stat").read_text().split()[1:9])
    tick = 1 / os.sysconf("SC_CLK_TCK")
    return (user + nice + system + irq + soft) * tick, steal * tick


def pod_seconds(sys: Path) -> float | None:
    """Processor time used by all pods together."""
    return next(filter(None, (_usage(sys / "fs/cgroup", group) for group in _PODS)), None)


def _usage(cgroups: Path, group: str) -> float | None:
    for hierarchy in ("cpuacct", "cpu,cpuacct"):
        if (nanoseconds := number(cgroups / hierarchy / group / "cpuacct.usage")) is not None:
            return nanoseconds / 1e9
    microseconds = _statistics(cgroups / group).get("usage_usec")
    return None if microseconds is None else microseconds / 1e6


def _throttled_seconds(cgroups: Path) -> float | None:
    for folder in (cgroups / top / pods for top in ("", "cpu", "cpu,cpuacct") for pods in _PODS):
        statistics = _statistics(folder)
        for key, per_second in (("throttled_usec", 1e6), ("throttled_time", 1e9)):
            if key in statistics:
                return statistics[key] / per_second
    return None


def _statistics(group: Path) -> dict[str, int]:
    try:
        lines = (group / "cpu.stat").read_text().splitlines()
    except OSError:
        return {}
    return {key: int(value) for key, value in map(str.split, lines)}
