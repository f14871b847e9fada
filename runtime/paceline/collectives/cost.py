"""Predicts what a plan costs on measured links, to choose the few that are worth timing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from paceline.collectives.links import Links, fair_shares
from paceline.collectives.load import Load, load_of
from paceline.collectives.plan import (
    ALGORITHMS,
    KIB,
    LIBRARY,
    LIBRARY_ALGORITHMS,
    MIB,
    Operation,
    Plan,
)

_SEGMENTS = [64 * KIB << shift for shift in range(11)]
_DEPTH = 2
_ALONG_THE_RING = "ring", "chain", "circle"
# A plan predicted to be this much slower than the best is not worth even one trial.
_HOPELESS = 1.3
_CHALLENGERS = 3
# A smaller gain than this may be only the error of the links' measurement.
_CLEAR_GAIN = 0.9
# Plans may use scratch memory up to the tensor's size, or up to this for small tensors.
_SMALL_SCRATCH = 4 * MIB
# What the libraries' own calls are taken to resemble.
_STAND_IN: dict[Operation, str] = {
    "all_reduce": "ring",
    "broadcast": "chain",
    "reduce_scatter": "direct",
    "all_gather": "circle",
}


@dataclass(frozen=True)
class CostModel:
    """Predictions for one call. Every rank makes the same, so they need no exchange to agree."""

    links: Links
    operation: Operation
    nbytes: int
    src: int = 0
    _predicted: dict[Plan, float] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def seconds(self, plan: Plan) -> float:
        """The pipeline's ticks, each as long as its busiest wire, plus the cost of the messages."""
        if plan not in self._predicted:
            self._predicted[plan] = self._predict(plan)
        return self._predicted[plan]

    def scratch_bytes(self, plan: Plan) -> float:
        """An upper bound on the memory that `plan` needs beside the tensor."""
        if plan.algorithm in (*LIBRARY_ALGORITHMS, "chain"):
            return 0.0
        count = self._segment_count(plan)
        return self._load(plan).received * self.nbytes * min(1, (2 * plan.depth + 1) / count)

    def best_of_each(self) -> list[Plan]:
        """Every algorithm that applies, with the layout and segment size predicted best."""
        return [self._best(self._segmentations(plan)) for plan in self._layouts()]

    def shortlist(self, *, blocking: bool, nonblocking: bool) -> list[Plan]:
        """The library's own call, then its most promising challengers.

        The flags say which of the library's two calls may be used.
        """
        own = LIBRARY if blocking else Plan("nonblocking")
        plans = sorted(filter(self._fits, self.best_of_each()), key=self.seconds)
        ours = [plan for plan in plans if plan.algorithm not in LIBRARY_ALGORITHMS]
        # The library's own cost is a guess, so it rules out none of ours.
        limit = _HOPELESS * self.seconds((ours or plans)[0])
        chosen = [plan for plan in ours if self.seconds(plan) <= limit][:_CHALLENGERS]
        if all(plan.shares or plan.groups for plan in chosen):
            # In case the measurement was wrong, one challenger does not depend on it.
            chosen += [plan for plan in ours if not (plan.shares or plan.groups)][:1]
        chosen += [
            plan
            for plan in plans
            if (plan.algorithm == "segmented" and plan.segment_bytes)
            or (plan.algorithm == "nonblocking" and blocking and nonblocking)
            if self.seconds(plan) <= limit
        ]
        return [own, *chosen]

    def beats_a_ring(self, plans: list[Plan]) -> bool:
        """Whether any is predicted to be clearly faster than a ring in the ranks' order."""
        return min(map(self.seconds, plans)) < _CLEAR_GAIN * self.seconds(LIBRARY)

    def neighbours(self, plan: Plan, eager_bytes: int = 0) -> list[Plan]:
        """The other segment sizes and depths to try, once `plan`'s algorithm has won.

        Messages of up to `eager_bytes` need no handshake, a gain that the model does not see.
        """
        if plan.algorithm in ("library", "nonblocking"):
            return []
        segment, depth = plan.segment_bytes or self.nbytes, plan.depth
        eager = int(eager_bytes / self._load(plan).largest_message) // KIB * KIB
        near = [
            *(replace(plan, segment_bytes=size) for size in (segment // 2, segment * 2, eager)),
            *(replace(plan, depth=other) for other in (depth // 2, depth * 2)),
        ]
        return [
            other
            for other in dict.fromkeys(near)
            if other != plan
            and other.depth
            and _SEGMENTS[0] // 2 <= other.segment_bytes < self.nbytes
            and min(other.depth, depth) < self._segment_count(other)
            and self._fits(other)
            and self.seconds(other) <= _HOPELESS * self.seconds(plan)
        ]

    def _predict(self, plan: Plan) -> float:
        load, count = self._load(plan), self._segment_count(plan)
        latency = self.links.latency
        if plan.algorithm in LIBRARY_ALGORITHMS:
            return float(self.nbytes * load.elapsed[-1].max() + latency * (load.stages + count))
        # Stage s is at work from tick s * depth for `count` ticks, as in `program`.
        begins = np.arange(load.stages) * plan.depth
        ticks = np.unique([begins, begins + count])
        begun = np.searchsorted(begins, ticks[:-1], side="right")
        ended = np.searchsorted(begins + count, ticks[:-1], side="right")
        busiest = load.busiest(ended, begun)
        # A dot product would round differently on different processors.
        transfer = math.fsum(np.diff(ticks) * busiest) * self.nbytes / count
        # The tick's worth of data that is in flight delays handshakes and is added up last.
        transfer += float(busiest.max()) * self.nbytes / count
        posting = self._posting_seconds(plan)
        # Posting overlaps transfers, but not quite: it takes the cores that also copy the bytes.
        return max(transfer, posting) + min(transfer, posting) / 4 + latency * load.stages / 2

    def _posting_seconds(self, plan: Plan) -> float:
        return self.links.overhead * self._load(plan).messages * self._segment_count(plan)

    def _best(self, plans: list[Plan]) -> Plan:
        plans = list(filter(self._fits, plans)) or plans
        if len(plans) == 1:
            return plans[0]
        # Among many ranks, posting alone rules out most segment sizes, and is quick to predict.
        ceiling = self.seconds(min(plans, key=self._posting_seconds))
        return min((p for p in plans if self._posting_seconds(p) <= ceiling), key=self.seconds)

    def _layouts(self) -> Iterator[Plan]:
        links = self.links
        order = links.ring if list(links.ring) != sorted(links.ring) else ()
        shares = _unless_equal(fair_shares(links.ports))
        for algorithm in ALGORITHMS[self.operation]:
            if algorithm == "node-local":
                for groups, uplinks in zip(links.groupings, links.uplinks, strict=True):
                    by_group = _unless_equal(fair_shares(uplinks.rates.tolist()))
                    yield Plan(algorithm, groups=groups, shares=by_group)
            elif algorithm == "weighted":
                yield Plan(algorithm, shares=shares)
            elif algorithm == "weighted-ring":
                if shares:
                    yield Plan(algorithm, order=order, shares=shares)
            else:
                yield Plan(algorithm, order=order if algorithm in _ALONG_THE_RING else ())

    def _segmentations(self, plan: Plan) -> list[Plan]:
        if plan.algorithm in ("library", "nonblocking"):
            return [plan]
        if plan.algorithm == "segmented":
            # The gain lies inside the library, where the model cannot see; timings refine this.
            segment = max(256 * KIB, 1 << (self.nbytes // 64).bit_length())
            fits = segment < self.nbytes
            return [replace(plan, segment_bytes=segment, depth=4) if fits else plan]
        sizes = [size for size in _SEGMENTS if size < self.nbytes]
        return [plan, *(replace(plan, segment_bytes=size, depth=_DEPTH) for size in sizes)]

    def _fits(self, plan: Plan) -> bool:
        return self.scratch_bytes(plan) <= max(self.nbytes, _SMALL_SCRATCH)

    def _segment_count(self, plan: Plan) -> int:
        return -(-self.nbytes // plan.segment_bytes) if plan.segment_bytes else 1

    def _load(self, plan: Plan) -> Load:
        if plan.algorithm in LIBRARY_ALGORITHMS:
            plan = Plan(_STAND_IN[self.operation])
        return load_of(self.links, replace(plan, segment_bytes=0, depth=1), self.src)


def _unless_equal(shares: tuple[int, ...]) -> tuple[int, ...]:
    return shares if len(set(shares)) > 1 else ()
