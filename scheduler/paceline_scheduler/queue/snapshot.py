"""All that one cycle may know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from paceline_scheduler.model.records import Booking, Node, OrdinaryPod, RunningGang, WaitingGang
from paceline_scheduler.model.teams import Team
from paceline_scheduler.placement.profiles import Survey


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
    """Those that have a lower priority than some waiting gang."""
    teams: Sequence[Team] = ()
    """The oldest first."""
    recently_borrowed: Mapping[str, float] = field(default_factory=dict)
    """By team, the average speed of what it has borrowed."""
