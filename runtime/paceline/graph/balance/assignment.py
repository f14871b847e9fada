"""Dealing a step's groups to workers so that the last finishes soonest.

Every rank runs this on the same numbers and must get the same answer on any processor, so it uses
only plain arithmetic in a fixed order, and breaks ties by rank.
"""

from collections import Counter
from collections.abc import Sequence

from paceline.balance.rates import Terms
from paceline.graph.balance.costs import SnapshotSize, Window

Assignment = list[list[int]]
"""For each worker, its groups by their place in the step."""

_TRIES = 400
"""The most exchanges looked at in a step, which keeps planning near a millisecond."""


class _Worker:
    def __init__(
        self, windows: Sequence[Window], sizes: Sequence[SnapshotSize], rates: Terms
    ) -> None:
        self._windows = windows
        used = {s: sizes[s] for window in windows for s in window}
        each = {s: rates[0] + rates[1] * n + rates[2] * e for s, (n, e) in used.items()}
        self._once = {s: rates[3] + rates[4] * n + rates[5] * e for s, (n, e) in used.items()}
        self._each = [0.0] * len(windows)
        for group, window in enumerate(windows):
            for snapshot in window:  # `sum` rounds differently from one Python to the next.
                self._each[group] += each[snapshot]
        self.clear()

    def clear(self) -> None:
        self.groups: list[int] = []
        self.seconds = 0.0
        self._uses: Counter[int] = Counter()

    def after(self, add: int | None, drop: int | None = None) -> float:
        """When the worker would finish with one group more, one fewer, or both."""
        seconds, added = self.seconds, () if add is None else self._windows[add]
        if add is not None:
            seconds += self._each[add]
            for snapshot in added:
                if not self._uses.get(snapshot):
                    seconds += self._once[snapshot]
        if drop is not None:
            seconds -= self._each[drop]
            for snapshot in self._windows[drop]:
                if self._uses[snapshot] == 1 and snapshot not in added:
                    seconds -= self._once[snapshot]
        return seconds

    def change(self, add: int | None, drop: int | None = None) -> None:
        self.seconds = self.after(add, drop)
        if add is not None:
            self.groups.append(add)
            self._uses.update(self._windows[add])
        if drop is not None:
            self.groups.remove(drop)
            self._uses.subtract(self._windows[drop])


def assign(
    windows: Sequence[Window], sizes: Sequence[SnapshotSize], rates: Sequence[Terms]
) -> Assignment:
    """`windows` are in order of time, and `rates` has an entry for each worker.

    Two plans are drawn up. The better one is then improved by exchanges with the last to finish.
    """
    if len(rates) == 1:
        return [list(range(len(windows)))]
    workers = [_Worker(windows, sizes, own) for own in rates]
    _costliest_first(workers, len(windows))
    greedy, limit = [worker.groups for worker in workers], max(w.seconds for w in workers)
    if not _in_runs(workers, len(windows), limit):
        for worker, groups in zip(workers, greedy, strict=True):
            worker.clear()
            for group in groups:
                worker.change(group)
    _exchange(workers)
    return [sorted(worker.groups) for worker in workers]


def _costliest_first(workers: Sequence[_Worker], count: int) -> None:
    """Give the costliest group to whoever would finish it first."""
    costs = [max(worker.after(group) for worker in workers) for group in range(count)]
    for group in sorted(range(count), key=lambda group: -costs[group]):
        min(workers, key=lambda worker: worker.after(group)).change(group)


def _in_runs(workers: Sequence[_Worker], count: int, limit: float) -> bool:
    """Try to beat `limit` with runs of neighbouring windows, which share the most."""
    low, high = 0.0, limit * 0.999
    if not _fill(workers, count, high):
        return False
    for _ in range(7):
        middle = (low + high) / 2
        low, high = (low, middle) if _fill(workers, count, middle) else (middle, high)
    return _fill(workers, count, high)


def _fill(workers: Sequence[_Worker], count: int, limit: float) -> bool:
    group = 0
    for worker in workers:
        worker.clear()
        while group < count and worker.after(group) <= limit:
            worker.change(group)
            group += 1
    return group == count


def _exchange(workers: Sequence[_Worker]) -> None:
    tries = _TRIES
    while tries > 0:
        last = max(workers, key=lambda worker: worker.seconds)
        best, move = last.seconds * 0.995, None
        for other in sorted(workers, key=lambda worker: worker.seconds):
            for give in last.groups if other is not last else ():
                if tries <= 0:
                    break
                for take in (None, *other.groups):
                    tries -= 1
                    mine = last.after(take, give)
                    if mine < best and (theirs := other.after(give, take)) < best:
                        best, move = max(mine, theirs), (other, give, take)
        if move is None:
            return
        other, give, take = move
        last.change(take, give)
        other.change(give, take)


def regroup(batches: Sequence[Sequence[int]], costs: Sequence[float]) -> list[list[int]]:
    """The same groups in batches of the same sizes, each batch with groups of similar cost.

    No group then towers over its step. Batches take the places of the old ones in order of mean
    cost, so a shuffled epoch does not run from cheap to costly.
    """
    pool = sorted((group for batch in batches for group in batch), key=lambda g: (costs[g], g))
    means = [sum(costs[group] for group in batch) / len(batch) for batch in batches]
    regrouped: list[list[int]] = [[] for _ in batches]
    for place in sorted(range(len(batches)), key=means.__getitem__):
        size = len(batches[place])
        regrouped[place], pool = pool[:size], pool[size:]
    return regrouped
