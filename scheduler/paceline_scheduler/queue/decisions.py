"""What a cycle can decide for a gang."""

from dataclasses import dataclass
from enum import Enum, auto

from paceline_scheduler.model.records import Booking, Gang, OrdinaryPod, RunningGang, WaitingGang
from paceline_scheduler.placement.search import Placement

PREEMPTED, YIELDED, MOVED, INCOMPLETE = "Preempted", "Yielded", "Moved", "Incomplete"
RECLAIMED = "Reclaimed"


@dataclass(frozen=True)
class Start:
    """Release a gang's pods to these nodes."""

    gang: Gang
    placement: Placement
    """For a gang that is already released in part, only its unplanned workers or its newcomers."""
    succeeding: tuple[int, ...] = ()
    """For a move: the indices of the workers whose successors these are."""


@dataclass(frozen=True)
class Relocate:
    """Ask for successors to some of a gang's workers. Each leaves when its own has joined."""

    gang: RunningGang
    leaving: tuple[Booking, ...]
    nodes: tuple[str, ...]
    """One for each of those."""
    message: str


@dataclass(frozen=True)
class Evict:
    """Evict a gang's pods: all of them, or some while the rest train on."""

    gang: RunningGang
    reason: str
    message: str
    kept: tuple[Booking, ...] = ()
    """The room in which it is to start again: smaller, or where it is moved to."""
    trying: str = ""
    """The GPU model that it is moved to try."""
    only: tuple[Booking, ...] = ()
    """The workers that go, if the gang regroups without them."""

    @property
    def gone(self) -> tuple[Booking, ...]:
        return self.only or self.gang.bookings

    @property
    def has_destination(self) -> bool:
        return self.reason == MOVED and bool(self.kept)


@dataclass(frozen=True)
class Preempt:
    """Evict a pod that is in no gang, to make room for this one."""

    gang: WaitingGang
    pod: OrdinaryPod
    reclaims: bool = False
    """By a guarantee, which no disruption budget stops."""

    @property
    def gone(self) -> tuple[Booking, ...]:
        return self.pod.bookings


class WaitReason(Enum):
    """Why a gang stays in the queue."""

    NO_ROOM = auto()
    CLEARING = auto()
    """Other gangs are leaving, or were evicted, to make room."""
    RECLAIMING = auto()
    """Borrowers are leaving its team's guaranteed devices."""
    CANNOT_RECLAIM = auto()
    """It is within its team's guarantee, but evicting borrowers makes no room."""
    MIGHT_NOT_BIND = auto()
    """Evicting others would make room, but it might not bind there."""
    WHOLE_NODES = auto()
    """It would fit scattered, but ends sooner if it waits for fewer nodes."""
    AT_LIMIT = auto()
    """Its team's limit leaves too few devices."""
    BEHIND_TEAMMATE = auto()
    """What its team's limit leaves is kept for an earlier gang of the team."""
    FITS_NOWHERE = auto()
    """It would not fit even if every other gang ended."""


@dataclass(frozen=True)
class Wait:
    """Leave a gang in the queue, behind `ahead` others."""

    gang: WaitingGang
    ahead: int
    reason: WaitReason
    reserved: bool = False
    """Room is kept for it as other gangs end."""

    @property
    def clearing(self) -> bool:
        return self.reason in (WaitReason.CLEARING, WaitReason.RECLAIMING)

    @property
    def fits_nowhere(self) -> bool:
        return self.reason is WaitReason.FITS_NOWHERE


Eviction = Evict | Preempt
Decision = Start | Relocate | Eviction | Wait
