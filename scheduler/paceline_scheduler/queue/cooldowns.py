"""The timers that earlier evictions leave for later cycles. A new leader starts with none."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from paceline_scheduler.model.records import Booking, Gang, RunningGang
from paceline_scheduler.queue.decisions import INCOMPLETE, MOVED, Decision, Evict, Preempt
from paceline_scheduler.queue.ordering import Policy

# An eviction that has not shown by now was refused, by a budget say.
_EVICTION_SECONDS = 30
# A gang that was moved must be back in the queue before its new room is offered to another.
_BETWEEN_MOVES_SECONDS = 60
_PREEMPT_AGAIN_SECONDS, _PREEMPT_DOUBLINGS = 15, 6
_BIND_DOUBLINGS, _FORGET_BIND_SECONDS = 3, 3600
# From when its old pods have gone. Its job may have been deleted or suspended instead.
_RETURN_SECONDS = 45
# A pod that is stuck while terminating must not keep the room for ever.
_LONGEST_KEPT_SECONDS = 900


class _Backoff(NamedTuple):
    until: float = 0
    times: int = 0

    def again(self, seconds: float, doublings: int, now: float) -> "_Backoff":
        return _Backoff(now + seconds * 2 ** min(self.times, doublings), self.times + 1)


_NEVER = _Backoff()


class _Shrunk(NamedTuple):
    eviction: Evict
    at: float
    pods_seen: float
    """When its old pods were last on their nodes."""


@dataclass(frozen=True)
class Cooldowns:
    """Whoever runs cycles calls `Snapshot.under` before each, and `after` with its decisions."""

    evicted: Mapping[str, float] = field(default_factory=dict)
    """By a gang's name or an ordinary pod's UID, until when it counts as leaving."""
    failed_binds: Mapping[str, _Backoff] = field(default_factory=dict)
    """By job. The planner does not see what stopped it, and would plan the same again at once."""
    preemptions: Mapping[str, _Backoff] = field(default_factory=dict)
    """By gang. Other schedulers do not know whom cleared room is for, and may keep taking it."""
    shrunk: Mapping[str, _Shrunk] = field(default_factory=dict)
    """By job, for elastic gangs that gave some devices back. The rest are kept for them."""
    next_move: float = 0

    def after(self, decisions: Sequence[Decision], policy: Policy, now: float) -> Self:
        evictions = [each for each in decisions if isinstance(each, Evict)]
        preemptions = [each for each in decisions if isinstance(each, Preempt)]
        gone = [each.gang.name for each in evictions] + [each.pod.uid for each in preemptions]
        failed = {
            job: self.failed_binds.get(job, _NEVER).again(
                2 * policy.bind_seconds, _BIND_DOUBLINGS, now
            )
            for job in (each.gang.job for each in evictions if each.reason == INCOMPLETE)
        }
        preempting = {
            name: self.preemptions.get(name, _NEVER).again(
                _PREEMPT_AGAIN_SECONDS, _PREEMPT_DOUBLINGS, now
            )
            for name in (each.gang.name for each in preemptions)
        }
        shrunk = {each.gang.job: _Shrunk(each, now, now) for each in evictions if each.kept}
        moved = any(each.reason == MOVED for each in evictions)
        return replace(
            self,
            evicted={**self.evicted, **dict.fromkeys(gone, now + _EVICTION_SECONDS)},
            failed_binds={**self.failed_binds, **failed},
            preemptions={**self.preemptions, **preempting},
            shrunk={**self.shrunk, **shrunk},
            next_move=now + _BETWEEN_MOVES_SECONDS if moved else self.next_move,
        )

    def at(self, now: float, gangs: Sequence[Gang], bookings: Sequence[Booking]) -> Self:
        """The cooldowns that have not run out, in a cluster with these gangs and pods."""
        names = {gang.name for gang in gangs} if self.preemptions else set()
        return replace(
            self,
            evicted={name: until for name, until in self.evicted.items() if now < until},
            failed_binds={
                job: backoff
                for job, backoff in self.failed_binds.items()
                if now < backoff.until + _FORGET_BIND_SECONDS
            },
            preemptions={name: each for name, each in self.preemptions.items() if name in names},
            shrunk=self._still_shrunk(now, gangs, bookings) if self.shrunk else {},
        )

    def holds_back(self, gang: Gang, now: float) -> bool:
        """Whether the gang stays out of the queue, because its job could not bind."""
        return now < self.failed_binds.get(gang.job, _NEVER).until

    def keeps_failing_to_bind(self, gang: Gang) -> bool:
        """Once may be bad luck: another scheduler can take planned room."""
        return self.failed_binds.get(gang.job, _NEVER).times > 1

    def may_preempt_pods(self, gang: Gang, now: float) -> bool:
        return now >= self.preemptions.get(gang.name, _NEVER).until

    def kept_room(self, waiting: Iterable[Gang]) -> list[Booking]:
        """The room of the shrunk gangs that are not back in the queue yet."""
        back = {gang.job for gang in waiting} if self.shrunk else set()
        return [
            b for job, each in self.shrunk.items() if job not in back for b in each.eviction.kept
        ]

    def _still_shrunk(
        self, now: float, gangs: Sequence[Gang], bookings: Sequence[Booking]
    ) -> dict[str, _Shrunk]:
        released = {gang.job: gang.released_at for gang in gangs if isinstance(gang, RunningGang)}
        left = {}
        for job, (eviction, at, seen) in self.shrunk.items():
            if any(booking in bookings for booking in eviction.gang.bookings):
                seen = now
            in_time = now < min(seen + _RETURN_SECONDS, at + _LONGEST_KEPT_SECONDS)
            if in_time and released.get(job, at) <= at:
                left[job] = _Shrunk(eviction, at, seen)
        return left
