"""All that one cycle may know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from paceline_scheduler.model.records import Booking, Node, OrdinaryPod, RunningGang, WaitingGang
from paceline_scheduler.model.teams import Team
from paceline_scheduler.placement.profiles import Survey
from paceline_scheduler.queue.cooldowns import Cooldowns


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The cluster at one moment. Deciding changes nothing in it."""

    now: float
    nodes: Sequence[Node]
    survey: Survey
    bookings: Sequence[Booking]
    """Of every pod that is bound or planned, in a gang or not."""
    terminating: Sequence[Booking] = ()
    """Those of the bookings whose pods are being deleted."""
    waiting: Sequence[WaitingGang] = ()
    running: Sequence[RunningGang] = ()
    ordinary: Sequence[OrdinaryPod] = ()
    """Those that some waiting gang might evict, or wait for."""
    teams: Sequence[Team] = ()
    """The oldest first."""
    recently_borrowed: Mapping[str, float] = field(default_factory=dict)
    """By team, the average speed of what it has borrowed."""
    cooldowns: Cooldowns = field(default_factory=Cooldowns)

    def under(self, cooldowns: Cooldowns) -> Self:
        """The snapshot, with the effects of earlier evictions that the watches do not show."""
        now, gangs = self.now, [*self.waiting, *self.running]
        cooldowns = cooldowns.at(now, gangs, self.bookings, self.teams)
        kept = (booking for each in cooldowns.due_back(self.waiting, now) for booking in each.kept)
        evicted = cooldowns.evicted
        preempted = (pod.bookings[0] for pod in self.ordinary if pod.uid in evicted)
        going = [booking for gang in self.running for booking in cooldowns.going(gang)]
        running = (g.without(gone) if (gone := cooldowns.going(g)) else g for g in self.running)
        return replace(
            self,
            bookings=[*self.bookings, *kept],
            terminating=[*self.terminating, *preempted, *going],
            waiting=[
                cooldowns.on_return(gang, now)
                for gang in self.waiting
                if not cooldowns.holds_back(gang, now)
            ],
            running=[replace(g, leaving=True) if g.name in evicted else g for g in running],
            ordinary=[pod for pod in self.ordinary if pod.uid not in evicted],
            cooldowns=cooldowns,
        )
