"""Eviction of gangs from a GPU model that they have lost in the auction."""

from paceline_scheduler.model.records import Gang, RunningGang
from paceline_scheduler.queue.auction import Awards
from paceline_scheduler.queue.decisions import YIELDED, Evict
from paceline_scheduler.queue.occupancy import Occupancy


def evictions(occupancy: Occupancy, awards: Awards, winner: Gang) -> list[Evict] | None:
    """The evictions after which a gang fits on the model that it won. None if none do."""
    chosen = occupancy.fewest_victims(winner, candidates(occupancy, awards, winner))
    why = f"to make room for a gang that gains more from the {winner.only_model}"
    return None if chosen is None else [Evict(loser, YIELDED, why) for loser in chosen]


def candidates(occupancy: Occupancy, awards: Awards, winner: Gang) -> list[RunningGang]:
    """The losers of the winner's own auction. Those that have won another model come first."""
    losers = (
        gang
        for gang in occupancy.running
        if awards.displaced.get(gang.name) == winner.only_model
        and (gang.namespace, gang.priority) == (winner.namespace, winner.priority)
    )
    return sorted(losers, key=awards.outbid)
