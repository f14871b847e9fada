"""When each waiting gang is expected to start: the planner's own cycles, played forward.

It goes by the time left that gangs report. One that reports none is taken never to end, and
nothing is known of those that will be submitted meanwhile. Cycles are costly, so the back of the
queue, and all of it on a large cluster, gets the rough forecast.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paceline_scheduler.model.records import Booking, Gang, Regrouping, RunningGang, others_than
from paceline_scheduler.queue import progress, rough_forecast, team_shares
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Evict, Preempt, Start, Wait
from paceline_scheduler.queue.snapshot import Snapshot

# A cycle's cost grows with the nodes, gangs and pods. This much of it is about a second's work.
_WORK, _FEWEST_CYCLES = 25_000, 20
_PODS_PER_GANG = 8
# Lengths come from users' code, and may be anything.
_HORIZON_SECONDS = 366 * 86400


def expected_starts(cycle: Cycle) -> Iterator[tuple[str, float]]:
    """Gangs' names and the seconds until they start, as far as that can be told.

    `cycle` has decided.
    """
    return ((name, seconds) for name, seconds in _starts(cycle) if seconds < _HORIZON_SECONDS)


def _starts(cycle: Cycle) -> Iterator[tuple[str, float]]:
    first, future = cycle.snapshot, _Future(cycle)
    pending = {wait.gang.name for wait in _hopeful(cycle)}
    gangs = len(first.waiting) + len(first.running) + len(first.bookings) // _PODS_PER_GANG
    cycles = _WORK // (len(first.nodes) + gangs or 1)
    for _ in range(cycles if cycles >= _FEWEST_CYCLES else 0):
        if not pending or (snapshot := future.after(cycle)) is None:
            return
        cycle = Cycle(snapshot, cycle.occupancy.policy)
        for decision in cycle.decide():
            if isinstance(decision, Start) and decision.gang.name in pending:
                pending.remove(decision.gang.name)
                yield decision.gang.name, snapshot.now - first.now
    for name, seconds in rough_forecast.starts(cycle.occupancy, _hopeful(cycle)) if pending else ():
        if name in pending:
            yield name, cycle.snapshot.now - first.now + seconds


def _hopeful(cycle: Cycle) -> list[Wait]:
    return [each for each in cycle.decisions if isinstance(each, Wait) and not each.fits_nowhere]


def _settled(gang: RunningGang) -> RunningGang:
    """It is taken to keep the workers that it has, unless it must give some back."""
    state = gang.regrouping and Regrouping(seconds=gang.regrouping.seconds, changed_at=math.inf)
    size = max(gang.min_size, len(gang.bookings)) if state else gang.size
    return replace(gang, size=size, unplanned=0, unbound_since=None, regrouping=state)


class _Future:
    """The cluster as it would be if every gang did as predicted."""

    def __init__(self, cycle: Cycle) -> None:
        snapshot = cycle.snapshot
        self._now, self._bookings = snapshot.now, list(snapshot.bookings)
        # Half of a restart is taken to go to saving and exiting, and half to starting.
        self._half_restart = cycle.occupancy.policy.restart_seconds / 2
        self._waiting = {gang.name: gang for gang in snapshot.waiting}
        self._running = {gang.name: _settled(gang) for gang in snapshot.running}
        self._ordinary = list(snapshot.ordinary)
        self._terminating = [(self._now + self._half_restart, b) for b in snapshot.terminating]
        self._until: dict[str, float] = {}
        """By running gang, when it ends or has left. Infinite if that is unknown."""

    def after(self, cycle: Cycle) -> Snapshot | None:
        """Carry out the cycle's decisions, and go on until room is freed. None if none ever is."""
        self._apply(cycle)
        moment = min([math.inf, *self._until.values(), *(at for at, _ in self._terminating)])
        if moment == math.inf:
            return None
        recent = cycle.snapshot.recently_borrowed
        recent = team_shares.averaged(recent, cycle.quotas, moment - self._now)
        self._advance(moment)
        return replace(
            cycle.snapshot,
            now=moment,
            bookings=list(self._bookings),
            terminating=[booking for _, booking in self._terminating],
            waiting=list(self._waiting.values()),
            running=list(self._running.values()),
            ordinary=list(self._ordinary),
            recently_borrowed=recent,
        )

    def _apply(self, cycle: Cycle) -> None:
        gone, started = self._now + self._half_restart, set()
        for decision in cycle.decisions:
            match decision:
                case Start(Gang(name=name) as gang, placement) if name in self._waiting:
                    bookings = placement.bookings(gang)
                    self._running[name] = self._waiting.pop(name).running(bookings, self._now)
                    self._bookings += bookings
                    started.add(name)
                case Start(Gang(name=name) as gang, placement) if self._running[name].regrouping:
                    bookings = placement.bookings(gang)
                    self._resize(name, self._running[name].bookings + bookings)
                    self._bookings += bookings
                case Evict(Gang(name=name), only=only) if only:
                    self._resize(name, others_than(self._running[name].bookings, only))
                    self._terminating += [(gone, booking) for booking in only]
                case Evict(Gang(name=name)):
                    self._running[name] = replace(self._running[name], leaving=True)
                    self._until[name] = gone
                case Preempt(_, pod):
                    self._ordinary.remove(pod)
                    self._terminating.append((gone, pod.bookings[0]))
        for name in self._running.keys() - self._until.keys():
            running = self._running[name]
            work = 0 if running.leaving else progress.seconds_left(cycle.ledger, running)
            self._until[name] = work + (gone if running.leaving or name in started else self._now)

    def _resize(self, name: str, bookings: tuple[Booking, ...]) -> None:
        self._running[name] = _settled(replace(self._running[name], bookings=bookings))
        self._until.pop(name, None)

    def _advance(self, moment: float) -> None:
        self._release([booking for at, booking in self._terminating if at <= moment])
        self._terminating = [each for each in self._terminating if each[0] > moment]
        for name, gang in list(self._running.items()):
            if self._until[name] > moment:
                self._running[name] = self._worked(gang, moment)
                continue
            del self._running[name], self._until[name]
            self._release(gang.bookings)
            if gang.leaving and gang.steps_left != 0:
                self._waiting[name] = replace(gang.waiting(), attempt=gang.attempt + 1)
        self._now = moment

    def _worked(self, gang: RunningGang, moment: float) -> RunningGang:
        seconds, steps = moment - self._now, gang.steps_left
        if steps and not gang.leaving:
            steps *= 1 - seconds / (self._until[gang.name] - self._now)
        return gang.progressed(steps_left=steps, service_seconds=gang.service_seconds + seconds)

    def _release(self, bookings: Sequence[Booking]) -> None:
        for booking in bookings:
            self._bookings.remove(booking)
