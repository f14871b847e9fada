"""Protection for a team's first waiting gang, when it is too large for the unused guarantee.

Its later teammates are within the guarantee, and would take each device that came free.
"""

from paceline_scheduler.model.records import WaitingGang
from paceline_scheduler.queue.admission import Admission
from paceline_scheduler.queue.quotas import Devices
from paceline_scheduler.queue.rivals import Rivals
from paceline_scheduler.queue.victims import bookings_of


class TeamHeads:
    """The heads during one cycle."""

    def __init__(self, admission: Admission, rivals: Rivals) -> None:
        self._admission, self._rivals = admission, rivals
        self._occupancy, self._quotas = admission.occupancy, admission.occupancy.quotas
        self._counted: set[str] = set()
        """Counting the room of a team's gangs is costly, and is done for one gang of each."""

    def qualifies(self, gang: WaitingGang) -> bool:
        """Whether the gang's later teammates could be what keeps it waiting."""
        occupancy, team = self._occupancy, self._quotas.team(gang.namespace)
        if occupancy.fits_nowhere(gang) or not occupancy.idle_quotas.within_limit(gang):
            return False
        if team.limit or occupancy.fits_soon(gang) or self._guarantee_needed(gang):
            return True
        first = team.name not in self._counted
        self._counted.add(team.name)
        return first and self._fits_without_teammates(gang)

    def protect(self, head: WaitingGang) -> None:
        """Start the gang, or keep for it the guarantee or the room, and its part of the limit."""
        admission, occupancy, quotas = self._admission, self._occupancy, self._quotas
        with occupancy.ledger.without(occupancy.leaving):
            placement = quotas.place(head)
        if placement:
            # It may have evicted its teammates for this room, which no other team must take.
            safe = not self._rivals.would_evict(head, placement)
            if safe and not admission.start_on_best_model(head):
                admission.clear_for(head, [])
        elif needed := self._guarantee_needed(head):
            quotas.reserved_guarantee[quotas.team(head.namespace).name] = needed
        elif self._fits_without_teammates(head) and not any(self._rivals.outranking(head)):
            # Beyond the guarantee it is a borrower, and does not go before a higher priority.
            admission.serve(head)
        if head.name not in admission.served:
            admission.reserve_limit(head)

    def _fits_without_teammates(self, gang: WaitingGang) -> bool:
        with self._quotas.without(bookings_of(self._occupancy.running_of_team(gang))):
            return self._occupancy.fits_soon(gang)

    def _guarantee_needed(self, gang: WaitingGang) -> Devices:
        """The devices that the gang would reclaim, were its team running nothing else."""
        if not self._admission.may_evict(gang):
            return Devices()
        return self._occupancy.devices_needed(self._occupancy.idle_quotas.within_guarantee(gang))
