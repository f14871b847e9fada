"""What measured link rates say about the cluster: nodes, a good ring, and fair shard sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise
from statistics import median

Pair = tuple[int, int]
Groups = tuple[tuple[int, ...], ...]

# Rates this close are taken as equal: shard sizes that follow noise cost more than they gain.
_SAME = 1.3
# Ranks form a node when the links among them are this much faster than those that leave.
_NODE = 2.0


@dataclass(frozen=True)
class Links:
    rates: tuple[tuple[float, ...], ...]
    """Bytes a second each way between two ranks, while the other ranks talk in pairs too."""
    latency: float
    """Seconds to exchange a tiny message."""
    overhead: float
    """Seconds that each message of a pipeline costs, beside its bytes, when all ranks are busy."""

    @classmethod
    def assumed(cls, size: int) -> "Links":
        """Even links, for small tensors that are not worth a measurement."""
        rates = tuple(tuple(0.0 if i == j else 1e9 for j in range(size)) for i in range(size))
        return cls(rates, 1e-4, 5e-5)

    @classmethod
    def measured(
        cls, rates: Mapping[Pair, float], hosts: Sequence[object], latency: float, overhead: float
    ) -> "Links":
        """Even out noise, and infer the pairs that were not measured from those that were."""
        known = _levelled(rates)
        local = [rate for (a, b), rate in known.items() if hosts[a] == hosts[b]]
        fastest = max(known.values())
        local_rate = median(local) if local else fastest
        outward = [0.0] * len(hosts)
        for (a, b), rate in known.items():
            if hosts[a] != hosts[b]:
                outward[a], outward[b] = max(outward[a], rate), max(outward[b], rate)
        matrix = [[0.0] * len(hosts) for _ in hosts]
        for a, b in combinations(range(len(hosts)), 2):
            remote_rate = min(outward[a] or fastest, outward[b] or fastest)
            guess = local_rate if hosts[a] == hosts[b] else remote_rate
            matrix[a][b] = matrix[b][a] = known.get((a, b), guess)
        return cls(tuple(map(tuple, matrix)), latency, overhead)

    @property
    def size(self) -> int:
        return len(self.rates)

    def __str__(self) -> str:
        ports = " ".join(f"{port * 8e-6:.0f}" for port in self.ports)
        slowest = min(self.rates[a][b] for a, b in combinations(range(self.size), 2))
        return (
            f"best Mbit/s by rank {ports}, slowest pair {slowest * 8e-6:.0f} Mbit/s, "
            f"latency {self.latency * 1e6:.0f} us, {self.overhead * 1e6:.0f} us a message"
        )

    def differs_from(self, other: "Links") -> bool:
        pairs = combinations(range(self.size), 2)
        return any(not 1 / _SAME < self.rates[a][b] / other.rates[a][b] < _SAME for a, b in pairs)

    @cached_property
    def ports(self) -> list[float]:
        """Each rank's own limit, which is no less than its rate to any peer."""
        return [max(row) for row in self.rates]

    @cached_property
    def groupings(self) -> list[Groups]:
        """The ways to group ranks by their fast links, finest first: nodes, then racks."""
        levels = sorted({rate for row in self.rates for rate in row if rate}, reverse=True)
        found = (self._connected(fast) for fast, slow in pairwise(levels) if fast >= _NODE * slow)
        return [groups for groups in dict.fromkeys(found) if len(groups) > 1]

    def uplink(self, group: Sequence[int]) -> float:
        """A group's rate to the rest. Its ranks were measured together, so theirs add up."""
        others = sorted(set(range(self.size)) - set(group))
        each = median(max(self.rates[rank][other] for other in others) for rank in group)
        return each * min(len(group), len(others))

    @cached_property
    def ring(self) -> tuple[int, ...]:
        """An order whose neighbours have fast links: nearest neighbour first, then 2-opt."""
        order, left = [0], list(range(1, self.size))
        while left:
            order.append(max(left, key=self.rates[order[-1]].__getitem__))
            left.remove(order[-1])

        def slowness(*edges: Pair) -> float:
            return sum(self.rates[order[i]][order[j % self.size]] ** -2 for i, j in edges)

        improved = True
        while improved:
            improved = False
            for i, j in combinations(range(1, self.size), 2):
                if slowness((i - 1, j), (i, j + 1)) < 0.99 * slowness((i - 1, i), (j, j + 1)):
                    order[i : j + 1] = reversed(order[i : j + 1])
                    improved = True
        return tuple(order)

    def _connected(self, at_least: float) -> Groups:
        groups, left = [], list(range(self.size))
        while left:
            group = [left.pop(0)]
            for member in group:
                group += [rank for rank in left if self.rates[member][rank] >= at_least]
                left = [rank for rank in left if self.rates[member][rank] < at_least]
            groups.append(tuple(sorted(group)))
        return tuple(groups)


def fair_shares(rates: Sequence[float]) -> tuple[int, ...]:
    """Shard sizes with which owners on links of these rates finish soonest; the largest is 100.

    Among n, the owner of a fraction w moves 1 + (n - 2) w buffers each way. Links that would not
    keep up even with w = 0 get nothing, and the rest finish together.
    """
    n = len(rates)
    if n <= 2:
        return (100,) * n
    fastest = sorted(rates, reverse=True)
    seconds = min((n - 2 + owners) / sum(fastest[:owners]) for owners in range(1, n + 1))
    weights = [max(0.0, seconds * rate - 1) for rate in rates]
    return tuple(round(100 * weight / max(weights)) for weight in weights)


def pairings(size: int, limit: int) -> list[list[Pair]]:
    """Rounds of a tournament in which all pairs meet, thinned evenly to at most `limit`."""
    n = size + size % 2 - 1
    count = min(n, limit)
    rounds = []
    for r in (i * n // count for i in range(count)):
        pairs = [(r, n), *(((r + i) % n, (r - i) % n) for i in range(1, n // 2 + 1))]
        rounds.append([(min(pair), max(pair)) for pair in pairs if max(pair) < size])
    return rounds


def _levelled(rates: Mapping[Pair, float]) -> dict[Pair, float]:
    level = {rate: median(run) for run in _runs(rates.values()) for rate in run}
    return {pair: level[rate] for pair, rate in rates.items()}


def _runs(values: Iterable[float]) -> list[list[float]]:
    runs: list[list[float]] = []
    for value in sorted(values, reverse=True):
        if runs and value * _SAME > median(runs[-1]):
            runs[-1].append(value)
        else:
            runs.append([value])
    return runs
