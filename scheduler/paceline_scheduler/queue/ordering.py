"""The order of the queue: priority, then fair shares between namespaces, then shortest first."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial
from itertools import groupby

from paceline_scheduler.model.records import Booking, Gang, RunningGang, WaitingGang
from paceline_scheduler.placement.ledger import Ledger

# The attempt is a label that anyone can write, and may be any size.
_MOST_ATTEMPTS = 32


class Order(StrEnum):
    """How gangs of one priority and namespace are ordered."""

    SHORTEST = "shortest"
    FIFO = "fifo"


@dataclass(frozen=True)
class Policy:
    """The queue's settings, and the thresholds that keep gangs from going back and forth."""

    order: Order = Order.SHORTEST
    ageing: float = 0.05
    """Each second in the system counts as this many less to run, so that nobody starves."""
    restart_seconds: float = 60
    """What stopping a gang and starting it again is taken to cost."""
    bind_seconds: float = 60
    """How long a released gang may hold room before all of its workers are on nodes."""
    min_speedup: float = 1.25
    """A gang moves, reclaims or changes its GPU model only to be this many times faster."""
    min_measured_speedup: float = 1.1
    """That is enough to move to fewer nodes, or to another model, where the gang has run on it."""
    length_ratio: float = 2
    """A gang yields only to one that is this many times shorter."""
    payback_restarts: float = 5
    """A move or a yield must save this many restarts' time."""
    restarts_before_move: float = 5
    """A gang is left to run for this many restarts' time before it moves to free room."""
    restarts_before_yield: float = 2
    """A gang is left to run for this many restarts' time before it yields."""
    backoff: float = 3
    """Each earlier attempt multiplies that by this, so that no job is restarted again and again."""
    longest_backoff_seconds: float = 3 * 3600
    eviction_allowance: int = 6
    """How often a job may be evicted while no job arrives or ends."""

    @property
    def payback_seconds(self) -> float:
        return self.payback_restarts * self.restart_seconds

    def payback_in_place(self, gang: RunningGang) -> float:
        """What a change of workers must save. It costs a regrouping, and no restart."""
        seconds = gang.regrouping and gang.regrouping.seconds
        return self.payback_restarts * (seconds or self.restart_seconds)

    def yields_from(self, gang: RunningGang) -> float:
        """When the gang may first be stopped for one of its own priority."""
        return gang.released_at + self._backoffs[min(gang.attempt, _MOST_ATTEMPTS)]

    def moves_from(self, gang: RunningGang) -> float:
        return gang.released_at + self.seconds_before_move(gang.attempt)

    def seconds_before_move(self, attempt: int) -> float:
        settled = self.restarts_before_move * self.restart_seconds
        return max(settled, self._backoffs[min(attempt, _MOST_ATTEMPTS)])

    @cached_property
    def _backoffs(self) -> list[float]:
        """By attempt, how long a gang is left to run."""
        first = self.restarts_before_yield * self.restart_seconds
        grown = (first * self.backoff**attempt for attempt in range(_MOST_ATTEMPTS + 1))
        return [max(first, min(each, self.longest_backoff_seconds)) for each in grown]

    def pays(self, gang: Gang, present: float, better: float, lost: float, *, sure: bool) -> bool:
        """Whether the better step is worth a restart, and the `lost` seconds of work."""
        return self._saves(gang, present, better, self.payback_seconds + lost, sure)

    def pays_in_place(
        self, gang: RunningGang, present: float, better: float, *, sure: bool
    ) -> bool:
        """The new workers take about as long to start as a restart, and gain nothing meanwhile."""
        starting = self.restart_seconds * (1 - better / present)
        return self._saves(gang, present, better, self.payback_in_place(gang) + starting, sure)

    def _saves(self, gang: Gang, present: float, better: float, seconds: float, sure: bool) -> bool:
        speedup = min(self.min_speedup, self.min_measured_speedup) if sure else self.min_speedup
        saved = (gang.steps_left or 0) * (present - better)
        return present >= speedup * better and saved >= seconds

    def may_yield(self, gang: RunningGang, now: float) -> bool:
        return gang.resumable and not gang.protected and self.yields_from(gang) <= now

    def may_move(self, gang: RunningGang, now: float) -> bool:
        free = gang.resumable and not gang.protected and gang.is_steady(now)
        return free and self.moves_from(gang) <= now

    def may_move_in_place(self, gang: RunningGang, now: float) -> bool:
        """One whose last move came to nothing is left to restart."""
        state = gang.regrouping
        if not state or not state.seconds or not state.may_overlap or state.transfers:
            return False
        # Its newest worker must have started, and have been measured.
        settled = (
            state.changed_at + self.restart_seconds + self.restarts_before_move * state.seconds
        )
        return not gang.protected and gang.is_steady(now) and settled <= now


def remaining(gang: Gang) -> float | None:
    """Seconds of compute left at full size on the best device that it has run on."""
    steps, step = gang.steps_left, gang.best_step
    return None if steps is None or step is None else steps * step


def known_length(gang: Gang) -> float:
    """The seconds that it needs at best, or that its time limit leaves. Infinite if unknown."""
    known = remaining(gang)
    if gang.time_limit is None:
        return math.inf if known is None else known
    return gang.seconds_allowed if known is None else min(known, gang.seconds_allowed)


def length(gang: Gang) -> float:
    """A gang of unknown length is taken to be half-way, so a new one gets an early start."""
    return known if (known := known_length(gang)) < math.inf else gang.service_seconds


def rank(gang: Gang, policy: Policy) -> float:
    """Lower goes first. Ageing favours early arrivals, so the order holds as time passes."""
    if policy.order is Order.FIFO:
        return gang.queued_at
    return length(gang) + policy.ageing * gang.queued_at


def standing(gang: Gang, policy: Policy) -> tuple[float, float]:
    """Lower goes first, leaving fair shares aside."""
    return -gang.priority, rank(gang, policy)


class FairShares:
    """Each namespace's largest part of the cluster's cores, memory or GPUs of any one kind."""

    def __init__(self, ledger: Ledger, running: Iterable[RunningGang]) -> None:
        self._ledger = ledger
        self._running = running
        self._totals: dict[str, int] = {}
        self._used: defaultdict[str, defaultdict[str, int]] = defaultdict(partial(defaultdict, int))
        """By owner and resource."""

    def owner(self, namespace: str) -> str:
        """Namespaces with one owner have one share."""
        return namespace

    def add(self, namespace: str, bookings: Iterable[Booking], sign: int = 1) -> None:
        used = self._used[self.owner(namespace)]
        for _, footprint in bookings:
            for name, amount in footprint.requests.items():
                used[name] += sign * amount

    def of(self, namespace: str) -> float:
        if not self._totals:  # counted only once two namespaces compete
            hosts = self._ledger.hosts.values()
            shared = {"cpu", "memory"}.union(*(host.profile.gpus for host in hosts))
            self._totals = {r: sum(h.node.allocatable.get(r, 0) for h in hosts) for r in shared}
            for gang in self._running:
                self.add(gang.namespace, gang.bookings)
        used = self._used[self.owner(namespace)]
        return max(used[r] / (total or 1) for r, total in self._totals.items())


def in_order(
    waiting: Iterable[WaitingGang],
    shares: FairShares,
    policy: Policy,
    last: Callable[[Gang], bool] = lambda gang: False,
    reserving: Container[str] = (),
) -> Iterator[WaitingGang]:
    """Lazy: what the caller adds to `shares` between two gangs decides who is next.

    A gang named in `reserving` keeps its owner's turn, or its room would go as the shares change.
    """

    def turn(owner: str) -> tuple[bool, float, int, str]:
        position, gang = queues[owner][-1]
        share = shares.of(gang.namespace) if len(queues) > 1 else 0
        return gang.name not in reserving, share, position, owner

    ranked = sorted(
        waiting, key=lambda gang: (-gang.priority, last(gang), rank(gang, policy), gang.name)
    )
    for _, peers in groupby(ranked, key=lambda gang: gang.priority):
        queues: dict[str, list[tuple[int, WaitingGang]]] = {}
        for position, gang in reversed(list(enumerate(peers))):
            queues.setdefault(shares.owner(gang.namespace), []).append((position, gang))
        heap = [turn(owner) for owner in queues]
        heapq.heapify(heap)
        while heap:
            owner = heapq.heappop(heap)[-1]
            yield queues[owner].pop()[1]
            if queues[owner]:
                heapq.heappush(heap, turn(owner))
