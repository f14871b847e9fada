"""Each algorithm as data: who sends which elements to whom, in which stage.

A stage's moves all read the buffers as they were before that stage. Every element of a sum is
either added up on one rank and copied, or added in the same order everywhere, so all ranks end
with the same bits.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from paceline.collectives.plan import Plan

Span = tuple[int, int]


class Move(NamedTuple):
    src: int
    dst: int
    start: int
    stop: int
    add: bool
    """Whether `dst` adds the elements to its own, or replaces them."""


Stage = list[Move]
Schedule = list[Stage]


def build(plan: Plan, size: int, length: int, src: int = 0) -> Schedule:
    """The stages that `plan` takes over `length` elements. `src` is a broadcast's source."""
    order = plan.order or tuple(range(size))
    whole = (0, length)
    match plan.algorithm:
        case "ring":
            return _ring(order, split(whole, [1] * size))
        case "doubling":
            return _folded(size, whole, _doubling(_core(size), whole))
        case "halving":
            return _folded(size, whole, _halving(_core(size), whole))
        case "node-local":
            return _node_local(plan.groups, plan.shares or [1] * len(plan.groups), whole)
        case "weighted":
            inward = _to_owners(order, dict(enumerate(split(whole, plan.shares or [1] * size))))
            return [inward, _returned(inward)]
        case "weighted-ring":
            return _weighted_ring(order, plan.shares or [1] * size, whole)
        case "chain":
            first = order.index(src)
            return [[Move(a, b, *whole, False)] for a, b in pairwise(order[first:] + order[:first])]
        case "direct":
            # The shares are the shards' lengths here, so they cut the buffer exactly.
            return [_to_owners(order, dict(enumerate(split(whole, plan.shares or [1] * size))))]
    raise ValueError(f"{plan.algorithm!r} has no schedule")


def split(span: Span, shares: Sequence[int]) -> list[Span]:
    """Cut `span` into adjoining parts in proportion to `shares`."""
    start, stop = span
    total = sum(shares)
    return list(pairwise(start + (stop - start) * s // total for s in accumulate([0, *shares])))


def _to_owners(ranks: Iterable[int], shards: dict[int, Span]) -> Stage:
    """Each of `ranks` sends every shard to its owner, starting after itself to spread the load."""
    return [
        Move(src, owner, *shards[owner], True)
        for src in ranks
        for owner in [*(o for o in shards if o > src), *(o for o in shards if o < src)]
    ]


def _returned(stage: Stage) -> Stage:
    """Results go back the way that the summands came."""
    return [Move(move.dst, move.src, move.start, move.stop, False) for move in stage]


def _ring(order: Sequence[int], shards: Sequence[Span]) -> Schedule:
    """The rank at position i ends the first half with the sum of shard i."""
    n = len(order)
    return [
        [
            Move(order[i], order[(i + 1) % n], *shards[(i - step - 1) % n], step < n - 1)
            for i in range(n)
        ]
        for step in range(2 * (n - 1))
    ]


def _weighted_ring(order: Sequence[int], shares: Sequence[int], span: Span) -> Schedule:
    """Ranks with no share stay out of the ring, so their links carry the buffer only once."""
    owners = [rank for rank in order if shares[rank]]
    shards = split(span, [shares[rank] for rank in owners])
    outsiders = [rank for rank in order if not shares[rank]]
    inward = _to_owners(outsiders, dict(zip(owners, shards, strict=True)))
    ring = _ring(owners, shards)
    return [inward, *ring, _returned(inward)] if inward else ring


def _node_local(groups: Sequence[Sequence[int]], shares: Sequence[int], span: Span) -> Schedule:
    """Sum inside each node, then between nodes, with every rank serving a part of the buffer."""
    inside: Stage = []
    between: Stage = []
    for lane, part in enumerate(split(span, [1] * max(map(len, groups)))):
        delegates = [group[lane % len(group)] for group in groups]
        for group, delegate in zip(groups, delegates, strict=True):
            inside += _to_owners(group, {delegate: part})
        between += _to_owners(delegates, dict(zip(delegates, split(part, shares), strict=True)))
    return [inside, between, _returned(between), _returned(inside)]


def _core(size: int) -> list[int]:
    """The largest power of two of ranks. Each rank left out hands its buffer to the one before."""
    extra = size - (1 << size.bit_length() - 1)
    return [*range(0, 2 * extra, 2), *range(2 * extra, size)]


def _folded(size: int, span: Span, stages: Schedule) -> Schedule:
    left_out = sorted(set(range(size)) - set(_core(size)))
    inward = [Move(rank, rank - 1, *span, True) for rank in left_out]
    return [inward, *stages, _returned(inward)] if inward else stages


def _distances(count: int) -> list[int]:
    return [1 << bit for bit in range(count.bit_length() - 1)]


def _doubling(ranks: Sequence[int], span: Span) -> Schedule:
    return [
        [Move(rank, ranks[i ^ distance], *span, True) for i, rank in enumerate(ranks)]
        for distance in _distances(len(ranks))
    ]


def _halving(ranks: Sequence[int], span: Span) -> Schedule:
    """Neighbours, who most likely share a node, exchange the largest halves."""
    held = [span] * len(ranks)
    stages = []
    for distance in _distances(len(ranks)):
        held = [split(part, (1, 1))[bool(i & distance)] for i, part in enumerate(held)]
        stages.append(
            [Move(ranks[i ^ distance], rank, *held[i], True) for i, rank in enumerate(ranks)]
        )
    return [*stages, *map(_returned, reversed(stages))]
