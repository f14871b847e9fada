"""Keeps room for elastic gangs that gave some devices back, until their new pods are there."""

from collections.abc import Mapping

from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.model.records import Booking, RunningGang, WaitingGang

# From when its old pods have gone. Its job may have been deleted or suspended instead.
_RETURN_SECONDS = 45
# A pod that is stuck while terminating must not keep the room for ever.
_LONGEST_SECONDS = 900


class Shrinking:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], tuple[tuple[Booking, ...], float, float]] = {}
        """By work: the room, when it was evicted, and when its old pods were last seen."""

    def __contains__(self, group: PodGroup) -> bool:
        return bool(self._kept) and group.work in self._kept

    def add(self, group: PodGroup, kept: tuple[Booking, ...], now: float) -> None:
        self._kept[group.work] = kept, now, now

    def bookings(self, groups: Mapping[str, PodGroup], now: float) -> list[Booking]:
        """Of the gangs that are not back in the queue yet."""
        back = set()
        for group in filter(self.__contains__, groups.values()):
            kept, evicted, _ = self._kept[group.work]
            if isinstance(group.gang, WaitingGang):
                back.add(group.work)
            elif isinstance(group.gang, RunningGang) and group.gang.released_at > evicted:
                del self._kept[group.work]
            elif any(worker.pod.node and not worker.pod.ended for worker in group.workers):
                self._kept[group.work] = kept, evicted, now
        self._kept = {
            work: (kept, evicted, seen)
            for work, (kept, evicted, seen) in self._kept.items()
            if now < min(seen + _RETURN_SECONDS, evicted + _LONGEST_SECONDS)
        }
        return [b for work, (kept, _, _) in self._kept.items() if work not in back for b in kept]
