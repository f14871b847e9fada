"""Counts each team's devices: which its guarantee covers, and what its quota still leaves it.

A guarantee of any model must not be met with devices that are promised to others by name. So each
set of models that some guarantee names is a pool, and wider guarantees get only its surplus.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

from paceline_core.gpu_resources import vendor_of
from paceline_scheduler.model.records import (
    AnyGang,
    AnyTenant,
    Booking,
    Gang,
    RunningGang,
    Tenant,
)
from paceline_scheduler.model.teams import Allotment, Team
from paceline_scheduler.placement.gangs import place_gang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.search import Placement

Devices = Counter[str]
"""By model."""
_Pool = frozenset[str]


class _Grant(NamedTuple):
    """One entry of a guarantee."""

    devices: int
    sources: list[tuple[str, list[_Pool]]]
    """Each model that may serve it, and the pools from whose surplus that would come."""


def devices_of(ledger: Ledger, bookings: Iterable[Booking]) -> Devices:
    held = Devices()
    for node, pod in bookings:
        if (host := ledger.hosts.get(node)) is None:
            continue
        gpus, requests = host.profile.gpus, pod.requests
        asked: Collection[str] = gpus
        if len(gpus) > 1 and len(asked := [each for each in gpus if each in requests]) > 1:
            # A claimed device is booked in every set that contains it. The narrowest says most.
            narrowest = max(asked, key=lambda r: (pod.requests[r], -gpus[r].count))
            asked = list(filter(vendor_of, asked)) or [narrowest]
        for resource in asked:
            if resource in requests:
                name = gpus[resource].name
                held[name] = held.get(name, 0) + requests[resource]
    return held


def fastest(placements: Iterable[Placement | None]) -> Placement | None:
    return min(filter(None, placements), key=lambda each: each.prediction.step, default=None)


class Quotas:
    """`teams` come oldest first. Without any, it counts nothing and restricts nothing."""

    def __init__(self, ledger: Ledger, teams: Sequence[Team], bookings: Iterable[Booking]) -> None:
        self.ledger, self.teams = ledger, teams
        self._team_of = {ns: team for team in reversed(teams) for ns in team.namespaces}
        self.used: defaultdict[str, Devices] = defaultdict(Devices)
        """By team."""
        self._surplus: dict[str, dict[_Pool, int]] = {}
        """By team, what the others leave of each pool's surplus."""
        self._unused: dict[str, Devices] = {}
        self._matching: dict[str, frozenset[str]] = {}
        """By the words of an allotment, the models that have them."""
        self.reserved_guarantee: dict[str, Devices] = {}
        """By team, what is kept for a gang that waits for its teammates to end."""
        self.reserved_limit: dict[str, Devices] = {}
        """By team, what is kept under the limit for its first waiting gang."""
        promised = [(self.models(each), each.count) for t in teams for each in t.guaranteed]
        self.unpromised = {
            pool: self.count(pool) - sum(n for models, n in promised if models and models <= pool)
            for pool, _ in promised
        }
        """By pool. Below zero where the guarantees go beyond the cluster."""
        self._grants = {team.name: self._grants_of(team) for team in teams}
        self.add(bookings)

    @cached_property
    def capacity(self) -> Devices:
        total = Devices()
        for host in self.ledger.hosts.values():
            offered: dict[str, int] = {}
            for resource, gpu in host.profile.gpus.items():
                count = host.node.allocatable.get(resource, 0)
                offered[gpu.name] = max(offered.get(gpu.name, 0), count)
            total.update(offered)
        return total

    def models(self, allotment: Allotment) -> frozenset[str]:
        if (words := allotment.model) not in self._matching:
            self._matching[words] = frozenset(filter(allotment.matches, self.capacity))
        return self._matching[words]

    def count(self, models: Iterable[str]) -> int:
        return sum(self.capacity[model] for model in models)

    def team(self, namespace: str) -> Team:
        if namespace not in self._team_of:
            self._team_of[namespace] = Team.alone(namespace)
        return self._team_of[namespace]

    def holders(self) -> list[Team]:
        """The teams that hold devices, with or without a TeamQuota."""
        known = {team.name: team for team in self._team_of.values()}
        return [team for name, team in known.items() if self.used[name].total()]

    def named(self, team: Team) -> frozenset[str]:
        """The models that are promised to it by name."""
        return frozenset().union(*(self.models(each) for each in team.guaranteed if each.model))

    def add(self, bookings: Iterable[Booking], sign: int = 1) -> None:
        if not self.teams:
            return
        by_namespace: defaultdict[str, list[Booking]] = defaultdict(list)
        for booking in bookings:
            by_namespace[booking.footprint.namespace].append(booking)
        for namespace, own in by_namespace.items():
            used = self.used[self.team(namespace).name]
            for model, count in devices_of(self.ledger, own).items():
                used[model] += sign * count
        self._surplus, self._unused = {}, {}

    def remove(self, bookings: Iterable[Booking]) -> None:
        self.add(bookings, -1)

    @contextmanager
    def without(self, bookings: Sequence[Booking]) -> Iterator[None]:
        """As it would be if these were gone, in the ledger too."""
        self.remove(bookings)
        try:
            with self.ledger.without(bookings):
                yield
        finally:
            self.add(bookings)

    def copy(self) -> Self:
        """With a ledger of its own."""
        other = copy.copy(self)
        other.ledger, other._surplus, other._unused = self.ledger.copy(), {}, {}
        other.used = defaultdict(Devices, {name: used.copy() for name, used in self.used.items()})
        return other

    def borrowed(self, team: Team) -> Devices:
        used = self.used[team.name]
        covered = self._covered(team, used)
        return Devices(
            {m: beyond for m, n in used.items() if (beyond := n - covered.get(m, 0)) > 0}
        )

    def borrowed_speed(self, team: Team) -> float:
        """In V100s."""
        return sum(n * self.ledger.survey.rating(model) for model, n in self.borrowed(team).items())

    def covers(self, gang: Gang, placement: Placement) -> bool:
        """Whether the gang would borrow nothing there."""
        more = devices_of(self.ledger, placement.bookings(gang))
        return self._also_covered(self.team(gang.namespace), more) == more.total()

    def unused(self, team: Team) -> Devices:
        """For each model alone, how many more devices the guarantee would cover."""
        if team.name not in self._unused:
            most = sum(each.count for each in team.guaranteed)
            models = {m for grant in self._grants.get(team.name, ()) for m, _ in grant.sources}
            room = {m: n for m in models if (n := self._also_covered(team, {m: most})) > 0}
            self._unused[team.name] = Devices(room)
        return self._unused[team.name]

    def within_limit(self, gang: AnyGang) -> list[AnyGang]:
        """The gang, at each size and on each set of models that its team's limit leaves."""
        team = self.team(gang.namespace)
        if not team.limit or not gang.demand.gpus:
            return [gang]
        return _held_to(gang, self._below_limit(team))

    def within_guarantee(self, gang: AnyGang) -> list[AnyGang]:
        """The gang, at each size and on each set of models that its team's guarantee leaves."""
        team = self.team(gang.namespace)
        if not gang.demand.gpus or not (unused := self.unused(team)):
            return []
        if reserved := self.reserved_guarantee.get(team.name):
            first = self._also_covered(team, reserved)
            unused = Devices(
                {
                    m: self._also_covered(team, reserved + Devices({m: n})) - first
                    for m, n in unused.items()
                }
            )
        allowed = self._below_limit(team)
        return _held_to(gang, {model: min(n, allowed[model]) for model, n in unused.items()})

    def place(self, gang: Gang) -> Placement | None:
        return fastest(place_gang(self.ledger, each) for each in self.within_limit(gang))

    def place_again(self, gang: RunningGang) -> Placement | None:
        """Where a running gang would go after a restart, its own room included."""
        with self.without(gang.bookings):
            return self.place(gang.as_mover())

    def borrowers(self, tenants: Iterable[AnyTenant], *, in_part: bool = False) -> list[AnyTenant]:
        """Those that could all go and give up only borrowed devices, the first by preference.

        With `in_part`, also one that holds guaranteed devices beside borrowed ones.
        """
        left: dict[str, tuple[Mapping[str, int], int]] = {}
        chosen = []
        for tenant in tenants:
            team = self._holder(tenant)
            if team.guaranteed:
                if team.name not in left:
                    whole = self.used[team.name]
                    left[team.name] = whole, self._count_covered(team, whole)
                used, before = left[team.name]
                if sum(used.values()) == before:  # it borrows nothing, so only cores can go
                    chosen += [] if devices_of(self.ledger, tenant.bookings) else [tenant]
                    continue
                held = devices_of(self.ledger, tenant.bookings)
                used = {model: max(0, n - held.get(model, 0)) for model, n in used.items()}
                after = self._count_covered(team, used)
                if after < before and not (in_part and before - after < held.total()):
                    continue
                left[team.name] = used, after
            chosen.append(tenant)
        return chosen

    def unguarded(self, waiter: Gang, tenants: list[AnyTenant]) -> list[AnyTenant]:
        """Those that no guarantee keeps from the waiter's priority, in their order."""
        if not self.teams:
            return tenants
        team, usable = self.team(waiter.namespace), self.ledger.usable(waiter)
        own = {each for each in tenants if self._holder(each) is team}
        useful = (t for t in tenants if t not in own and any(n in usable for n, _ in t.bookings))
        return list(filter(own.union(self.borrowers(useful)).__contains__, tenants))

    def _holder(self, tenant: Tenant) -> Team:
        return self.team(tenant.bookings[0].footprint.namespace)

    def _below_limit(self, team: Team) -> dict[str, float]:
        used, room = self.used[team.name], dict.fromkeys(self.capacity, math.inf)
        if reserved := self.reserved_limit.get(team.name):
            used = used + reserved
        for each in team.limit:
            models = self.models(each)
            left = each.count - sum(used[model] for model in models)
            room |= {model: min(room[model], left) for model in models}
        return room

    def _grants_of(self, team: Team) -> list[_Grant]:
        """The narrowest first, so that a wide one is not spent on what a narrow one covers."""
        grants = []
        for each in team.guaranteed:
            models = self.models(each)
            narrower = [pool for pool in self.unpromised if not models <= pool]
            ranked = sorted(models, key=lambda model: (-self.ledger.survey.rating(model), model))
            grants.append(
                _Grant(each.count, [(m, [p for p in narrower if m in p]) for m in ranked])
            )
        return sorted(grants, key=lambda grant: len(grant.sources))

    def _also_covered(self, team: Team, more: Mapping[str, int]) -> int:
        used = self.used[team.name]
        after = {**used, **{model: used.get(model, 0) + n for model, n in more.items()}}
        return self._count_covered(team, after) - self._count_covered(team, used)

    def _count_covered(self, team: Team, used: Mapping[str, int]) -> int:
        return sum(self._covered(team, used).values())

    def _covered(self, team: Team, used: Mapping[str, int]) -> dict[str, int]:
        if not team.guaranteed:
            return {}
        if not self._surplus:
            self._divide_surplus()
        return _cover(self._grants[team.name], used, dict(self._surplus[team.name]))

    def _divide_surplus(self) -> None:
        left, taken = {pool: max(0, n) for pool, n in self.unpromised.items()}, {}
        for team in self.teams:
            before = dict(left)
            _cover(self._grants[team.name], self.used[team.name], left)
            taken[team.name] = {pool: before[pool] - left[pool] for pool in left}
        self._surplus = {name: {p: left[p] + own[p] for p in left} for name, own in taken.items()}


def _cover(
    grants: Iterable[_Grant], used: Mapping[str, int], surplus: dict[_Pool, int]
) -> dict[str, int]:
    """The devices in use that the grants cover, by model. They are taken from `surplus`."""
    covered: dict[str, int] = {}
    for left, sources in grants:
        for model, pools in sources:
            before = covered.get(model, 0)
            count = min(left, used.get(model, 0) - before, *map(surplus.__getitem__, pools))
            covered[model] = before + count
            left -= count
            for pool in pools:
                surplus[pool] -= count
    return covered


def _held_to(gang: AnyGang, room: Mapping[str, float]) -> list[AnyGang]:
    """The largest first. Each of a version's models has room for all of it, so any mix has."""
    full = gang.gpus(gang.size)
    room = {
        model: min(count, full)
        for model, count in room.items()
        if gang.only_model in ("", model) and (gang.models is None or model in gang.models)
    }
    versions = []
    for most in sorted(set(room.values()), reverse=True):
        sizes = range(gang.size, gang.min_size - 1, -1)
        if size := next((size for size in sizes if gang.gpus(size) <= most), 0):
            models = frozenset(model for model, count in room.items() if count >= most)
            versions.append(replace(gang.first(size), min_size=gang.min_size, models=models))
    return versions
