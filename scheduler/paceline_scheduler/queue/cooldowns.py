"""The timers and counts that earlier evictions leave for later cycles. A new leader has none.

Each eviction lowers its victim's allowance, and only an arrival, an end or a change of teams
renews that. So evictions stop, whatever the reasons to evict make of each other.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from paceline_scheduler.model.records import Booking, Gang, RunningGang, WaitingGang, others_than
from paceline_scheduler.model.teams import Team
from paceline_scheduler.queue.decisions import (
    INCOMPLETE,
    MOVED,
    Decision,
    Evict,
    Preempt,
    Relocate,
    Wait,
    WaitReason,
)
from paceline_scheduler.queue.ordering import Policy

# An eviction that has not shown by now was refused, by a budget say.
_EVICTION_SECONDS = 30
# A gang that was moved must be back in the queue before its new room is offered to another.
_BETWEEN_MOVES_SECONDS = 60
_PREEMPT_AGAIN_SECONDS, _PREEMPT_DOUBLINGS = 15, 6
_BIND_DOUBLINGS, _FORGET_BIND_SECONDS = 3, 3600
# An evicted job is due back within this time of its old pods' going. It may have been deleted.
_RETURN_SECONDS = 45
# A pod that is stuck while terminating must not keep room for ever.
_FORGET_EVICTED_SECONDS = 900


class _Backoff(NamedTuple):
    until: float = 0
    times: int = 0

    def again(self, seconds: float, doublings: int, now: float) -> "_Backoff":
        return _Backoff(now + seconds * 2 ** min(self.times, doublings), self.times + 1)


_NEVER = _Backoff()


class _Returning(NamedTuple):
    eviction: Evict
    at: float
    due: float
    """Until when its next gang is expected in the queue."""


class _Shrinking(NamedTuple):
    staying: tuple[Booking, ...]
    until: float


@dataclass(frozen=True)
class Cooldowns:
    """Whoever runs cycles calls `Snapshot.under` before each, and `after` with its decisions."""

    evicted: Mapping[str, float] = field(default_factory=dict)
    """By a gang's name or an ordinary pod's UID, until when it counts as leaving."""
    shrinking: Mapping[str, _Shrinking] = field(default_factory=dict)
    """By gang, until the watch shows that the workers which were evicted alone are going."""
    failed_binds: Mapping[str, _Backoff] = field(default_factory=dict)
    """By job. The planner does not see what stopped it, and would plan the same again at once."""
    preemptions: Mapping[str, _Backoff] = field(default_factory=dict)
    """By gang. Other schedulers do not know whom cleared room is for, and may keep taking it."""
    returning: Mapping[str, _Returning] = field(default_factory=dict)
    """By job, for those that were evicted and have not started again."""
    next_move: float = 0
    reserving: frozenset[str] = frozenset()
    """The gangs for which the last cycle reserved or cleared room."""
    clearing: frozenset[str] = frozenset()
    """Those of them for which others are leaving."""
    holding_out: Mapping[str, float] = field(default_factory=dict)
    """By waiting gang, when it first declined scattered room."""
    trials: frozenset[tuple[str, str]] = frozenset()
    """Jobs and the models that they have tried. A trial that taught nothing is not repeated."""
    roster: frozenset[Hashable] = frozenset()
    """The jobs and the teams."""
    allowances: Mapping[str, int] = field(default_factory=dict)
    """By job, how often it may still be evicted for this roster. Absent if it has not been yet."""

    def after(self, decisions: Sequence[Decision], policy: Policy, now: float) -> Self:
        evictions = [each for each in decisions if isinstance(each, Evict)]
        preemptions = [each for each in decisions if isinstance(each, Preempt)]
        whole = [each for each in evictions if not each.only]
        shrinking = {
            e.gang.name: _Shrinking(others_than(e.gang.bookings, e.only), now + _EVICTION_SECONDS)
            for e in evictions
            if e.only
        }
        gone = [each.gang.name for each in whole] + [each.pod.uid for each in preemptions]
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
        returning = {e.gang.job: _Returning(e, now, now + _RETURN_SECONDS) for e in whole}
        # An eviction that is asked for again, because it was refused, counts once.
        counted = [each.gang.job for each in evictions if each.reason != INCOMPLETE]
        relocated = [each.gang.job for each in decisions if isinstance(each, Relocate)]
        allowances = {
            job: self.allowances.get(job, policy.eviction_allowance) - 1
            for job in (*counted, *relocated)
            if job not in self.returning
        }
        waits = [each for each in decisions if isinstance(each, Wait)]
        holding_out = {
            wait.gang.name: self.holding_out.get(wait.gang.name, now)
            for wait in waits
            if wait.reason is WaitReason.WHOLE_NODES or wait.gang.name in self.holding_out
        }
        moved = relocated or any(each.reason == MOVED for each in evictions)
        return replace(
            self,
            evicted={**self.evicted, **dict.fromkeys(gone, now + _EVICTION_SECONDS)},
            shrinking={**self.shrinking, **shrinking},
            failed_binds={**self.failed_binds, **failed},
            preemptions={**self.preemptions, **preempting},
            returning={**self.returning, **returning},
            allowances={**self.allowances, **allowances},
            reserving=frozenset(w.gang.name for w in waits if w.reserved or w.clearing),
            clearing=frozenset(wait.gang.name for wait in waits if wait.clearing),
            holding_out=holding_out,
            trials=self.trials.union((e.gang.job, e.trying) for e in evictions if e.trying),
            next_move=now + _BETWEEN_MOVES_SECONDS if moved else self.next_move,
        )

    def at(
        self, now: float, gangs: Sequence[Gang], bookings: Sequence[Booking], teams: Sequence[Team]
    ) -> Self:
        """The cooldowns that have not run out, in a cluster with these gangs, pods and teams."""
        names = {gang.name for gang in gangs} if self.preemptions else set()
        returning = self._still_returning(now, gangs, bookings) if self.returning else {}
        roster = frozenset((*(gang.job for gang in gangs), *returning, *teams))
        return replace(
            self,
            evicted={name: until for name, until in self.evicted.items() if now < until},
            shrinking={
                gang.name: self.shrinking[gang.name]
                for gang in (gangs if self.shrinking else ())
                if self.going(gang) and now < self.shrinking[gang.name].until
            },
            failed_binds={
                job: backoff
                for job, backoff in self.failed_binds.items()
                if now < backoff.until + _FORGET_BIND_SECONDS
            },
            preemptions={name: each for name, each in self.preemptions.items() if name in names},
            returning=returning,
            roster=roster,
            trials=frozenset(trial for trial in self.trials if trial[0] in roster),
            allowances=self.allowances if roster == self.roster else {},
        )

    def going(self, gang: Gang) -> tuple[Booking, ...]:
        """Its workers that were evicted alone, and still seem to run."""
        if not (entry := self.shrinking.get(gang.name)) or not isinstance(gang, RunningGang):
            return ()
        return others_than(gang.bookings, entry.staying)

    def holds_back(self, gang: Gang, now: float) -> bool:
        """Whether none of its pods is released, because the last could not bind."""
        return now < self.failed_binds.get(gang.job, _NEVER).until

    def keeps_failing_to_bind(self, gang: Gang) -> bool:
        """Once may be bad luck: another scheduler can take planned room."""
        return self.failed_binds.get(gang.job, _NEVER).times > 1

    def may_preempt_pods(self, gang: Gang, now: float) -> bool:
        return now >= self.preemptions.get(gang.name, _NEVER).until

    def is_pinned(self, gang: Gang) -> bool:
        return self.allowances.get(gang.job, 1) <= 0

    def on_return(self, gang: WaitingGang, now: float) -> WaitingGang:
        """The gang with its claim to the room that was kept for it, if any was."""
        entry = self.returning.get(gang.job)
        if not entry or not entry.eviction.kept or now >= entry.due:
            return gang
        if entry.eviction.has_destination:
            return replace(gang, destination=tuple(node for node, _ in entry.eviction.kept))
        return replace(gang, shrunk=True)

    def due_back(self, present: Iterable[Gang], now: float) -> list[Evict]:
        """The evictions of the jobs that are not present, and will queue again shortly."""
        back = {gang.job for gang in present} if self.returning else set()
        due = (entry.eviction for entry in self.returning.values() if now < entry.due)
        return [eviction for eviction in due if eviction.gang.job not in back]

    def _still_returning(
        self, now: float, gangs: Sequence[Gang], bookings: Sequence[Booking]
    ) -> dict[str, _Returning]:
        released = {gang.job: gang.released_at for gang in gangs if isinstance(gang, RunningGang)}
        pods = defaultdict(list)
        for node, pod in bookings:
            pods[node].append(pod)
        left = {}
        for job, (eviction, at, due) in self.returning.items():
            if any(pod in pods[node] for node, pod in eviction.gang.bookings):
                due = now + _RETURN_SECONDS
            if now < at + _FORGET_EVICTED_SECONDS and released.get(job, at) <= at:
                left[job] = _Returning(eviction, at, due)
        return left
