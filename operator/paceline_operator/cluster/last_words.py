"""Reads the end of a failed worker's log, where its summary hides it.

The runtime is not told of `sys.exit(3)`, so it leaves a summary with no error. Kubernetes puts the
log in a termination message only if that is empty.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from paceline_core.kube import ApiError, Kube, path
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod

# As much as Kubernetes would have shown.
_BYTES, _LINES = 2048, 80
_SECONDS, _PODS_ASKED = 5, 16


@dataclass
class LastWords:
    _by_pod: dict[str, str] = field(default_factory=dict)

    async def explain(self, kube: Kube, job: Job, pods: Sequence[Pod]) -> list[Pod]:
        """The pods, each with its log as its exit's message if that had none."""
        attempt = job.status.attempt
        if not attempt or attempt.verdict:
            self._by_pod.clear()
            return list(pods)
        silent = [pod for pod in pods if _is_silent(pod) and pod.uid not in self._by_pod]
        await asyncio.gather(*(self._read(kube, pod) for pod in silent[:_PODS_ASKED]))
        return [
            replace(pod, exit=replace(pod.exit, message=self._by_pod[pod.uid]))
            if pod.exit and pod.uid in self._by_pod
            else pod
            for pod in pods
        ]

    async def _read(self, kube: Kube, pod: Pod) -> None:
        self._by_pod[pod.uid] = ""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_SECONDS):
                log = path("pods", pod.namespace, pod.name, "log")
                end = await kube.tail(log, _BYTES, container=pod.trainer, tailLines=str(_LINES))
            self._by_pod[pod.uid] = end.decode(errors="replace")


def _is_silent(pod: Pod) -> bool:
    end = pod.exit
    return bool(end and end.summary and end.summary.is_unexplained and not pod.gone_by)
