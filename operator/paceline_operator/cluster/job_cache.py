"""The TrainingJobs as the operator knows them, and the check that their watch is alive."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from paceline_core.api import API_VERSION, PLURAL
from paceline_core.kube import ApiError, Kube, path
from paceline_core.pods import Json
from paceline_operator.cluster.slow_starts import SlowStarts
from paceline_operator.model.job import Job, read_job
from paceline_operator.model.pod import Pod
from paceline_operator.planning.plan import Refusal

_log = logging.getLogger(__name__)
RESYNC_SECONDS = 120


@dataclass
class Tracked:
    """What is only in memory. Losing it costs a repeated request, never a decision."""

    job: Job
    created: dict[str, float] = field(default_factory=dict)
    refusal: Refusal | None = None
    refusals: int = 0
    spare_at: float = 0
    """When its quota may be asked for a spare again."""
    errors: int = 0
    departed: list[Pod] = field(default_factory=list)
    logs_kept: int | None = None
    """The last attempt whose logs were copied."""
    slow_starts: SlowStarts = field(default_factory=SlowStarts)


class JobCache:
    """`changed` is called with a job that is new, differs or is gone.

    `watched` has the versions that the watch has brought.
    """

    def __init__(
        self, kube: Kube, watched: Mapping[str, int], changed: Callable[[Job], None]
    ) -> None:
        self._kube, self._watched, self._changed = kube, watched, changed
        self._by_uid: dict[str, Tracked] = {}
        self._by_namespace: dict[str, dict[str, Tracked]] = {}
        self._listed: dict[str, int] = {}
        self._gone: set[str] = set()
        """Since the last list began, which may still show them."""
        self.loaded = asyncio.Event()
        self.fresh = True
        """False once the watch has failed to bring what a list showed a whole resync ago."""

    def get(self, uid: str) -> Tracked | None:
        return self._by_uid.get(uid)

    def all(self) -> list[Job]:
        """Safe to call from another thread."""
        return [each.job for each in list(self._by_uid.values())]

    def neighbours(self, job: Job) -> Iterable[Job]:
        return (each.job for each in self._by_namespace.get(job.namespace, {}).values())

    def observe(self, body: Json) -> None:
        """Take a job from a watch, a list or a write's answer, unless a newer one is known."""
        metadata = body["metadata"]
        tracked = self._by_uid.get(metadata["uid"])
        if metadata["uid"] in self._gone:
            return
        if tracked and int(metadata["resourceVersion"]) <= int(tracked.job.version):
            return
        try:
            job = read_job(body)
        except ValueError:  # a status that someone else wrote must not stop the other jobs
            _log.exception("cannot read %s/%s", metadata["namespace"], metadata["name"])
            return
        if tracked is None:
            tracked = self._by_uid[job.uid] = Tracked(job)
            self._by_namespace.setdefault(job.namespace, {})[job.uid] = tracked
        tracked.job = job
        self._changed(job)

    def forget(self, uid: str) -> None:
        self._gone.add(uid)
        if tracked := self._by_uid.pop(uid, None):
            neighbours = self._by_namespace[tracked.job.namespace]
            del neighbours[uid]
            if not neighbours:
                del self._by_namespace[tracked.job.namespace]
            self._changed(tracked.job)

    async def run(self) -> None:
        while True:
            try:
                await self.resync()
                await asyncio.sleep(RESYNC_SECONDS)
            except ApiError as error:
                _log.warning("listing the jobs: %s", error)
                await asyncio.sleep(2)

    async def resync(self) -> None:
        """kopf's watcher can die unnoticed, and misses a deletion while it reconnects."""
        listed: dict[str, int] = {}
        self._gone.clear()
        async for page in self._kube.pages(path(PLURAL, group=API_VERSION)):
            version = int(page["metadata"]["resourceVersion"])
            for body in page["items"]:
                self.observe(body)
                listed[body["metadata"]["uid"]] = int(body["metadata"]["resourceVersion"])
        for uid, tracked in list(self._by_uid.items()):
            if uid not in listed and int(tracked.job.version) <= version:
                self.forget(uid)
        self.fresh = all(
            self._watched.get(uid, 0) >= earlier
            for uid, earlier in self._listed.items()
            if uid in self._by_uid
        )
        self._listed = listed
        self.loaded.set()
