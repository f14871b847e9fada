"""How long a schedule keeps each wire busy, stage by stage.

A wire is anything that limits a rate. A message meets both ranks' ports, and then the uplinks of
the groups that it leaves and enters, or inside the finest group the pair's own link.

Elements are summed as whole numbers and divided by a rate once. So the figures do not depend on
the order of a sum, and ranks on different processors get the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from paceline.collectives import schedules
from paceline.collectives.links import Floats, Links, Uplinks
from paceline.collectives.phases import Integers, Traffic
from paceline.collectives.plan import Plan

_NOMINAL_LENGTH = 1 << 30
# Spans of stages that are compared at a time, so that the work stays in the processor's cache.
_SPANS = 32


@dataclass(frozen=True, eq=False)
class Load:
    """What a schedule demands of the links, for each byte of the tensor."""

    elapsed: Floats
    """Seconds that each wire (column) is busy in all stages before each stage (row).

    Wires that can never be the busiest are left out.
    """
    messages: int
    """Sent and received by the busiest rank, for each segment."""
    largest_message: float
    """As a fraction of the segment."""
    received: float
    """Bytes received by the rank that receives most."""

    @property
    def stages(self) -> int:
        return len(self.elapsed) - 1

    def busiest(self, starts: Integers, stops: Integers) -> Floats:
        """For each span of stages, the seconds of the wire that is busy longest in it."""
        blocks = (slice(at, at + _SPANS) for at in range(0, len(starts), _SPANS))
        return np.concatenate(
            [(self.elapsed[stops[at]] - self.elapsed[starts[at]]).max(axis=1) for at in blocks]
        )


@lru_cache(maxsize=16)
def load_of(links: Links, plan: Plan, src: int) -> Load:
    schedule = schedules.build(plan, links.size, _NOMINAL_LENGTH, src)
    largest = max(phase.largest_message() for phase in schedule)
    sent, received = zip(*(phase.traffic() for phase in schedule), strict=True)
    messages, arriving = np.zeros(links.size, np.int64), np.zeros(links.size, np.int64)
    for traffic in (*sent, *received):
        messages[traffic.ranks] += traffic.messages.sum(axis=1)
    for traffic in received:
        arriving[traffic.ranks] += traffic.elements.sum(axis=(0, 2))
    # A port is the uplink of a group of one.
    levels = [Uplinks(np.arange(links.size), np.array(links.ports)), *links.uplinks]
    wires = [_shared(level, side) for level in levels for side in (sent, received)]
    return Load(
        _elapsed([*wires, _routes(links, sent)]),
        int(messages.max()),
        largest / _NOMINAL_LENGTH,
        int(arriving.max()) / _NOMINAL_LENGTH,
    )


class _Wires(NamedTuple):
    """Some wires, and for each phase the loads that are put on them."""

    rates: Floats
    met: list[Integers]
    """The wire that each load is put on."""
    elements: list[Integers]
    """By stage and load."""


def _shared(level: Uplinks, phases: Sequence[Traffic]) -> _Wires:
    """The uplinks that more than one route may meet. `_routes` stands for the others."""
    homes, rates = level
    crossing = [homes[phase.ranks, np.newaxis] != homes[phase.peers] for phase in phases]
    routes = np.zeros(len(rates))
    for phase, crosses in zip(phases, crossing, strict=True):
        routes += np.bincount(homes[phase.ranks], crosses.sum(axis=1), len(rates))
    shared = routes > 1
    wires = _Wires(rates[shared], [], [])
    for (ranks, _, elements, _), crosses in zip(phases, crossing, strict=True):
        rows = shared[homes[ranks]]
        wires.met.append(shared.cumsum()[homes[ranks[rows]]] - 1)
        loads = elements.sum(axis=2, where=crosses) if rows.any() else elements[..., 0]
        wires.elements.append(loads.compress(rows, axis=1))
    return wires


def _routes(links: Links, phases: Sequence[Traffic]) -> _Wires:
    """Directions between two ranks, each as a wire as slow as the slowest that it meets."""
    kept = np.zeros((links.size, links.size), np.bool_)
    for phase in phases:
        kept[_limiting(links, phase)] = True
    routes, senders = np.flatnonzero(kept), np.asarray(kept.any(axis=1))
    wires = _Wires(links.bottlenecks.ravel()[routes], [], [])
    for phase in phases:
        rows = np.flatnonzero(senders[phase.ranks])
        pairs = phase.ranks[rows, np.newaxis] * links.size + _peers(phase)[rows]
        counted = kept.take(pairs.ravel())
        wires.met.append(routes.searchsorted(pairs.ravel()[counted]))
        loads = phase.elements.take(rows, axis=1).reshape(len(phase.elements), pairs.size)
        wires.elements.append(loads.compress(counted, axis=1))
    return wires


def _limiting(links: Links, phase: Traffic) -> tuple[Integers, Integers]:
    """Both ends of the routes that may be busier than any shared port.

    Where a rank sends to all, that is few of its routes or none.
    """
    ranks, peers, elements, messages = phase
    if peers.shape[1] <= 2:  # One peer at most, so the port may not be shared.
        rows, columns = np.nonzero(messages)
        return ranks[rows], _peers(phase)[rows, columns]
    carried = elements.sum(axis=0)
    port_seconds = carried.sum(axis=1) / np.take(links.ports, ranks)
    rows = np.flatnonzero(carried.max(axis=1) > links.slowest[ranks] * port_seconds)
    ranks, peers = ranks[rows], _peers(phase)[rows]
    rates = links.bottlenecks[ranks[:, np.newaxis], peers]
    places, columns = np.nonzero(carried[rows] > rates * port_seconds[rows, np.newaxis])
    return ranks[places], peers[places, columns]


def _peers(phase: Traffic) -> Integers:
    return np.broadcast_to(phase.peers, phase.messages.shape)


def _elapsed(kinds: Sequence[_Wires]) -> Floats:
    rates = np.concatenate([wires.rates for wires in kinds])
    elapsed = np.zeros((1 + sum(map(len, kinds[0].elements)), len(rates)))
    columns = np.cumsum([len(wires.rates) for wires in kinds])
    for wires, own in zip(kinds, np.hsplit(elapsed, columns[:-1]), strict=True):
        phases = zip(wires.met, wires.elements, strict=True)
        stages = ((met, loads) for met, elements in phases for loads in elements)
        for row, (met, loads) in enumerate(stages if own.size else ()):
            np.add(own[row], np.bincount(met, loads, len(wires.rates)), out=own[row + 1])
    elapsed /= rates * _NOMINAL_LENGTH
    return elapsed
