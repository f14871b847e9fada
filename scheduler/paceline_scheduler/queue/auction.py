"""Divides GPUs of several models among gangs, so that the fast ones go where they gain most.

A gang values a GPU by its speed there, as a part of its best, over the root of the GPU time that it
still needs. So short gangs bid high for all models, and each bids highest for those that suit it.
A model's price rises until no more is asked of it than there is, and each gang takes what is worth
most above its price.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from paceline_scheduler.model.records import Booking, Gang, RunningGang, WaitingGang
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.estimates import estimates_of
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import Order, remaining

_SWEEPS, _SETTLED = 12, 1e-3

_Floats = NDArray[np.float64]


@dataclass
class Awards:
    """By gang name. A gang that is not named took no part, or met no competition."""

    models: dict[str, str | None] = field(default_factory=dict)
    """None for a gang that was outbid on every model."""
    displaced: dict[str, str] = field(default_factory=dict)
    """The running gangs that did not win the model that they are on, with that model."""
    bidders: dict[str, Sequence[Gang]] = field(default_factory=dict)
    """The gangs of the same auction."""
    values: dict[tuple[Gang, tuple[str, ...]], list[float]] = field(default_factory=dict)
    """What each bidder would give for a GPU of each of these models."""

    def outbid(self, gang: Gang) -> bool:
        return self.models.get(gang.name, "") is None


def hold(occupancy: Occupancy, waiting: Iterable[WaitingGang]) -> Awards:
    """One auction for each namespace and priority: lengths come from the jobs, and can be forged.

    Each is for the GPUs that are free or about to be, and those that its own gangs hold.
    """
    awards, policy = Awards(), occupancy.policy
    if policy.order is not Order.SHORTEST or len(occupancy.ledger.survey.ratings) < 2:
        return awards
    groups: defaultdict[tuple[str, str, int], list[Gang]] = defaultdict(list)
    running = (gang for gang in occupancy.running if policy.may_yield(gang, occupancy.now))
    for gang in (*running, *waiting):
        if _may_bid(gang):
            groups[gang.demand.gpu_resource, gang.namespace, gang.priority].append(gang)
    auctioneer = _Auctioneer(occupancy, awards)
    for (resource, _, _), gangs in groups.items():
        if len(gangs) > 1:
            auctioneer.sell(resource, gangs)
    return awards


def award_on_return(occupancy: Occupancy, awards: Awards, gang: RunningGang) -> str | None:
    """The model that a running gang would win, were it in the queue again."""
    if gang.name not in awards.bidders:
        return None
    again = Awards(values=awards.values)
    others = (each for each in awards.bidders[gang.name] if each.name not in occupancy.started)
    bidders = [each.waiting() if each.name == gang.name else each for each in others]
    with occupancy.ledger.without([*gang.bookings, *occupancy.reserved_for_later]):
        _Auctioneer(occupancy, again).sell(gang.demand.gpu_resource, bidders)
    return again.models.get(gang.name)


def _may_bid(gang: Gang) -> bool:
    plain = gang.demand.gpus and not gang.demands and gang.min_size == gang.size
    return bool(plain and gang.resumable and remaining(gang) is not None)


class _Auctioneer:
    def __init__(self, occupancy: Occupancy, awards: Awards) -> None:
        self._ledger, self._leaving, self._awards = occupancy.ledger, occupancy.leaving, awards
        self._policy, self._now = occupancy.policy, occupancy.now
        self._free: dict[str, Counter[str]] = {}
        self._layouts = occupancy.layouts

    def sell(self, resource: str, gangs: Sequence[Gang]) -> None:
        supply, homes = self._unclaimed(resource).copy(), {}
        for gang in gangs:
            if isinstance(gang, RunningGang) and (held := self._held_by(gang)):
                homes[gang.name] = max(held, key=held.__getitem__)
                for model, count in held.items():
                    supply[model] += count
        models = tuple(sorted(+supply))
        if len(models) < 2:
            return
        room = np.array([supply[model] for model in models])
        sizes = np.array([gang.size * gang.demand.gpus for gang in gangs])
        known = self._awards.values
        for gang in gangs:
            if (gang, models) not in known:
                known[gang, models] = self._values(gang, models, homes.get(gang.name))
        values = np.array([known[gang, models] for gang in gangs])
        values *= sizes[:, None] <= room
        if not (prices := _clearing_prices(values, sizes, room)).any():
            return
        won = _allot(values, prices, sizes, room)
        for index in np.flatnonzero(values.any(axis=1)).tolist():
            self._awards.bidders[name := gangs[index].name] = gangs
            self._awards.models[name] = award = models[won[index]] if index in won else None
            if (home := homes.get(name)) and home != award:
                self._awards.displaced[name] = home

    def _values(self, gang: Gang, models: Sequence[str], home: str | None) -> list[float]:
        policy, steps = self._policy, self._packed_steps(gang, models)
        gpus, steps_left = gang.size * gang.demand.gpus, gang.steps_left or 0
        restart, moving = policy.restart_seconds, policy.payback_seconds
        if isinstance(gang, RunningGang):
            moving += gang.unsaved_seconds
        # As in the queue, a gang counts as shorter the older it is, so that none starves.
        left = (remaining(gang) or 0) + restart
        aged = max(restart, left - policy.ageing * max(0, self._now - gang.queued_at))
        # Without the root, a short gang would take the fast GPUs for the slightest gain, and a long
        # one would lose on slow ones many times what that saves.
        urgency, values = 1 / math.sqrt(gpus * aged), []
        for model in models:
            step, fits = steps[model]
            if model == home:
                speed = policy.min_speedup * left / (steps_left * step + 1)
            else:
                speed = fits * left / (steps_left * step + moving + 1)
            values.append(speed * urgency)
        return values

    def _packed_steps(self, gang: Gang, models: Sequence[str]) -> dict[str, tuple[float, bool]]:
        steps = estimates_of(gang, self._ledger.survey).packed_steps
        if not all(map(steps.__contains__, models)):
            cost, gpus = StepPredictor(gang, self._ledger.survey), gang.size * gang.demand.gpus
            layouts = self._layouts.of(gang)
            for model in models:
                step = cost.seconds_on(model) / gpus
                if (layout := layouts.get(model)) and gpus > 1:
                    step += cost.shown(layout.route, layout.workers, step)
                steps[model] = step, layout is not None
        return steps

    def _held_by(self, gang: RunningGang) -> dict[str, int]:
        estimates = estimates_of(gang, self._ledger.survey)
        if estimates.held is None:
            estimates.held = self._held(gang.demand.gpu_resource, gang.bookings)
        return estimates.held

    def _unclaimed(self, resource: str) -> Counter[str]:
        if resource not in self._free:
            self._free[resource] = free = Counter(self._held(resource, self._leaving))
            free.update(self._ledger.free_gpus(resource))
        return self._free[resource]

    def _held(self, resource: str, bookings: Iterable[Booking]) -> dict[str, int]:
        """By model."""
        held: dict[str, int] = {}
        for node, pod in bookings:
            if (host := self._ledger.hosts.get(node)) and (gpu := host.profile.gpus.get(resource)):
                held[gpu.name] = held.get(gpu.name, 0) + pod.requests.get(resource, 0)
        return held


def _clearing_prices(values: _Floats, sizes: NDArray[np.int_], room: NDArray[np.int_]) -> _Floats:
    """Each model's in turn, set between the last bid that fits and the first that does not."""
    prices, by_model = [0.0] * len(room), values.T.copy()
    gains = by_model.copy()
    for _ in range(_SWEEPS):
        settled = True
        for model, gpus in enumerate(room.tolist()):
            gains[model] = 0
            bids = by_model[model] - np.maximum.reduce(gains)
            order = (-bids).argsort(kind="stable")
            fitting, price = int(sizes[order].cumsum().searchsorted(gpus, "right")), 0.0
            if fitting < len(order) and (refused := bids.item(order[fitting])) > 0:
                price = (bids.item(order[max(0, fitting - 1)]) + refused) / 2
            settled &= abs(prices[model] - price) <= _SETTLED * price
            prices[model], gains[model] = price, by_model[model] - price
        if settled:
            break
    return np.array(prices)


def _allot(
    values: _Floats, prices: _Floats, sizes: NDArray[np.int_], room: NDArray[np.int_]
) -> dict[int, int]:
    """Each gang's model. Gangs are whole, so some get their second choice, or what is left."""
    won: dict[int, int] = {}
    left, wanted = room.tolist(), sizes.tolist()
    gangs, models = np.nonzero(values)
    order = np.argsort((prices - values)[gangs, models], kind="stable")
    for gang, model in zip(gangs[order].tolist(), models[order].tolist(), strict=True):
        if gang not in won and wanted[gang] <= left[model]:
            won[gang] = model
            left[model] -= wanted[gang]
    return won
