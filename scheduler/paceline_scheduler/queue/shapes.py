"""Tells which gangs would fit alike, so that a deep queue is counted once for each kind of gang.

Most anti-affinity only keeps a job's own workers apart. It names that job, and yet two such jobs
fit alike. So a selector is part of a shape only if it may pick a pod that is booked.
"""

from collections.abc import Hashable, Iterable

from paceline_scheduler.model.records import Booking, Footprint, Gang
from paceline_scheduler.model.rules import PodSelector

_Label = tuple[str, str] | None
"""None stands for a label that every pod has."""


class Shapes:
    """An index of the booked pods' labels and anti-affinity. It only grows, which is safe: a pod
    that has left can make two shapes differ, but never makes them equal."""

    def __init__(self, bookings: Iterable[Booking]) -> None:
        self._unread = list(bookings)
        self._labels: set[_Label] = {None}
        self._selectors: dict[_Label, set[PodSelector]] = {}
        self._known: dict[Gang, Hashable] = {}

    def add(self, bookings: Iterable[Booking]) -> None:
        self._unread += bookings
        self._known.clear()

    def of(self, gang: Gang) -> Hashable:
        """Equal for gangs whose `Room` is the same."""
        if (shape := self._known.get(gang)) is None:
            shape = self._known[gang] = self._work_out(gang)
        return shape

    def _work_out(self, gang: Gang) -> Hashable:
        if gang.demands:
            return tuple((self.of(role.gang), role.gang.size) for role in gang.roles)
        while self._unread:
            self._index(self._unread.pop().footprint)
        pod = gang.demand.footprint
        if not pod.anti_affinity and not self._selectors:
            return gang.needs
        repels = tuple(s for s in pod.anti_affinity if not self._labels.isdisjoint(_keys(s)))
        repelled_by = frozenset(
            selector
            for label in (None, *pod.labels.items())
            for selector in self._selectors.get(label, ())
            if selector.selects(pod.namespace, pod.labels)
        )
        return gang.needs, pod.repels(pod), repels, repelled_by

    def _index(self, pod: Footprint) -> None:
        self._labels.update(pod.labels.items())
        for selector in pod.anti_affinity:
            for label in _keys(selector):
                self._selectors.setdefault(label, set()).add(selector)


def _keys(pods: PodSelector) -> list[_Label]:
    """Each pod that the selector picks has one of these labels."""
    for requirement in pods.selector:
        if requirement.operator == "In":
            return [(requirement.key, value) for value in requirement.values]
    return [None]
