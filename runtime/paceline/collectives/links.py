"""What measured link rates say about the cluster: nodes, a good ring, and fair shard sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]
Groups = tuple[tuple[int, ...], ...]
Floats = NDArray[np.float64]

# Rates this close are taken as equal: shard sizes that follow noise cost more than they gain.
_SAME = 1.3
# Ranks form a node when the links among them are this much faster than those that leave.
_NODE = 2.0


class Uplinks(NamedTuple):
    """The links that leave the groups of one grouping."""

    homes: NDArray[np.int64]
    """Each rank's group."""
    rates: Floats
    """Each group's rate to the rest."""


@dataclass(frozen=True)
class Links:
    """The rates between all ranks. Every rank holds the same record, and derives the same."""

    rates: tuple[tuple[float, ...], ...]
    """Bytes a second each way between two ranks, while the other ranks talk in pairs too."""
    latency: float
    """Seconds to exchange a tiny message."""
    overhead: float
    """Seconds that each message of a pipeline costs, beside its bytes, when all ranks are busy."""

    @classmethod
    @cache
    def assumed(cls, size: int) -> "Links":
        """Even links, for small tensors that are not worth a measurement."""
        return cls(_as_tuples(1e9 * (1 - np.eye(size))), 1e-4, 5e-5)

    @classmethod
    def measured(
        cls, rates: Mapping[Pair, float], hosts: Sequence[object], latency: float, overhead: float
    ) -> "Links":
        """Even out noise, and infer the pairs that were not measured from those that were."""
        a, b = np.array(list(rates)).T
        known = np.zeros((len(hosts), len(hosts)))
        known[a, b] = known[b, a] = _levelled(list(rates.values()))
        homes = np.array([hosts.index(host) for host in hosts])
        local, fastest = homes[:, np.newaxis] == homes, known.max()
        outward = known.max(axis=1, where=~local, initial=0)
        outward[outward == 0] = fastest
        guess = np.minimum.outer(outward, outward)
        guess[local] = median(known[local & (known > 0)].tolist() or [fastest])
        np.fill_diagonal(guess, 0)
        return cls(_as_tuples(np.where(known > 0, known, guess)), latency, overhead)

    @property
    def size(self) -> int:
        return len(self.rates)

    def __hash__(self) -> int:
        # Caches hash this record for every prediction, and all the rows may hold a million rates.
        return hash((self.rates[0], self.latency, self.overhead))

    def __str__(self) -> str:
        ports = " ".join(f"{port * 8e-6:.0f}" for port in self.ports)
        return (
            f"best Mbit/s by rank {ports}, slowest pair {self._pairs().min() * 8e-6:.0f} Mbit/s, "
            f"latency {self.latency * 1e6:.0f} us, {self.overhead * 1e6:.0f} us a message"
        )

    def differs_from(self, other: "Links") -> bool:
        ratios = self._pairs() / other._pairs()
        return not np.all((ratios > 1 / _SAME) & (ratios < _SAME))

    @cached_property
    def ports(self) -> list[float]:
        """Each rank's own limit, which is no less than its rate to any peer."""
        return [float(port) for port in self._matrix.max(axis=1)]

    @cached_property
    def groupings(self) -> list[Groups]:
        """The ways to group ranks by their fast links, finest first: nodes, then racks."""
        levels = np.unique(self._pairs())[::-1].tolist()
        found = (self._connected(fast) for fast, slow in pairwise(levels) if fast >= _NODE * slow)
        return [groups for groups in dict.fromkeys(found) if len(groups) > 1]

    @cached_property
    def uplinks(self) -> list[Uplinks]:
        """For each of `groupings`."""
        return [self._uplinks(groups) for groups in self.groupings]

    @cached_property
    def bottlenecks(self) -> Floats:
        """The rate from each rank (row) to each other, if nothing else were being sent."""
        between_groups = np.full_like(self._matrix, np.inf)
        for homes, rates in self.uplinks:
            slower = np.minimum.outer(rates[homes], rates[homes])
            apart = homes[:, np.newaxis] != homes
            np.minimum(between_groups, slower, out=between_groups, where=apart)
        rates = np.where(np.isfinite(between_groups), between_groups, self._matrix)
        return np.minimum(rates, np.minimum.outer(self.ports, self.ports), out=rates)

    @cached_property
    def slowest(self) -> Floats:
        """The least of each rank's `bottlenecks`."""
        others = ~np.eye(self.size, dtype=np.bool_)
        return np.asarray(self.bottlenecks.min(axis=1, where=others, initial=np.inf))

    @cached_property
    def ring(self) -> tuple[int, ...]:
        """An order whose neighbours have fast links: nearest neighbour first, then 2-opt."""
        order, left = [0], np.arange(self.size) > 0
        for _ in range(1, self.size):
            order.append(int(np.argmax(self._matrix[order[-1]] * left)))
            left[order[-1]] = False
        squares = np.square(self._matrix)
        slowness = np.reciprocal(squares, out=squares, where=squares > 0)
        tour = np.array([*order, 0])
        while _two_opt(tour, slowness):
            pass
        return tuple(tour[:-1].tolist())

    @cached_property
    def _matrix(self) -> Floats:
        return np.array(self.rates, np.float64)

    def _pairs(self) -> Floats:
        return self._matrix[np.tri(self.size, k=-1, dtype=np.bool_)]

    def _connected(self, at_least: float) -> Groups:
        groups, left = [], np.ones(self.size, np.bool_)
        while left.any():
            group = [int(left.argmax())]
            left[group] = False
            for member in group:
                joining = np.flatnonzero(left & (self._matrix[member] >= at_least))
                left[joining] = False
                group += joining.tolist()
            groups.append(tuple(sorted(group)))
        return tuple(groups)

    def _uplinks(self, groups: Groups) -> Uplinks:
        """A group's ranks were measured together, so their rates to the rest add up."""
        homes = np.empty(self.size, np.int64)
        for home, group in enumerate(groups):
            homes[list(group)] = home
        best = self._matrix.max(axis=1, where=homes[:, np.newaxis] != homes, initial=0).tolist()
        rates = [
            median(best[rank] for rank in group) * min(len(group), self.size - len(group))
            for group in groups
        ]
        return Uplinks(homes, np.array(rates))


def fair_shares(rates: Sequence[float]) -> tuple[int, ...]:
    """Shard sizes with which owners on links of these rates finish soonest; the largest is 100.

    Among n, the owner of a fraction w moves 1 + (n - 2) w buffers each way. Links that would not
    keep up even with w = 0 get nothing, and the rest finish together.
    """
    n = len(rates)
    if n <= 2:
        return (100,) * n
    fastest = accumulate(sorted(rates, reverse=True))
    seconds = min((n - 2 + owners) / total for owners, total in enumerate(fastest, start=1))
    weights = [max(0.0, seconds * rate - 1) for rate in rates]
    largest = max(weights)
    return tuple(round(100 * weight / largest) for weight in weights)


def pairings(size: int, limit: int) -> list[list[Pair]]:
    """Rounds of a tournament in which all pairs meet, thinned evenly to at most `limit`."""
    n = size + size % 2 - 1
    count = min(n, limit)
    rounds = []
    for r in (i * n // count for i in range(count)):
        pairs = [(r, n), *(((r + i) % n, (r - i) % n) for i in range(1, n // 2 + 1))]
        rounds.append([(min(pair), max(pair)) for pair in pairs if max(pair) < size])
    return rounds


def _two_opt(tour: NDArray[np.int64], slowness: Floats) -> bool:
    """Reverse each stretch of a closed tour where that gains a hundredth. Say whether any did."""
    improved = False
    edges = slowness[tour[:-1], tour[1:]]
    for i in range(1, len(edges)):
        j = i + 1
        while j < len(edges):
            rejoined = slowness[tour[i - 1]][tour[j:-1]] + slowness[tour[i]][tour[j + 1 :]]
            gains = rejoined < 0.99 * (edges[i - 1] + edges[j:])
            if not gains.any():
                break
            j += int(gains.argmax()) + 1
            tour[i:j] = tour[i:j][::-1]
            edges = slowness[tour[:-1], tour[1:]]
            improved = True
    return improved


def _levelled(rates: Sequence[float]) -> list[float]:
    """Replace each rate with the median of the run of like rates that it is in."""
    runs: list[list[float]] = []
    for rate in sorted(rates, reverse=True):
        if runs and rate * _SAME > _middle(runs[-1]):
            runs[-1].append(rate)
        else:
            runs.append([rate])
    levels = {rate: _middle(run) for run in runs for rate in run}
    return [levels[rate] for rate in rates]


def _middle(ordered: Sequence[float]) -> float:
    """The median of values that are in order."""
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _as_tuples(matrix: Floats) -> tuple[tuple[float, ...], ...]:
    """Equal rates share one float, which takes a quarter of the memory of one each."""
    levels = np.unique(matrix)
    shared = levels.astype(object)
    return tuple(tuple(shared[levels.searchsorted(row)].tolist()) for row in matrix)
