"""Room for the newcomers of gangs that regroup. Nobody is evicted for one."""

from dataclasses import replace

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue.occupancy import Occupancy


def replace_lost(occupancy: Occupancy, gang: RunningGang) -> None:
    """Give a gang the workers that it needs. Until their pods and the room are there, keep it."""
    state = gang.regrouping
    if not state or not state.needed or not _may_join(occupancy, gang):
        return
    if state.newcomers >= state.needed and (
        placement := _place(occupancy, gang, state.needed, state.needed)
    ):
        occupancy.complete(gang, placement)
        return
    with occupancy.ledger.without(occupancy.leaving):
        placement = _place(occupancy, gang, state.needed, state.needed)
    if placement:
        occupancy.keep(placement.bookings(gang), 0)


def _may_join(occupancy: Occupancy, gang: RunningGang) -> bool:
    cooldowns = occupancy.cooldowns
    if not gang.regrouping or gang.regrouping.seconds is None or gang.name in cooldowns.shrinking:
        return False
    return not cooldowns.holds_back(gang, occupancy.now)


def _place(occupancy: Occupancy, gang: RunningGang, least: int, most: int) -> Placement | None:
    return occupancy.quotas.place(replace(gang, size=most, min_size=least, unplanned=most))
