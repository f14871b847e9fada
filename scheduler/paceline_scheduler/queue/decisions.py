"""What a cycle can decide for a gang."""

from dataclasses import dataclass

from paceline_scheduler.model.records import Booking, Gang, OrdinaryPod, RunningGang, WaitingGang
from paceline_scheduler.placement.search import Placement

PREEMPTED, YIELDED, MOVED, INCOMPLETE = "Preempted", "Yielded", "Moved", "Incomplete"
RECLAIMED = "Reclaimed"


@dataclass(frozen=True)
class Start:
    """Release a gang's pods to these nodes."""

    gang: Gang
    placement: Placement
    """For a gang that is already released in part, only its unplanned workers."""


@dataclass(frozen=True)
class Evict:
    """Evict all of a gang's pods."""

    gang: RunningGang
    reason: str
    message: str
    kept: tuple[Booking, ...] = ()
    """The room in which it is to start again, smaller."""


@dataclass(frozen=True)
class Preempt:
    """Evict a pod that is in no gang, to make room for this one."""

    gang: WaitingGang
    pod: OrdinaryPod


@dataclass(frozen=True)
class Wait:
    """Leave a gang in the queue, behind `ahead` others."""

    gang: WaitingGang
    ahead: int
    clearing: bool = False
    """Other gangs are leaving, or were evicted, to make room."""
    reserved: bool = False
    """Room is kept for it as other gangs end."""
    fits_nowhere: bool = False
    """It would not fit even if every other gang ended."""
    doubtful: bool = False
    """Evicting others would make room, but it might not bind there."""
    limited: bool = False
    """Its team's limit leaves too few devices."""
    guaranteed: bool = False
    """It is within its team's guarantee."""


Decision = Start | Evict | Preempt | Wait
