"""Each algorithm as data: who sends which elements to whom, in which stage.

A stage's moves all read the buffers as they were before that stage. Every element of a sum is
either added up on one rank and copied, or added in the same order everywhere, so all ranks end
with the same bits.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.collectives.phases import Gather, Integers, Move, Phase, Relay, Returned
from paceline.collectives.plan import Plan

__all__ = ["Move", "Schedule", "build"]

Schedule = list[Phase]


def build(plan: Plan, size: int, length: int, src: int = 0) -> Schedule:
    """The phases that `plan` takes over `length` elements. `src` is a broadcast's source."""
    order = np.array(plan.order or range(size))
    shares = plan.shares or (1,) * (len(plan.groups) if plan.algorithm == "node-local" else size)
    match plan.algorithm:
        case "ring":
            return [_ring(order, _cuts(length, [1] * size))]
        case "doubling":
            return _folded(size, length, _doubling(_core(size), length))
        case "halving":
            return _folded(size, length, _halving(_core(size), length))
        case "node-local":
            return _node_local(plan.groups, shares, length)
        case "weighted":
            inward = _to_owners(size, order, np.arange(size), _cuts(length, shares))
            return [inward, Returned(inward)]
        case "weighted-ring":
            return _weighted_ring(order, shares, length)
        case "chain":
            return [_chain(np.roll(order, -order.tolist().index(src)), length)]
        case "direct":
            # The shares are the shards' lengths here, so they cut the buffer exactly.
            return [_to_owners(size, order, np.arange(size), _cuts(length, shares))]
        case "spread":
            return [Returned(_to_owners(size, order, np.arange(size), _cuts(length, shares)))]
        case "circle":
            return [_circle(order, _cuts(length, shares))]
    raise ValueError(f"{plan.algorithm!r} has no schedule")


def _cuts(length: int, shares: Sequence[int]) -> Integers:
    """Where parts in proportion to `shares` begin, and where the last one ends."""
    total = sum(shares)
    # In Python's integers, since the products can exceed 64 bits.
    return np.array([length * share // total for share in accumulate(shares, initial=0)])


def _to_owners(size: int, senders: Integers, owners: Integers, cuts: Integers) -> Gather:
    """Each of `senders` sends every shard to its owner. Give a row each for several lanes."""
    senders, owners, cuts = np.atleast_2d(senders, owners, cuts)
    return Gather(senders, owners, cuts[:, :-1], cuts[:, 1:], np.zeros(size, np.int64))


def _exchange(src: Integers, dst: Integers, start: Integers | int, stop: Integers | int) -> Relay:
    """One stage, in which each of `dst` adds what the same place in `src` sends."""
    shape = (1, len(src))
    return Relay(src, dst, np.broadcast_to(start, shape), np.broadcast_to(stop, shape), adding=1)


def _rotating(values: Integers, steps: int) -> Integers:
    """Row s holds `values` moved s + 1 places along the ring. The rows share their memory."""
    return sliding_window_view(np.tile(values, 3), len(values))[::-1][1 : steps + 1]


def _ring(order: Integers, cuts: Integers) -> Relay:
    """The rank at position i ends the first half with the sum of shard i."""
    half = len(order) - 1
    starts, stops = _rotating(cuts[:-1], 2 * half), _rotating(cuts[1:], 2 * half)
    return Relay(order, np.roll(order, -1), starts, stops, adding=half)


def _circle(order: Integers, cuts: Integers) -> Relay:
    """The second half of a ring, in which each rank starts with the shard of its own number."""
    hops, following = len(order) - 1, np.roll(order, -1)
    starts, stops = _rotating(cuts[following], hops), _rotating(cuts[following + 1], hops)
    return Relay(order, following, starts, stops, adding=0)


def _chain(order: Integers, length: int) -> Relay:
    """A ring in which one shard is the whole buffer, and which stops short of the source."""
    hops = len(order) - 1
    stops = _rotating(np.array([0] * hops + [length]), hops)[:, :hops]
    return Relay(order[:-1], order[1:], np.broadcast_to(0, stops.shape), stops, adding=0)


def _weighted_ring(order: Integers, shares: Sequence[int], length: int) -> Schedule:
    """Ranks with no share stay out of the ring, so their links carry the buffer only once."""
    owns = np.array([shares[rank] > 0 for rank in order])
    cuts = _cuts(length, [shares[rank] for rank in order[owns]])
    ring = _ring(order[owns], cuts)
    if owns.all():
        return [ring]
    inward = _to_owners(len(order), order[~owns], order[owns], cuts)
    return [inward, ring, Returned(inward)]


def _node_local(groups: Sequence[Sequence[int]], shares: Sequence[int], length: int) -> Schedule:
    """Sum inside each node, then between nodes, with every rank serving a part of the buffer."""
    members, sizes = np.concatenate(groups), np.array([len(group) for group in groups])
    homes = np.repeat(np.arange(len(groups)), sizes)[np.argsort(members)]
    lanes = int(sizes.max())
    delegates = members[sizes.cumsum() - sizes + np.arange(lanes)[:, np.newaxis] % sizes]
    parts = _cuts(length, [1] * lanes)
    starts, stops, _ = np.broadcast_arrays(parts[:-1, np.newaxis], parts[1:, np.newaxis], delegates)
    inside = Gather(
        np.broadcast_to(members, (lanes, len(members))), delegates, starts, stops, homes
    )

    widths = np.diff(parts).tolist()
    shards = {width: _cuts(width, shares) for width in set(widths)}
    cuts = parts[:-1, np.newaxis] + np.stack([shards[width] for width in widths])
    between = _to_owners(len(members), delegates, delegates, cuts)
    return [inside, between, Returned(between), Returned(inside)]


def _left_out(size: int) -> Integers:
    """The ranks beyond a power of two. Each hands its buffer to the one before."""
    extra = size - (1 << size.bit_length() - 1)
    return np.arange(1, 2 * extra, 2)


def _core(size: int) -> Integers:
    return np.delete(np.arange(size), _left_out(size))


def _folded(size: int, length: int, phases: Schedule) -> Schedule:
    left_out = _left_out(size)
    inward = _exchange(left_out, left_out - 1, 0, length)
    return [inward, *phases, Returned(inward)] if len(left_out) else phases


def _distances(count: int) -> list[int]:
    return [1 << bit for bit in range(count.bit_length() - 1)]


def _doubling(ranks: Integers, length: int) -> Schedule:
    places = np.arange(len(ranks))
    return [_exchange(ranks, ranks[places ^ far], 0, length) for far in _distances(len(ranks))]


def _halving(ranks: Integers, length: int) -> Schedule:
    """Neighbours, who most likely share a node, exchange the largest halves."""
    places = np.arange(len(ranks))
    starts, stops = np.zeros_like(places), np.full_like(places, length)
    halvings = []
    for far in _distances(len(ranks)):
        middles, upper = (starts + stops) // 2, places & far > 0
        starts, stops = np.where(upper, middles, starts), np.where(upper, stops, middles)
        halvings.append(_exchange(ranks[places ^ far], ranks, starts, stops))
    return [*halvings, *map(Returned, reversed(halvings))]
