"""Finishes or undoes the submissions that their commands left half made."""

import logging

from paceline_core.api import API_VERSION, PLURAL
from paceline_core.contract import submission
from paceline_core.kube import ApiError, Kube, path
from paceline_operator.cluster.work_queue import WorkQueue
from paceline_operator.model.job import Job
from paceline_operator.planning import abandonment

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 5


class Submissions:
    def __init__(self, kube: Kube) -> None:
        self._kube, self._queue = kube, WorkQueue()

    def hear(self, job: Job) -> None:
        if mark := job.submission:
            self._queue.add_after(
                f"{job.namespace}/{mark.name}", mark.until - self._kube.clock.now()
            )

    async def run(self) -> None:
        while True:
            key = await self._queue.take()
            try:
                if again := await self._settle(*key.split("/")):
                    self._queue.add_after(key, again - self._kube.clock.now())
            except ApiError as error:
                _log.warning("settling the submission %s: %s", key, error)
                self._queue.add_after(key, _RETRY_SECONDS)
            self._queue.done(key)

    async def _settle(self, namespace: str, name: str) -> float | None:
        """From a fresh list: a cache might lack the write that committed them."""
        jobs = path(PLURAL, namespace, group=API_VERSION)
        members = await self._kube.metadata(jobs, labelSelector=f"{submission.ID}={name}")
        decided = abandonment.settle(members, self._kube.clock.now())
        for job in decided.release:
            await self._kube.patch(f"{jobs}/{job['name']}", submission.RELEASE)
        for job in decided.delete:
            await self._kube.delete(f"{jobs}/{job['name']}", job["uid"])
        return decided.look_again_at
