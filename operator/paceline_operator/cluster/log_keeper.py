"""Copies the end of an attempt's logs before its pods go, and when the job ends.

A first copy is stored before any pod is deleted. The last words of the workers that were still
running follow once they have exited. A log that cannot be read never holds up a job for long.
"""

import asyncio
import logging
from collections.abc import Collection, Container, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from paceline_core.api import kept_logs
from paceline_core.api.status import Attempt
from paceline_core.kube import ApiError, Kube, path
from paceline_operator.builders import manifests
from paceline_operator.cluster.job_cache import Tracked
from paceline_operator.model import history
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod

T = TypeVar("T")
_log = logging.getLogger(__name__)
_READ_SECONDS, _FOLLOW_SECONDS = 10, 600
# A pod that has stopped goes the moment that it is deleted. One that runs takes a while.
_HOLD_STOPPED_SECONDS, _HOLD_RUNNING_SECONDS = 15, 1
# These share the client's connections with the watches and the Lease.
_READS_AT_ONCE, _FOLLOWS_AT_ONCE, _FOLLOWS_A_GANG = 16, 32, 8


class LogKeeper:
    def __init__(self, kube: Kube, tasks: asyncio.TaskGroup, lost_nodes: Container[str]) -> None:
        self._kube, self._tasks, self._lost = kube, tasks, lost_nodes
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._follows = asyncio.Semaphore(_FOLLOWS_AT_ONCE)

    async def keep(self, tracked: Tracked, pods: Sequence[Pod], doomed: Collection[Pod]) -> None:
        """Return when `doomed` may be deleted. It acts once for each attempt that has ended."""
        job, attempt = tracked.job, tracked.job.status.attempt
        if not attempt or not attempt.verdict or tracked.logs_kept == attempt.number:
            return
        # A pod that has stopped goes without notice when its node is drained.
        if not (doomed or job.status.completion_time or any(pod.gone_by for pod in pods)):
            return
        tracked.logs_kept = attempt.number
        if attempt.number >= history.LENGTH:
            self._spawn(job, self._delete(job, attempt.number - history.LENGTH))
        if chosen := self._choose(attempt, pods):
            size = kept_logs.bytes_for_each(len(chosen))
            first = self._spawn(job, self._copy(job, attempt.number, chosen, size))
            if running := [pod for pod in chosen if not pod.exit][:_FOLLOWS_A_GANG]:
                self._spawn(job, self._complete(job, attempt.number, running, size, first))
            vanishing = any(pod.stopped for pod in doomed)
            hold = _HOLD_STOPPED_SECONDS if vanishing else _HOLD_RUNNING_SECONDS
            await asyncio.wait([first], timeout=hold)

    def _choose(self, attempt: Attempt, pods: Sequence[Pod]) -> list[Pod]:
        """In a large gang: the worker to blame, the first, those that failed, and then the rest."""
        culprit = attempt.verdict and attempt.verdict.worker

        def order(pod: Pod) -> tuple[bool, bool, bool, int]:
            return pod.index != culprit, pod.index > 0, not (pod.exit and pod.exit.code), pod.index

        ran = (p for p in pods if p.attempt == attempt.number and (p.started or p.exit))
        readable = (pod for pod in ran if pod.node not in self._lost and not pod.rejection)
        newest = {pod.index: pod for pod in sorted(readable, key=lambda pod: pod.generation)}
        return sorted(newest.values(), key=order)[: kept_logs.MAX_WORKERS]

    async def _copy(
        self, job: Job, number: int, pods: Sequence[Pod], size: int
    ) -> dict[int, bytes]:
        logs = await self._read_all(pods, size, follow=False)
        if logs:
            await self._create(job, number, logs)
        return logs

    async def _complete(
        self,
        job: Job,
        number: int,
        pods: Sequence[Pod],
        size: int,
        first: asyncio.Task[dict[int, bytes] | None],
    ) -> None:
        last_words = await self._read_all(pods, size, follow=True)
        # Without a first copy of our own, an earlier operator's may be there, and have more.
        if (before := await first) is not None and (logs := before | last_words) != before:
            await self._delete(job, number)
            await self._create(job, number, logs)

    async def _read_all(self, pods: Sequence[Pod], size: int, *, follow: bool) -> dict[int, bytes]:
        texts = await asyncio.gather(*(self._read(pod, size, follow) for pod in pods))
        return {pod.index: text for pod, text in zip(pods, texts, strict=True) if text}

    async def _read(self, pod: Pod, size: int, follow: bool) -> bytes:
        slots, limit = (self._follows, _FOLLOW_SECONDS) if follow else (self._reads, _READ_SECONDS)
        try:
            async with slots, asyncio.timeout(limit):
                return await self._kube.tail(
                    path("pods", pod.namespace, pod.name, "log"),
                    size,
                    container=(pod.exit and pod.exit.container) or pod.trainer,
                    tailLines=str(kept_logs.MAX_LINES),
                    follow=str(follow),
                )
        except (ApiError, TimeoutError) as error:
            _log.info("no log of %s/%s: %s", pod.namespace, pod.name, str(error) or "timed out")
            return b""

    async def _create(self, job: Job, number: int, logs: Mapping[int, bytes]) -> None:
        await self._kube.create(
            path("configmaps", job.namespace), manifests.logs(job, number, logs)
        )

    async def _delete(self, job: Job, number: int) -> None:
        await self._kube.delete(path("configmaps", job.namespace, job.logs_name(number)), None)

    def _spawn(self, job: Job, work: Coroutine[Any, Any, T]) -> asyncio.Task[T | None]:
        async def guarded() -> T | None:
            try:
                return await work
            except ApiError as error:
                if error.status != 409:
                    _log.warning("keeping the logs of %s/%s: %s", job.namespace, job.name, error)
                return None

        return self._tasks.create_task(guarded())
