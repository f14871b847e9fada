"""Keeps a gang that could not bind out of the queue for a while.

Whatever stopped it, the planner does not see. It would plan the same again at once, and the half
that does bind would hold its GPUs nearly all the time.
"""

from paceline_scheduler.cluster.gangs import PodGroup

_MAX_DOUBLINGS = 4
_FORGET_SECONDS = 3600
MESSAGE = (
    "kube-scheduler could not bind all of its workers last time, so it waits before trying again."
    " The FailedScheduling events of its last pods say why; a volume is the usual cause"
)


class BindBackoff:
    """Until when each job stays out of the queue. The time doubles with each failure."""

    def __init__(self, bind_seconds: float) -> None:
        self._bind_seconds = bind_seconds
        self._held: dict[tuple[str, str], tuple[float, int]] = {}

    def add(self, group: PodGroup, now: float) -> None:
        times = min(self._held.get(group.work, (0, 0))[1] + 1, _MAX_DOUBLINGS)
        self._held[group.work] = now + self._bind_seconds * 2**times, times

    def holds(self, group: PodGroup, now: float) -> bool:
        return bool(self._held) and now < self._held.get(group.work, (0, 0))[0]

    def failed_again(self, group: PodGroup) -> bool:
        """Once may be bad luck: another scheduler can take planned room."""
        return bool(self._held) and self._held.get(group.work, (0, 0))[1] > 1

    def forget_old(self, now: float) -> None:
        self._held = {
            key: held for key, held in self._held.items() if now < held[0] + _FORGET_SECONDS
        }
