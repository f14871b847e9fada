"""Places a whole gang, also when its pods differ or their rules reach beyond one node.

Workers that are alike and unconstrained go straight to the search. Otherwise each role is placed
in turn, beside those before it. That may miss a very tight fit, but what it finds can bind.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from paceline_scheduler.model.records import Booking, Gang, Role, RunningGang
from paceline_scheduler.model.resources import largest
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.domains import Domains, attracts, is_constrained
from paceline_scheduler.placement.ledger import Host, Ledger
from paceline_scheduler.placement.room import Room
from paceline_scheduler.placement.search import (
    TIE,
    Placement,
    contending_sizes,
    place,
    sizes_between,
)
from paceline_scheduler.placement.sharding import holds_on, with_state

_MAX_ORDERS = 6
_MAX_DOMAINS = 8

_Scope = list[list[Host]]
"""For each role, the nodes that it may take."""


def is_simple(ledger: Ledger, gang: Gang) -> bool:
    """Whether counting each node's room says exactly how many workers fit."""
    return not gang.demands and not is_constrained(ledger, gang.demand)


def place_gang(ledger: Ledger, gang: Gang) -> Placement | None:
    """The fastest placement that was found. None if fewer than the gang's least size fit."""
    if gang.demand.devices.slowest and gang.demand.gpus and not gang.only_model:
        models = {host.model_for(gang) for host in ledger.vacant(gang)}
        for model in sorted(models, key=lambda model: (ledger.survey.rating(model), model)):
            if placement := place_gang(ledger, replace(gang, only_model=model)):
                return placement
    best = _fastest(ledger, gang)
    if best is None or set(gang.avoided).isdisjoint(best.nodes):
        return best
    as_large = gang.first(len(best.nodes))
    for left in dict.fromkeys((gang.avoided, gang.avoided[:1])):
        if other := _fastest(ledger, replace(as_large, barred=gang.barred.union(left))):
            return other
    if gang.demands:
        return best
    # With other workers on each node, a second crash shows whether it follows the node or the rank.
    nodes = list(dict.fromkeys(best.nodes))
    turn = best.nodes.index(nodes[gang.attempt % len(nodes)])
    return replace(best, nodes=best.nodes[turn:] + best.nodes[:turn])


def _fastest(ledger: Ledger, gang: Gang) -> Placement | None:
    if is_simple(ledger, gang):
        return place(ledger, gang, _candidates(ledger, gang, gang))
    sizes = sizes_between(gang.min_size, min(gang.size, Room(ledger, gang).workers))
    found = [each for size in sizes for each in _placements(ledger, gang.first(size))]
    found = [each for each in found if holds_on(ledger, gang, each.nodes)]
    contending = contending_sizes(gang, [(len(each.nodes), each.prediction) for each in found])
    found = [each for each in found if len(each.nodes) in contending]
    fastest = min((each.prediction.step for each in found), default=0)
    return next((each for each in found if each.prediction.step <= fastest * TIE), None)


def _placements(ledger: Ledger, gang: Gang) -> Iterator[Placement]:
    roles = gang.roles
    if len(roles) > 1:  # No one role has to hold the state.
        roles = with_state(gang, 0).roles
    scope = [_candidates(ledger, gang, role.gang) for role in roles]
    if together := _as_the_largest(ledger, gang, scope):
        yield together
    for of_one_model in _by_model(ledger, gang, roles, scope):
        for nearby in _by_domain(ledger, roles, of_one_model):
            if nodes := _in_any_order(ledger, roles, nearby):
                yield _predicted(ledger, gang, nodes)


def _candidates(ledger: Ledger, gang: Gang, role: Gang) -> list[Host]:
    """Workers that join a running gang stay on its GPU models, if their own rules allow."""
    vacant = ledger.vacant(role)
    if isinstance(gang, RunningGang) and gang.unplanned:
        like = ledger.like(role.running(gang.bookings, gang.released_at))
        if like or role.demand.devices.mix == "never":
            return [host for host in vacant if host.node.name in like]
    return vacant


def _as_the_largest(ledger: Ledger, gang: Gang, scope: _Scope) -> Placement | None:
    """Where there is room to spare, one search for all roles keeps them nearest to each other."""
    lead, demands = gang.demand, [role.gang.demand for role in gang.roles]
    kinds = {(d.gpus, d.gpu_resource, d.footprint.anti_affinity) for d in demands}
    if len(demands) == 1 or len(kinds) > 1 or any(is_constrained(ledger, d) for d in demands):
        return None
    requests = reduce(largest, (demand.footprint.requests for demand in demands))
    demand = replace(lead, footprint=replace(lead.footprint, requests=requests))
    common = set(scope[0]).intersection(*scope)
    found = place(
        ledger, replace(gang, demand=demand, demands=()), filter(common.__contains__, scope[0])
    )
    return found if found and _can_book(ledger, found.bookings(gang)) else None


def _can_book(ledger: Ledger, bookings: Sequence[Booking]) -> bool:
    """Roles have labels of their own, which anti-affinity may tell apart."""
    booked: list[Booking] = []
    for booking in bookings:
        if not ledger.hosts[booking.node].slots(booking.footprint):
            break
        ledger.book([booking])
        booked.append(booking)
    ledger.release(booked)
    return len(booked) == len(bookings)


def _by_model(ledger: Ledger, gang: Gang, roles: list[Role], scope: _Scope) -> Iterator[_Scope]:
    """One GPU model for all roles, unless the gang may mix or its own rules force it to."""
    offered = [
        {host.model_for(role.gang) for host in ledger.eligible(role.gang).values()}
        for role in roles
        if role.gang.demand.gpus
    ]
    common = set.intersection(*offered) if offered else set()
    for model in sorted(common):
        yield [
            [h for h in hosts if not role.gang.demand.gpus or h.model_for(role.gang) == model]
            for role, hosts in zip(roles, scope, strict=True)
        ]
    if not offered or gang.mixes or (not common and gang.demand.devices.mix != "never"):
        yield scope


def _by_domain(ledger: Ledger, roles: list[Role], scope: _Scope) -> Iterator[_Scope]:
    """Pods that must be near each other follow the first, so it must go where all have room."""
    yield scope
    demands = [role.gang.demand for role in roles]
    drawn = (d for d in demands if any(attracts(d, other.footprint) for other in demands))
    if (demand := next(drawn, None)) is None:
        return
    keys = [term.topology_key for term in demand.topology.affinity]
    domains: dict[tuple[str | None, ...], _Scope] = {}
    room: Counter[tuple[str | None, ...]] = Counter()
    for position, hosts in enumerate(scope):
        for host in hosts:
            domain = tuple(map(host.node.labels.get, keys))
            domains.setdefault(domain, [[] for _ in roles])[position].append(host)
            room[domain] += host.slots(demands[position].footprint)
    yield from (domains[domain] for domain, _ in room.most_common(_MAX_DOMAINS))


def _in_any_order(ledger: Ledger, roles: list[Role], scope: _Scope) -> dict[int, str] | None:
    """Each worker's node. The role with least choice goes first, or the one that just failed."""

    def choice(position: int) -> tuple[bool, float]:
        gang = roles[position].gang
        slots = sum(host.slots(gang.demand.footprint) for host in scope[position])
        return bool(gang.demand.topology.affinity), slots / gang.size

    order = sorted(range(len(roles)), key=choice)
    tried: list[list[int]] = []
    while order not in tried and len(tried) < _MAX_ORDERS:
        tried.append(order)
        nodes, done = _in_order(ledger, [(roles[each], scope[each]) for each in order])
        if done == len(order):
            return nodes
        rest = order[:done] + order[done + 1 :]
        order = [order[done], *rest] if done else [*rest, order[done]]
    return None


def _in_order(
    ledger: Ledger, roles: Sequence[tuple[Role, list[Host]]]
) -> tuple[dict[int, str], int]:
    """The nodes by worker, and how many of the roles found room."""
    nodes: dict[int, str] = {}
    booked: list[Booking] = []
    done = 0
    for (gang, workers), hosts in roles:
        zones = {ledger.hosts[name].profile.zone for name in nodes.values()}
        near = [host for host in hosts if host.profile.zone in zones]
        if not (found := _place_role(ledger, gang, near) or _place_role(ledger, gang, hosts)):
            break
        bookings = [Booking(name, gang.demand.footprint) for name in found]
        ledger.book(bookings)
        booked += bookings
        nodes.update(zip(workers, found, strict=True))
        done += 1
    ledger.release(booked)
    return nodes, done


def _place_role(ledger: Ledger, gang: Gang, hosts: list[Host]) -> Sequence[str] | None:
    if not (best := place(ledger, gang, hosts)):
        return None
    if not is_constrained(ledger, gang.demand):
        return best.nodes
    domains = Domains(ledger, gang.demand)
    allowed = place(ledger, gang, (host for host in hosts if not domains.objection(host)))
    if allowed and (
        found := _one_by_one(domains, gang, Counter(map(ledger.hosts.__getitem__, allowed.nodes)))
    ):
        return found
    fastest = sorted(hosts, key=StepPredictor(gang, ledger.survey).rate, reverse=True)
    room = {host: host.slots(gang.demand.footprint) for host in fastest}
    return _one_by_one(Domains(ledger, gang.demand), gang, room)


def _one_by_one(domains: Domains, gang: Gang, room: dict[Host, int]) -> list[str] | None:
    """Each worker takes the first node that has room and that its rules then allow."""
    nodes = []
    for _ in range(gang.size):
        host = next((h for h, slots in room.items() if slots and not domains.objection(h)), None)
        if host is None:
            return None
        domains.add(host)
        room[host] -= 1
        nodes.append(host.node.name)
    return nodes


def _predicted(ledger: Ledger, gang: Gang, nodes: dict[int, str]) -> Placement:
    """Beside workers with GPUs, one without is taken to coordinate and not to compute."""
    ordered = tuple(nodes[worker] for worker in range(gang.size))
    computing = Counter(
        ledger.hosts[name]
        for worker, name in enumerate(ordered)
        if gang.demand_of(worker).gpus or not gang.demand.gpus
    )
    return Placement(ordered, StepPredictor(gang, ledger.survey).predict(computing))
