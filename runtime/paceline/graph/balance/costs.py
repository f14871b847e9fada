"""What a snapshot costs on one device: `c0 + c1 * nodes + c2 * edges`, fitted as it trains.

There are two such lines. One is paid by every window that holds the snapshot. The other is paid
once by a worker in a step, for the work that its windows share.
"""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.balance.rates import Terms


class SnapshotSize(NamedTuple):
    nodes: int
    edges: int


Window = tuple[int, ...]
"""Snapshots, by their place in a list of sizes."""

GUESS: Terms = (2e-4, 2e-6, 2e-7) * 2
"""The seconds for snapshots, nodes and edges over all uses, then over first uses."""


def terms(
    windows: Sequence[Window], sizes: Sequence[SnapshotSize], *, sharing: bool
) -> list[Terms]:
    """Of each window, for a worker that runs them in this order."""
    seen: set[int] = set()
    found: list[Terms] = []
    for window in windows:
        new = set(window) - seen if sharing else set()
        seen |= new
        found.append((*_totals(window, sizes), *_totals(tuple(new), sizes)))
    return found


def _totals(window: Window, sizes: Sequence[SnapshotSize]) -> tuple[int, int, int]:
    return len(window), sum(sizes[s].nodes for s in window), sum(sizes[s].edges for s in window)
