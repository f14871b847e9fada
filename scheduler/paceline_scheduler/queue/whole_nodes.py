"""The search for fewer nodes for a scattered gang: by moving smaller gangs, or as gangs end."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from paceline_scheduler.model.records import Booking, Gang, RunningGang
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.gangs import is_simple
from paceline_scheduler.placement.layouts import Layout
from paceline_scheduler.placement.ledger import Host
from paceline_scheduler.placement.search import TIE, Placement
from paceline_scheduler.queue import progress, victims
from paceline_scheduler.queue.decisions import MOVED, Evict
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.victims import bookings_of

# Each try places every gang that is in the way.
_TRIES = 3
_WHY = "to other nodes that are as fast, so that a larger gang gets whole ones"


class Repacking(NamedTuple):
    placement: Placement
    evictions: list[Evict]
    """Each keeps the room that its gang moves to."""


class Vacancy(NamedTuple):
    placement: Placement
    seconds: float
    """Until it is expected to be free."""


class _Claim(NamedTuple):
    placement: Placement
    tenants: list[RunningGang]


class Scattered:
    """A gang that is, or would be, on these nodes at this step. `layouts` would be clearly faster.

    The searches expect that its own pods are not booked.
    """

    def __init__(self, occupancy: Occupancy, gang: Gang, nodes: Sequence[str], step: float) -> None:
        self._occupancy, self._ledger = occupancy, occupancy.ledger
        self._gang, self._step = gang, step
        self.layouts: dict[str, Layout] = {}
        hosts = {self._ledger.hosts[node] for node in nodes}
        fixed = gang.demand.gpus and gang.steps_left and gang.min_size == gang.size
        if len(hosts) > 1 and fixed and is_simple(self._ledger, gang):
            cost = StepPredictor(gang, self._ledger.survey)
            models = cost.models(hosts)
            self.layouts = {
                model: layout
                for model, layout in occupancy.layouts.of(gang).items()
                if model in models
                and len(layout.workers) < len(hosts)
                and self._pays(model, cost.predict(layout.workers).step, 0)
            }

    def by_moving(self, *, others: bool) -> Repacking | None:
        """The gangs that are moved lose a restart, and neither their room nor any speed.

        Without `others`, only the room that is free or being left counts.
        """
        occupancy, movable = self._occupancy, self._movable() if others else []
        own = self._gang.unsaved_seconds if isinstance(self._gang, RunningGang) else 0
        with self._ledger.without(occupancy.leaving):
            for model, (placement, tenants) in self._claims(movable, len):
                lost = sum(occupancy.policy.payback_seconds + t.unsaved_seconds for t in tenants)
                pays = self._pays(model, placement.prediction.step, own + lost)
                if pays and (evictions := self._rehouse(placement, tenants)) is not None:
                    return Repacking(placement, evictions)
        return None

    def by_waiting(self) -> Vacancy | None:
        """Nodes on which the gang would end sooner, counting the time that it has held out."""
        occupancy, gang = self._occupancy, self._gang
        if gang.name in occupancy.cooldowns.clearing:  # or its victims would have left for nothing
            return None
        ends = {each: progress.seconds_left(self._ledger, each) for each in occupancy.running}

        def last_end(tenants: Sequence[RunningGang]) -> float:
            return max(map(ends.__getitem__, tenants), default=0)

        with self._ledger.without(occupancy.leaving):
            claims = list(self._claims(sorted(ends, key=ends.__getitem__), last_end))
        for model, (placement, tenants) in claims:
            wait = occupancy.held_out(gang) + last_end(tenants)
            # A gang that resumes does better to start, and to move once the nodes are free.
            patient = not gang.resumable or wait <= occupancy.policy.payback_seconds
            if patient and self._pays(model, placement.prediction.step, wait):
                return Vacancy(placement, max(1, last_end(tenants)))
        return None

    def _pays(self, model: str, step: float, lost_seconds: float) -> bool:
        gang, policy = self._gang, self._occupancy.policy
        return policy.pays(
            gang, self._step, step, lost_seconds, sure=model in gang.workload.seconds
        )

    def _movable(self) -> list[RunningGang]:
        """The smallest first, since those fit in any gap."""
        occupancy, gang, size = self._occupancy, self._gang, self._gang.gpus(self._gang.size)
        smaller = [
            each
            for each in occupancy.running
            if 0 < each.gpus_held < size
            and each.priority <= gang.priority
            and occupancy.policy.may_move(each, occupancy.now)
            and is_simple(self._ledger, each)
        ]
        smaller.sort(key=lambda each: (each.gpus_held, each.unsaved_seconds))
        allowed = victims.within_budgets(self._ledger, gang, smaller, occupancy.disruptions)
        return occupancy.quotas.unguarded(gang, allowed)

    def _claims(
        self, tenants: Sequence[RunningGang], price: Callable[[Sequence[RunningGang]], float]
    ) -> Iterator[tuple[str, _Claim]]:
        """For each model, a few sets of nodes with the tenants in their way, the cheapest first."""
        gang, on_node = self._gang, defaultdict(list)
        for tenant in tenants:
            for node in dict.fromkeys(booking.node for booking in tenant.bookings):
                on_node[node].append(tenant)

        def ways(model: str, workers: int) -> list[tuple[Host, list[RunningGang]]]:
            usable = (h for n, h in self._ledger.eligible(gang).items() if n not in gang.avoided)
            hosts = (h for h in usable if h.model_for(gang) == model)
            every = ((h, _in_the_way(gang, h, workers, on_node[h.node.name])) for h in hosts)
            possible = [(host, found) for host, found in every if found is not None]
            return sorted(possible, key=lambda way: price(way[1]))

        for model, layout in self.layouts.items():
            counts = list(layout.workers.values())
            ranked = {workers: ways(model, workers) for workers in set(counts)}
            for skipped in range(_TRIES):
                taken: dict[Host, int] = {}
                leave: dict[RunningGang, None] = {}
                for workers in counts:
                    untaken = (way for way in ranked[workers][skipped:] if way[0] not in taken)
                    for host, found in islice(untaken, 1):
                        taken[host] = workers
                        leave |= dict.fromkeys(found)
                nodes = [each.node.name for each in Counter(taken).elements()]
                with self._ledger.without(bookings_of(leave)):
                    placement = self._occupancy.fit_on(gang, nodes)
                if placement:
                    yield model, _Claim(placement, list(leave))

    def _rehouse(self, placement: Placement, tenants: Sequence[RunningGang]) -> list[Evict] | None:
        ledger, quotas = self._ledger, self._occupancy.quotas
        evictions: list[Evict] = []
        steps = {tenant: progress.predict(ledger, tenant) for tenant in tenants}
        with quotas.without(bookings_of(tenants)):
            booked: list[Booking] = list(placement.bookings(self._gang))
            ledger.book(booked)
            for tenant in sorted(tenants, key=lambda each: -each.gpus_held):
                if not (before := steps[tenant]):
                    break
                model = ledger.hosts[before.slowest].model_for(tenant)
                mover = tenant.as_mover().first(len(tenant.bookings))
                found = quotas.place(replace(mover, only_model=model))
                if not found or found.prediction.step > TIE * before.step:
                    break
                ledger.book(kept := found.bookings(tenant))
                booked += kept
                evictions.append(Evict(tenant, MOVED, _WHY, kept))
            ledger.release(booked)
        return evictions if len(evictions) == len(tenants) else None


def _in_the_way(
    gang: Gang, host: Host, workers: int, tenants: Sequence[RunningGang]
) -> list[RunningGang] | None:
    """The first of the node's tenants without which it has the GPUs, none of them needless."""
    resource, name = gang.demand.gpu_resource, host.node.name
    lacking, needed = workers * gang.demand.gpus - host.free.get(resource, 0), {}
    for tenant in tenants:
        if lacking <= 0:
            break
        here = (pod for node, pod in tenant.bookings if node == name)
        needed[tenant] = sum(pod.requests.get(resource, 0) for pod in here)
        lacking -= needed[tenant]
    for tenant, held in list(needed.items()):
        if lacking + held <= 0:
            lacking += needed.pop(tenant)
    return list(needed) if lacking <= 0 else None
