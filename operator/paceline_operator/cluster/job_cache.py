"""The TrainingJobs as the operator knows them, and the check that their watch is alive."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline_core.api import API_VERSION, PLURAL
from paceline_core.kube import ApiError, Kube, path
from paceline_core.pods import Json
from paceline_operator.cluster.last_words import LastWords
from paceline_operator.cluster.slow_starts import SlowStarts
from paceline_operator.model.job import Job, read_job
from paceline_operator.model.pod import Pod
from paceline_operator.planning.records import Refusal

_log = logging.getLogger(__name__)
_ALL = path(PLURAL, group=API_VERSION)
RESYNC_SECONDS = 120
PAGE_SIZE = 50
"""For lists of jobs and pods, each of which may be hundreds of KiB."""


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
    released_groups: set[str] = field(default_factory=set)
    """The Workloads that were deleted."""
    slow_starts: SlowStarts = field(default_factory=SlowStarts)
    last_words: LastWords = field(default_factory=LastWords)


class _Shelved(NamedTuple):
    """All that is kept of a job that has ended and needs nothing: enough to read it again."""

    namespace: str
    name: str
    version: int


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
        self._shelved: dict[str, _Shelved] = {}
        self._listed: dict[str, int] = {}
        self._gone: set[str] = set()
        """Since the last list began, which may still show them."""
        self._has_begun = False
        """Until the first list begins, which will show it all, the watch is not heeded."""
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

    async def named(self, namespace: str, name: str) -> Job | None:
        """From the API server if it is shelved, or so new that the watch has not brought it."""
        for each in self._by_namespace.get(namespace, {}).values():
            if each.job.name == name and not each.job.deleting:
                return each.job
        body = await self._find(namespace, name)
        return read_job(body) if body else None

    def observe(self, body: Json) -> None:
        """Take a job from a watch, a list or a write's answer, unless a newer one is known."""
        if self._has_begun and self._is_news(body["metadata"]):
            self._take(body)

    def shelve(self, job: Job) -> None:
        self._drop(job.uid)
        self._shelved[job.uid] = _Shelved(job.namespace, job.name, int(job.version))

    def is_shelved(self, uid: str) -> bool:
        return uid in self._shelved

    async def recall(self, uid: str) -> None:
        """Read a shelved job again."""
        if shelved := self._shelved.get(uid):
            body = await self._find(shelved.namespace, shelved.name)
            if not body or body["metadata"]["uid"] != uid:
                self.forget(uid)
            elif self._shelved.get(uid) == shelved:
                self._take(body)

    def _is_news(self, metadata: Json) -> bool:
        uid = metadata["uid"]
        return uid not in self._gone and int(metadata["resourceVersion"]) > self._version(uid)

    def _version(self, uid: str) -> int:
        if tracked := self._by_uid.get(uid):
            return int(tracked.job.version)
        return self._shelved[uid].version if uid in self._shelved else 0

    async def _find(self, namespace: str, name: str) -> Json | None:
        return await self._kube.find(path(PLURAL, namespace, name, group=API_VERSION))

    def _take(self, body: Json) -> None:
        metadata = body["metadata"]
        try:
            job = read_job(body)
        except ValueError:  # a status that someone else wrote must not stop the other jobs
            _log.exception("cannot read %s/%s", metadata["namespace"], metadata["name"])
            return
        self._shelved.pop(job.uid, None)
        if (tracked := self._by_uid.get(job.uid)) is None:
            tracked = self._by_uid[job.uid] = Tracked(job)
            self._by_namespace.setdefault(job.namespace, {})[job.uid] = tracked
        tracked.job = job
        self._changed(job)

    def forget(self, uid: str) -> None:
        self._gone.add(uid)
        self._shelved.pop(uid, None)
        if tracked := self._drop(uid):
            self._changed(tracked.job)

    def _drop(self, uid: str) -> Tracked | None:
        if tracked := self._by_uid.pop(uid, None):
            neighbours = self._by_namespace[tracked.job.namespace]
            del neighbours[uid]
            if not neighbours:
                del self._by_namespace[tracked.job.namespace]
        return tracked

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
        known = {*self._by_uid, *self._shelved}
        self._gone.clear()
        self._has_begun = True
        listed = {
            each["uid"]: int(each["resourceVersion"])
            async for each in (self._list_news() if self.loaded.is_set() else self._list_all())
        }
        for uid in known - listed.keys():
            self.forget(uid)
        self.fresh = all(
            self._watched.get(uid, 0) >= earlier
            for uid, earlier in self._listed.items()
            if self._version(uid)
        )
        self._listed = listed
        self.loaded.set()

    async def _list_all(self) -> AsyncIterator[Json]:
        async for page in self._kube.pages(_ALL, limit=str(PAGE_SIZE)):
            for body in page["items"]:
                self.observe(body)
                yield body["metadata"]

    async def _list_news(self) -> AsyncIterator[Json]:
        """Only what the watch has missed is read whole."""
        for each in await self._kube.metadata(_ALL):
            if self._is_news(each) and (body := await self._find(each["namespace"], each["name"])):
                self.observe(body)
            yield each
