"""Who holds what during one cycle: the gangs that run or leave, and the room kept for others.

Each start is booked in a ledger of its own, so no node is overbooked and no gang starts in part.
Room is counted once for each shape of gang, so a gang that cannot start costs a look-up.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from paceline_scheduler.model.records import (
    AnyTenant,
    Booking,
    DisruptionBudget,
    Gang,
    OrdinaryPod,
    RunningGang,
    Tenant,
)
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.gangs import is_simple, place_gang
from paceline_scheduler.placement.layouts import Layouts
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.room import Room, has_room
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.placement.sharding import holds, with_room_for_state
from paceline_scheduler.queue import progress, victims
from paceline_scheduler.queue.decisions import Decision, Eviction, Preempt, Start
from paceline_scheduler.queue.ordering import FairShares, Policy, known_length
from paceline_scheduler.queue.quotas import Devices, Quotas, devices_of, fastest
from paceline_scheduler.queue.shapes import Shapes
from paceline_scheduler.queue.snapshot import Snapshot
from paceline_scheduler.queue.team_shares import TeamShares
from paceline_scheduler.queue.victims import bookings_of

# So many gangs with roles or topology rules are examined for whether any room would serve them.
_EXAMINED = 16
# Lengths are predictions: a backfilled gang must look as if it ends well in time.
_BACKFILL_MARGIN = 1.2


@dataclass(frozen=True)
class _Reservation:
    """Room that is kept for a waiting gang, until the cycle ends."""

    bookings: tuple[Booking, ...]
    seconds: float
    """Until the room is expected to be free. At 0 it counts as its team's already."""


class Occupancy:
    """The cluster as the snapshot has it, changed by each of the cycle's decisions."""

    def __init__(self, snapshot: Snapshot, policy: Policy) -> None:
        self.ledger = Ledger(snapshot.nodes, snapshot.survey, snapshot.bookings)
        self.policy, self.now, self.cooldowns = policy, snapshot.now, snapshot.cooldowns
        staying = (gang for gang in snapshot.running if not gang.leaving)
        staying = (
            replace(g, protected=True) if self.cooldowns.is_pinned(g) else g for g in staying
        )
        self.running = [with_room_for_state(self.ledger, gang) for gang in staying]
        self.leaving = [
            *snapshot.terminating,
            *(booking for gang in snapshot.running if gang.leaving for booking in gang.bookings),
        ]
        self.ordinary = list(snapshot.ordinary)
        self.decisions: list[Decision] = []
        self.started: set[str] = set()
        self.awaited: dict[str, list[Tenant]] = {}
        """By waiting gang, the tenants of the room that is reserved for it."""
        self.disruptions: Counter[DisruptionBudget] = Counter()
        """The pods that this cycle has evicted, by each budget that covers them."""
        self.quotas = Quotas(self.ledger, snapshot.teams, snapshot.bookings)
        self.quotas.remove(self.leaving)
        self.layouts = Layouts(self.ledger)
        self._snapshot = snapshot
        self.shares = self.shares_under(self.quotas)
        self._lesser = sorted(snapshot.ordinary, key=lambda pod: pod.priority)
        self._emptied: dict[int, Ledger] = {}
        self._reservations: list[_Reservation] = []
        self._shapes = Shapes(snapshot.bookings)
        self._room: dict[Hashable, int] = {}
        """By shape, the most workers that may fit. Room only shrinks during a cycle."""
        self._nowhere: dict[Hashable, bool] = {}
        self._examined = 0

    @cached_property
    def idle_quotas(self) -> Quotas:
        """The quotas once every gang has ended. Ordinary pods still count."""
        snapshot = self._snapshot
        quotas = Quotas(self.ledger, snapshot.teams, snapshot.bookings)
        quotas.remove([*snapshot.terminating, *bookings_of(snapshot.running)])
        return quotas

    def running_of_team(self, gang: Gang) -> list[RunningGang]:
        """The gangs that hold devices of this one's team."""
        team = self.quotas.team(gang.namespace)
        return [g for g in self.running if g.demand.gpus and self.quotas.team(g.namespace) is team]

    @property
    def reserved_for_later(self) -> list[Booking]:
        """The room that is reserved as gangs end. Another cycle may reserve it for another gang."""
        return [booking for each in self._reservations if each.seconds for booking in each.bookings]

    @property
    def _not_in_use(self) -> list[Booking]:
        """The room that is being left, or is only reserved."""
        return [*self.leaving, *(b for each in self._reservations for b in each.bookings)]

    def shape(self, gang: Gang) -> Hashable:
        """Equal for gangs of which the same number of workers fit."""
        return self._shapes.of(gang)

    def shares_under(self, quotas: Quotas) -> FairShares:
        if quotas.teams:
            return TeamShares(quotas, list(self.running), self._snapshot.recently_borrowed)
        return FairShares(quotas.ledger, list(self.running))

    def fit(self, gang: Gang) -> Placement | None:
        if not self.quotas.teams:
            return self._fit_as_it_is(gang)
        return fastest(map(self._fit_as_it_is, self.quotas.within_limit(gang)))

    def fit_on(self, gang: Gang, nodes: Sequence[str]) -> Placement | None:
        """For workers that are alike, exactly these nodes: if they have room, within the limit."""
        ledger, counts = self.ledger, Counter(nodes)
        for version in self.quotas.within_limit(gang):
            usable = ledger.eligible(version)
            if version.min_size <= len(nodes) <= version.size and all(
                node in usable and usable[node].slots(gang.demand.footprint) >= count
                for node, count in counts.items()
            ):
                workers = {usable[node]: count for node, count in counts.items()}
                if holds(gang, workers):
                    prediction = StepPredictor(gang, ledger.survey).predict(workers)
                    return Placement(tuple(nodes), prediction)
        return None

    def held_out(self, gang: Gang) -> float:
        """The seconds since it first declined scattered room."""
        return self.now - self.cooldowns.holding_out.get(gang.name, self.now)

    def fits_soon(self, gang: Gang) -> bool:
        with self.ledger.without(self.leaving):
            return any(Room(self.ledger, each).enough for each in self.quotas.within_limit(gang))

    def crowds_out(self, bookings: Sequence[Booking], others: Sequence[Gang]) -> bool:
        """Whether `bookings` take the room that one of the others could have in the next cycle."""
        if not others:
            return False
        with self.ledger.without([*self.leaving, *self.reserved_for_later]):
            fitting = [gang for gang in others if Room(self.ledger, gang).enough]
            self.ledger.book(bookings)
            crowded = not all(Room(self.ledger, gang).enough for gang in fitting)
            self.ledger.release(bookings)
        return crowded

    def fits_nowhere(self, gang: Gang) -> bool:
        key = (self.shape(gang), gang.min_size, self._outranked(gang))
        if key not in self._nowhere:
            self._nowhere[key] = not has_room(self.emptied(gang), gang)
        return self._nowhere[key]

    def cannot_bind(self, gang: Gang) -> bool:
        """There would be room, but the gang's rules forbid it whatever else ends."""
        if is_simple(self.ledger, gang) or self._examined >= _EXAMINED:
            return False
        self._examined += 1
        pods = victims.preemptable(self.ledger, gang, self.ordinary)
        with self.ledger.without(self._not_in_use):
            return not victims.could_fit(self.ledger, gang, [*self.running, *pods])

    def emptied(self, gang: Gang) -> Ledger:
        """The cluster without any gang, and without the pods that this one could preempt."""
        count = self._outranked(gang)
        if count not in self._emptied:
            self._emptied[count] = ledger = self.ledger.copy()
            still_there = set(self.ordinary)
            lesser = (pod for pod in self._lesser[:count] if pod in still_there)
            ledger.release([*bookings_of([*self.running, *lesser]), *self._not_in_use])
        return self._emptied[count]

    def fewest_victims(self, gang: Gang, candidates: Sequence[AnyTenant]) -> list[AnyTenant] | None:
        """The candidates that must go beside what is leaving, as far as their budgets allow."""
        allowed = victims.within_budgets(self.ledger, gang, candidates, self.disruptions)
        with self.ledger.without(self.leaving):
            return victims.fewest(self.ledger, gang, allowed)

    def start(self, gang: Gang, placement: Placement) -> None:
        # Those behind it in this cycle may wait for it to end, but not evict it.
        running = gang.running(self._take(gang, placement), self.now)
        self.running.append(replace(running, protected=True))
        self.decisions.append(Start(gang, placement))

    def complete(
        self, gang: RunningGang, placement: Placement, succeeding: tuple[int, ...] = ()
    ) -> None:
        """Start the workers that a running gang lacks."""
        whole = replace(gang, bookings=gang.bookings + self._take(gang, placement), protected=True)
        self.running[self.running.index(gang)] = whole
        self.decisions.append(Start(gang, placement, succeeding))

    def evict(self, eviction: Eviction) -> None:
        victim: Tenant
        if isinstance(eviction, Preempt):
            self.ordinary.remove(victim := eviction.pod)
        elif eviction.only:
            self.running[self.running.index(eviction.gang)] = eviction.gang.without(eviction.only)
            victim = replace(eviction.gang, bookings=eviction.only)
        else:
            self.running.remove(victim := eviction.gang)
            if eviction.kept:
                self.keep(eviction.kept, 0)
        self.disruptions.update(victim.budgets)
        self.leaving.extend(victim.bookings)
        self.quotas.remove(victim.bookings)
        self.decisions.append(eviction)

    def keep(self, bookings: tuple[Booking, ...], seconds: float) -> None:
        self._reservations.append(_Reservation(bookings, seconds))
        self._book(bookings)
        if not seconds:
            self.quotas.add(bookings)

    def reserve(self, gang: Gang, ending: Sequence[Tenant], seconds: float) -> None:
        with self.ledger.without([*self.leaving, *bookings_of(ending)]):
            placement = self.quotas.place(gang.smallest())
        if placement:
            self.keep(placement.bookings(gang), seconds)
            nodes = set(placement.nodes)
            self.awaited[gang.name] = [t for t in ending if any(n in nodes for n, _ in t.bookings)]

    def may_reserve(self, gang: Gang) -> bool:
        """One gang waits in this way for each set of nodes: more would only idle them."""
        usable = self.ledger.usable(gang)
        return not any(booking.node in usable for booking in self.reserved_for_later)

    def reserve_as_gangs_end(self, gang: Gang, pods: Sequence[OrdinaryPod]) -> bool:
        """`pods` never end, but can be preempted once the rest of the room is free."""
        ledger = self.ledger
        ends: dict[Tenant, float] = {g: progress.seconds_left(ledger, g) for g in self.running}
        by_end = sorted(self.running, key=lambda g: (ends[g], g.released_at, g.name))
        tenants: list[Tenant] = [*pods, *by_end]
        with ledger.without(self.leaving):
            ending = victims.first_that_suffice(ledger, gang, tenants)
        if ending:
            self.reserve(gang, ending, max(ends.get(ending[-1], 0), 1))
        return bool(ending)

    def stop_lending(self) -> None:
        """Let no gang backfill the room that is reserved so far."""
        self._reservations = [
            replace(r, seconds=math.inf) if r.seconds else r for r in self._reservations
        ]

    def devices_needed(self, versions: Iterable[Gang]) -> Devices:
        """The fewest devices on which one of a gang's versions starts, once all others end."""
        least = (each.smallest() for each in versions if not self.fits_nowhere(each))
        for gang in least:
            if placement := place_gang(self.emptied(gang), gang):
                return devices_of(self.ledger, placement.bookings(gang))
        return Devices()

    def drop_reservations(self) -> None:
        self.quotas.reserved_guarantee.clear()
        self.quotas.reserved_limit.clear()
        for each in self._reservations:
            self.ledger.release(each.bookings)
            self.quotas.remove(() if each.seconds else each.bookings)
        self._reservations.clear()

    def _take(self, gang: Gang, placement: Placement) -> tuple[Booking, ...]:
        self._book(bookings := placement.bookings(gang))
        self.quotas.add(bookings)
        self.shares.add(gang.namespace, bookings)
        self.started.add(gang.name)
        return bookings

    def _book(self, bookings: Sequence[Booking]) -> None:
        self.ledger.book(bookings)
        self._shapes.add(bookings)

    def _fit_as_it_is(self, gang: Gang) -> Placement | None:
        if not self._room or self._room.get(self.shape(gang), math.inf) >= gang.min_size:
            if placement := place_gang(self.ledger, gang):
                return placement
            self._room[self.shape(gang)] = Room(self.ledger, gang).workers
        return self._backfill(gang)

    def _backfill(self, gang: Gang) -> Placement | None:
        """Use reserved room, if the gang will be gone before it is needed."""
        if (left := known_length(gang)) == math.inf:
            return None
        lendable = [r for r in self._reservations if left * _BACKFILL_MARGIN < r.seconds < math.inf]
        if not lendable:
            return None
        key = (self.shape(gang), len(lendable), len(self._reservations))
        if self._room.get(key, gang.min_size) < gang.min_size:
            return None
        with self.ledger.without(booking for each in lendable for booking in each.bookings):
            self._room[key] = Room(self.ledger, gang).workers
            placement = place_gang(self.ledger, gang)
        if placement is None:
            return None
        seconds = progress.seconds_at(gang, placement.prediction.step) + self.policy.restart_seconds
        in_time = seconds * _BACKFILL_MARGIN < min(each.seconds for each in lendable)
        return placement if in_time else None

    def _outranked(self, gang: Gang) -> int:
        if not (self._lesser and gang.may_preempt):
            return 0
        return bisect_left(self._lesser, gang.priority, key=lambda pod: pod.priority)
