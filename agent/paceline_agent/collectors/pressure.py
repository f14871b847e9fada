"""Time in which some task was stalled, where the kernel keeps count."""

from collections.abc import Iterator
from pathlib import Path

from paceline_agent.collectors import Reading
from paceline_core.contract import node


def collect(proc: Path) -> Iterator[Reading]:
    for resource in ("cpu", "memory", "io"):
        try:
            some = (proc / "pressure" / resource).read_text().splitlines()[0]
        except OSError:  # built without it, or booted with psi=0
            continue
        yield Reading(node.PRESSURE, int(some.rpartition("=")[2]) / 1e6, {"resource": resource})
