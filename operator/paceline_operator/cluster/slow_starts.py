"""Reads the Events of pods that are slow to start. A watch would bring all of the cluster's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from paceline_core.kube import ApiError, Kube, path
from paceline_core.times import parse_time
from paceline_operator.model import obstacles
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod

_log = logging.getLogger(__name__)
_FIRST_SECONDS, _EVERY_SECONDS = 10, 20
# Each list makes the API server read all Events of the namespace.
_PODS_ASKED = 2


@dataclass
class SlowStarts:
    """What the Events of one job's pods last said."""

    look_again_at: float | None = None
    _asked_at: float = 0
    _obstacles: dict[str, tuple[str, str] | None] = field(default_factory=dict)
    """By the pod's UID, for those that were asked about last."""

    async def explain(self, kube: Kube, job: Job, pods: Sequence[Pod]) -> list[Pod]:
        """The pods, with the obstacles that only Events show."""
        attempt, self.look_again_at = job.status.attempt, None
        if not attempt or not attempt.release_time or attempt.verdict or job.status.completion_time:
            return list(pods)
        late = [pod for pod in pods if pod.attempt == attempt.number and _is_late(pod)]
        if late:
            now, first = kube.clock.now(), parse_time(attempt.release_time) + _FIRST_SECONDS
            if now >= max(first, self._asked_at + _EVERY_SECONDS):
                self._asked_at = now
                await self._ask(kube, late)
            self.look_again_at = max(first, self._asked_at + _EVERY_SECONDS)
        return [
            replace(pod, obstacle=self._obstacles.get(pod.uid)) if _is_late(pod) else pod
            for pod in pods
        ]

    async def _ask(self, kube: Kube, late: list[Pod]) -> None:
        # A pod that was blocked is asked about again. The others take turns.
        late.sort(key=lambda pod: (not self._obstacles.get(pod.uid), pod.uid in self._obstacles))
        found = {}
        try:
            for pod in late[:_PODS_ASKED]:
                about = f"involvedObject.uid={pod.uid}"
                events = await kube.get(path("events", pod.namespace), fieldSelector=about)
                found[pod.uid] = obstacles.from_events(events["items"])
        except ApiError as error:
            _log.warning("cannot read why a pod does not start: %s", error)
        else:
            self._obstacles = found


def _is_late(pod: Pod) -> bool:
    return bool(pod.node) and not (pod.started or pod.exit or pod.obstacle)
