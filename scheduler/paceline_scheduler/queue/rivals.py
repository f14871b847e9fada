"""The waiting gangs that would evict a guaranteed gang, were it to borrow ahead of them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, takewhile

from paceline_scheduler.model.records import Gang, WaitingGang
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue.admission import Admission
from paceline_scheduler.queue.ordering import standing

# Only the head of the queue evicts, so only so many are asked whether they would.
_ASKED = 16


class Rivals:
    """The rivals during one cycle. A gang that has been served is none."""

    def __init__(self, admission: Admission, waiting: Sequence[WaitingGang]) -> None:
        self._occupancy, self._quotas = admission.occupancy, admission.occupancy.quotas
        self._served, self._waiting = admission.served, waiting
        self.owners: list[WaitingGang] = []
        """The gangs within a guarantee that were put off, and may yet reclaim."""

    def would_evict(self, gang: Gang, placement: Placement, others: Iterable[Gang] = ()) -> bool:
        """Whether the gang would borrow there the room of an owner, or of one of the others."""
        quotas = self._quotas
        if quotas.covers(gang, placement):
            return False
        team = quotas.team(gang.namespace)
        owners = (g for g in self.owners if quotas.team(g.namespace) is not team)
        owed = (v for g in owners if g.name not in self._served for v in quotas.within_guarantee(g))
        rivals = list(islice(chain(owed, others), _ASKED))
        return self._occupancy.crowds_out(placement.bookings(gang), rivals)

    def outranking(self, gang: Gang) -> Iterator[WaitingGang]:
        """The gangs of a higher priority that could start, as their limits leave them."""
        for other in takewhile(lambda other: other.priority > gang.priority, self._by_priority):
            if other.name not in self._served:
                versions = self._quotas.within_limit(other)
                yield from (each for each in versions if not self._occupancy.fits_nowhere(each))

    @cached_property
    def _by_priority(self) -> list[WaitingGang]:
        return sorted(self._waiting, key=lambda gang: standing(gang, self._occupancy.policy))
