"""Chooses the nodes on which a gang's step is predicted to be shortest.

Trying every set is out of the question. But the best set is bounded by some link, lies within some
rack, zone or fabric, and has one GPU model or a mix; and once those are fixed, a greedy choice is
best. So each combination gives a few candidates, and the cost model picks among them.
"""

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from paceline_scheduler.model.records import Booking, Gang
from paceline_scheduler.model.workload import CPU
from paceline_scheduler.placement.cost import PER_LINK_GRADE, StepPredictor
from paceline_scheduler.placement.estimates import Prediction
from paceline_scheduler.placement.ledger import Host, Ledger
from paceline_scheduler.placement.sharding import holds, room_on

# Predictions this close are a tie, which goes to more workers, and then to better packing.
TIE = 1.03
_PER_SPEED_GRADE = 1 / math.log(1.04)
_CLEARLY_SLOWER = math.log(1.15) * _PER_SPEED_GRADE
# A gang on one node exchanges nothing over its link, but its data and checkpoints still cross it.
# So a node whose link is under a quarter of the best must be clearly faster to be chosen.
_MUCH_NARROWER = math.log(4) * PER_LINK_GRADE
_NARROW_HANDICAP = 1.5
_MAX_LINK_FLOORS = 6
_MAX_DOMAINS = 6
# An elastic gang with no more sizes than this is tried at each of them.
_FEW_SIZES = 8


class Offer(NamedTuple):
    """One node's room for a gang. Offers sort as they are taken: faster first, then roomier."""

    slowness: int
    tightness: int
    order: int
    slots: int
    link_grade: int
    host: Host
    model: str
    zone: str
    rack: str
    fabric: str
    memory_errors: bool


Choice = dict[Host, int]


@dataclass(frozen=True)
class Placement:
    """Where a gang's workers would go, and how fast it would run there."""

    nodes: tuple[str, ...]
    """One for each worker, in order of index. Neighbours in the ring are near each other."""
    prediction: Prediction
    runner_up: "Placement | None" = None

    def bookings(self, gang: Gang) -> tuple[Booking, ...]:
        return tuple(Booking(n, gang.demand_of(i).footprint) for i, n in enumerate(self.nodes))


def place(ledger: Ledger, gang: Gang, among: Iterable[Host] | None = None) -> Placement | None:
    """For workers that are alike, the fastest size and nodes. None if its least size does not fit.

    GPUs with memory errors are used only if the gang cannot start without them.
    """
    model = StepPredictor(gang, ledger.survey)
    offers = _offers(model, ledger.vacant(gang) if among is None else among)
    sound = [offer for offer in offers if not offer.memory_errors]
    if len(sound) < len(offers) and (placement := _best(model, sound)):
        return placement
    return _best(model, offers)


def sizes_between(least: int, most: int) -> list[int]:
    """The sizes worth trying, largest first: each of a few, or else by halves."""
    if most - least < _FEW_SIZES:
        return list(range(most, least - 1, -1))
    return [*(size for n in range(most.bit_length()) if (size := most >> n) > least), least]


def contending_sizes(gang: Gang, options: Sequence[tuple[int, Prediction]]) -> set[int]:
    """Of these sizes, those that may compete on their step.

    Whether more workers are worth their exchange depends on how much there is to compute. While
    that is only a guess, the size is the one that computes fastest.
    """
    if gang.workload.compute_is_known or not options:
        return {size for size, _ in options}
    fastest = min(prediction.compute for _, prediction in options)
    return {max(size for size, prediction in options if prediction.compute <= fastest * TIE)}


def _sizes(gang: Gang, pool: list[Offer]) -> list[int]:
    """Also the sizes just short of needing a second node, a slower one, or a narrower link."""
    most = _room(pool, gang.size)
    sizes = set(sizes_between(gang.min_size, most))
    if most - gang.min_size >= _FEW_SIZES:
        fast = [offer for offer in pool if offer.slowness <= pool[0].slowness + _CLEARLY_SLOWER]
        widest = max(offer.link_grade for offer in pool)
        wide = [offer for offer in pool if offer.link_grade >= widest - _MUCH_NARROWER]
        sizes |= {max(offer.slots for offer in pool), _room(fast, most), _room(wide, most)}
        for field in ("zone", "rack", "fabric"):
            sizes.add(max(_room(group, most) for group in _grouped(pool, field)))
    return sorted((size for size in sizes if gang.min_size <= size <= most), reverse=True)


def _best(model: StepPredictor, offers: list[Offer]) -> Placement | None:
    gang = model.gang
    pools = _grouped(offers, "model")
    if gang.mixes and len(pools) > 1:
        pools.append(offers)
    scored: dict[frozenset[tuple[Host, int]], tuple[Prediction, Choice]] = {}
    for pool in pools:
        for size in _sizes(gang, pool):
            for choice in _candidates(model, pool, size):
                if (key := frozenset(choice.items())) not in scored and holds(gang, choice):
                    scored[key] = model.predict(choice), choice
    if not scored:
        return None
    narrow = max(offer.link_grade for offer in offers) - _MUCH_NARROWER

    def weighed(entry: tuple[Prediction, Choice]) -> float:
        (host, *others) = entry[1]
        cut_off = not others and math.log(model.link(host)) * PER_LINK_GRADE < narrow
        return entry[0].step * (_NARROW_HANDICAP if cut_off else 1)

    sizes = contending_sizes(gang, [(sum(c.values()), each) for each, c in scored.values()])
    ranked = sorted((e for e in scored.values() if sum(e[1].values()) in sizes), key=weighed)
    tied = [entry for entry in ranked if weighed(entry) <= weighed(ranked[0]) * TIE]
    best = min(tied, key=lambda entry: (-sum(entry[1].values()), _waste(gang, entry[1])))
    second = next((entry for entry in ranked if entry is not best), None)
    runner_up = Placement(_in_ring_order(second[1]), second[0]) if second else None
    return Placement(_in_ring_order(best[1]), best[0], runner_up)


def _offers(model: StepPredictor, hosts: Iterable[Host]) -> list[Offer]:
    """This loop is most of a decision's time in a large cluster, so it makes few calls."""
    demand, log, make = model.gang.demand, math.log, tuple.__new__
    footprint, gpus, rdma = demand.footprint, demand.gpus, demand.rdma
    resource, offers = demand.gpu_resource, []
    grades: dict[float, int] = {}
    for order, host in enumerate(hosts):
        if slots := host.slots(footprint):
            p = host.profile
            if (slowness := grades.get(rate := model.rate(host))) is None:
                slowness = grades[rate] = -round(log(rate) * _PER_SPEED_GRADE)
            link = round(log(model.link(host) if rdma else p.link) * PER_LINK_GRADE)
            gpu = p.gpus[resource] if gpus else None
            device, errors = (gpu.name, bool(gpu.memory_errors)) if gpu else (CPU, False)
            rank = slowness, -slots, order, slots, link
            offers.append(make(Offer, (*rank, host, device, p.zone, p.rack, p.fabric, errors)))
    offers.sort()
    return offers


def _grouped(offers: Iterable[Offer], field: str) -> list[list[Offer]]:
    groups: defaultdict[object, list[Offer]] = defaultdict(list)
    position = Offer._fields.index(field)
    for offer in offers:
        groups[offer[position]].append(offer)
    return list(groups.values())


def _room(offers: Iterable[Offer], wanted: int) -> int:
    total = 0
    for offer in offers:
        total += offer.slots
        if total >= wanted:
            return wanted
    return total


def _candidates(model: StepPredictor, pool: list[Offer], size: int) -> Iterator[Choice]:
    yield from _on_one_node(model, pool, size)
    if size == 1:
        return
    for offers in _domains(model, pool, size):
        # Each round leaves out the narrowest links that the round before it used.
        for _ in range(_MAX_LINK_FLOORS):
            if _room(offers, size) < size:
                break
            choices = list(_greedy(model, offers, size))
            yield from choices
            used = {host for choice in choices for host in choice}
            floor = round(math.log(min(map(model.link, used))) * PER_LINK_GRADE)
            offers = [offer for offer in offers if offer.link_grade > floor]


def _greedy(model: StepPredictor, offers: list[Offer], size: int) -> Iterator[Choice]:
    packed = _packed(offers, size)
    yield packed
    if not holds(model.gang, packed):
        yield _with_larger(model.gang, offers, size)
    if roomier := _no_slower_than(offers, packed):
        yield _packed(roomier, size)
    if not model.gang.demand.gpus:
        yield from _spreads(model, offers, size)
    elif len(packed) > 1 and offers[0].slowness < offers[-1].slowness:
        # Slower nodes can pay, if fewer of them have less to exchange.
        roomiest = sorted(offers, key=itemgetter(Offer._fields.index("tightness")))
        yield _packed(roomiest[:size], size)


def _on_one_node(model: StepPredictor, pool: list[Offer], size: int) -> Iterator[Choice]:
    """Of each of the two best grades, the tightest fit; and the best links, outside and in."""
    fitting = [offer for offer in pool if offer.slots >= size]
    if model.gang.workload.divided_bytes:
        fitting = [offer for offer in fitting if holds(model.gang, {offer.host: size})]
    if size > 1 and not model.gang.demand.gpus:  # together, they may have to share cores
        fitting = _offers_at(model, fitting, size)
    for offer in heapq.nsmallest(2, fitting, key=lambda offer: (offer.slowness, offer.slots)):
        yield {offer.host: size}
    if fitting:
        widest = max(offer.link_grade for offer in fitting) - _MUCH_NARROWER
        yield {next(offer for offer in fitting if offer.link_grade >= widest).host: size}
        for key in (lambda o: o.slots, lambda o: -o.host.gpu_for(model.gang).link):
            close = (offer for offer in fitting if offer.slowness <= fitting[0].slowness + 1)
            yield {min(close, key=key).host: size}


def _offers_at(model: StepPredictor, offers: list[Offer], workers: int) -> list[Offer]:
    return sorted(
        Offer(-round(math.log(model.rate(offer.host, workers)) * _PER_SPEED_GRADE), *offer[1:])
        for offer in offers
    )


def _domains(model: StepPredictor, pool: list[Offer], size: int) -> Iterator[list[Offer]]:
    """The whole pool, then the most promising zones, racks and fabrics that hold the gang."""
    yield pool
    zones = _grouped(pool, "zone")
    racks = [rack for zone in zones for rack in _grouped(zone, "rack")]
    fabrics = _grouped(pool, "fabric") if model.gang.demand.rdma else []
    for groups in (zones, racks if len(racks) > len(zones) else [], fabrics):
        if len(groups) > 1:
            outlooks = [(look, group) for group in groups if (look := _outlook(group, size))]
            outlooks.sort(key=lambda entry: entry[0])
            yield from (group for _, group in outlooks[:_MAX_DOMAINS])


def _outlook(offers: list[Offer], size: int) -> tuple[int, int, int] | None:
    """The slowest node, narrowest link and node count of a greedy choice. None if none fits."""
    left, narrowest = size, offers[0].link_grade
    for count, offer in enumerate(offers, 1):
        left, narrowest = left - offer.slots, min(narrowest, offer.link_grade)
        if left <= 0:
            return offer.slowness, -narrowest, count
    return None


def _packed(offers: Sequence[Offer], size: int) -> Choice:
    """Fill nodes in order. The last few workers go where they fit most tightly."""
    choice: Choice = {}
    for position, offer in enumerate(offers):
        if offer.slots >= size:
            last = offer
            for other in islice(offers, position + 1, None):
                if other.slowness > offer.slowness or last.slots == size:
                    break
                if size <= other.slots < last.slots:
                    last = other
            choice[last.host] = size
            break
        choice[offer.host] = offer.slots
        size -= offer.slots
    return choice


def _with_larger(gang: Gang, offers: list[Offer], size: int) -> Choice:
    """As few workers on the largest devices as the state needs, and the rest on the fastest."""
    largest = sorted(offers, key=lambda offer: -room_on(offer.host, gang))

    def choose(large: int) -> Choice:
        choice: Choice = {}
        for ordered, left in (largest, large), (offers, size - large):
            for offer in ordered:
                if not left:
                    break
                if more := min(left, offer.slots - choice.get(offer.host, 0)):
                    choice[offer.host] = choice.get(offer.host, 0) + more
                    left -= more
        return choice

    return choose(bisect_left(range(size), True, key=lambda large: holds(gang, choose(large))))


def _no_slower_than(offers: list[Offer], choice: Choice) -> list[Offer]:
    """Under even shares only the slowest node counts, so the rest may as well be the roomiest.

    Empty if the choice is all of one speed, and so is the roomiest already.
    """
    left, floor = len(choice), 0
    for offer in offers:
        left, floor = left - (offer.host in choice), offer.slowness
        if not left:
            break
    if offers[0].slowness == floor:
        return []
    return sorted(Offer(0, *offer[1:]) for offer in offers if offer.slowness <= floor)


def _spreads(model: StepPredictor, offers: list[Offer], size: int) -> Iterator[Choice]:
    """Over the fastest nodes, then over fewer and fewer: less compute, but less to exchange."""
    count = min(size, len(offers))
    while count > 1 and _room(offers[:count], size) == size:
        yield _spread(model, offers[:count], size)
        count = count * 3 // 4


def _spread(model: StepPredictor, offers: list[Offer], size: int) -> Choice:
    """Workers on one node share its cores, so give each to the node where it adds most."""

    def gain(host: Host, count: int) -> float:
        rate = model.rate(host, count)
        if count == 1 or not model.gang.workload.balanced:
            return rate
        return count * rate - (count - 1) * model.rate(host, count - 1)

    choice: Choice = {}
    heap = [(-gain(offer.host, 1), position, offer) for position, offer in enumerate(offers)]
    heapq.heapify(heap)
    for _ in range(size):
        _, position, offer = heapq.heappop(heap)
        count = choice[offer.host] = choice.get(offer.host, 0) + 1
        if count < offer.slots:
            heapq.heappush(heap, (-gain(offer.host, count + 1), position, offer))
    return choice


def _waste(gang: Gang, choice: Choice) -> tuple[int, int, int, int, int]:
    """Spare GPU nodes from CPU work, stay near, leave whole nodes free, and leave few crumbs."""
    footprint = gang.demand.footprint
    return (
        0 if gang.demand.gpus else sum(bool(host.profile.gpus) for host in choice),
        len(choice),
        len({(host.profile.zone, host.profile.rack) for host in choice}),
        sum(not host.threads for host in choice),
        sum(host.slots(footprint) - count for host, count in choice.items()),
    )


def _in_ring_order(choice: Choice) -> tuple[str, ...]:
    hosts = sorted(choice, key=lambda host: (host.profile.zone, host.profile.rack))
    return tuple(host.node.name for host in hosts for _ in range(choice[host]))
