"""How much memory the node has, and how much a new process could get."""

from collections.abc import Iterator
from pathlib import Path

from paceline_agent.collectors import Reading
from paceline_core.contract import node


def collect(proc: Path) -> Iterator[Reading]:
    rows = (line.split() for line in (proc / "meminfo").read_text().splitlines())
    kibibytes = {row[0]: int(row[1]) for row in rows}
    yield Reading(node.MEMORY_TOTAL, kibibytes["MemTotal:"] * 1024)
    yield Reading(node.MEMORY_FREE, kibibytes["MemAvailable:"] * 1024)
