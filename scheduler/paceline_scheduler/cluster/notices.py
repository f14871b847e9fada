"""Chooses which gangs to write to. Each write also costs the job's controller one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from paceline_core.contract import gang as contract
from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.cluster.objects import GangPod
from paceline_scheduler.queue.decisions import Wait

# A gang's pods end one by one. What is true only in between is not worth a write.
_SETTLE_SECONDS = 2
# Time for a write to show in the watch, and for a controller to create all of a gang's pods.
_LAG_SECONDS = 5
_PER_CYCLE = 50


@dataclass(frozen=True)
class Notice:
    """What to change on a gang's pods."""

    first: GangPod
    message: str
    ungate: Sequence[GangPod] = ()
    """Pods to show to node autoscalers."""
    key: str = contract.WAITING

    @property
    def is_news(self) -> bool:
        return self.message != self.written

    @property
    def written(self) -> str:
        member = self.first.member
        return member.waiting if self.key == contract.WAITING else member.not_growing


class Notices:
    """Writes to a gang only when its pods say something else than they should."""

    def __init__(self, *, autoscaling: bool) -> None:
        self._autoscaling = autoscaling
        self._due: dict[str, float] = {}
        """By the first pod's UID, for as long as its gang is out of date."""

    def due(
        self,
        waits: Mapping[Wait, str],
        undersized: Mapping[str, str],
        groups: Mapping[str, PodGroup],
        now: float,
    ) -> list[Notice]:
        """`waits` has each gang's message, in the order of the queue. `undersized` has, by name,
        why running gangs do not grow."""
        before, self._due = self._due, {}
        chosen: list[Notice] = []
        stays = (
            Notice(_first(groups[n]), why, key=contract.NOT_GROWING)
            for n, why in undersized.items()
        )
        for notice in (*self._wanted(waits, groups, now), *stays):
            pod = notice.first.pod
            if not notice.is_news and not notice.ungate:
                continue
            at = before.get(pod.uid, now + _SETTLE_SECONDS if notice.written else now)
            if at <= now and len(chosen) < _PER_CYCLE:
                chosen.append(notice)
                at = now + _LAG_SECONDS
            self._due[pod.uid] = at
        return chosen

    def _wanted(
        self, waits: Mapping[Wait, str], groups: Mapping[str, PodGroup], now: float
    ) -> Iterator[Notice]:
        for wait, message in waits.items():
            group = groups[wait.gang.name]
            shown = self._autoscaling and not wait.clearing
            needed = group.unplanned[: wait.gang.min_size] if shown else ()
            yield Notice(_first(group), message, [each for each in needed if each.member.gated])
        for group in groups.values():
            if group.obstacle and now >= _first(group).member.created_at + _LAG_SECONDS:
                yield Notice(_first(group), group.obstacle)


def _first(group: PodGroup) -> GangPod:
    return next(worker for worker in group.workers if worker.live)
