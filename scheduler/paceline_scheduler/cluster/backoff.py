"""Keeps a gang that could not bind out of the queue for a while.

Whatever stopped it, the planner does not see. It would plan the same again at once, and the half
that does bind would hold its GPUs nearly all the time.
"""

from collections.abc import Iterable

from paceline_core.contract import gang
from paceline_scheduler.cluster.gangs import Group

_MAX_DOUBLINGS = 4
_FORGET_SECONDS = 3600
_MESSAGE = (
    "kube-scheduler could not bind all of its workers last time, so it waits before trying again."
    " The FailedScheduling events of its last pods say why; a volume is the usual cause"
)


class HoldBack:
    def __init__(self, bind_seconds: float) -> None:
        self._bind_seconds = bind_seconds
        self._held: dict[tuple[str, str], tuple[float, int]] = {}

    def add(self, group: Group, now: float) -> None:
        times = min(self._held.get(_work(group), (0, 0))[1] + 1, _MAX_DOUBLINGS)
        self._held[_work(group)] = now + self._bind_seconds * 2**times, times

    def apply(self, groups: Iterable[Group], now: float) -> None:
        self._held = {
            key: held for key, held in self._held.items() if now < held[0] + _FORGET_SECONDS
        }
        for group in groups if self._held else ():
            waits = group.gang is not None and group.gang.released_at is None
            if waits and now < self._held.get(_work(group), (0, 0))[0]:
                group.gang, group.obstacle = None, _MESSAGE


def _work(group: Group) -> tuple[str, str]:
    """The same for every attempt of a job, and another for one that is applied afresh."""
    pod, member = group.workers[0]
    attempt = pod.footprint.labels.get(gang.ATTEMPT)
    return pod.namespace, member.gang.removesuffix(f"-{attempt}")
