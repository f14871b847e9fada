"""A watch cache that keeps slim records, and knows when it is stale."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from paceline_core.kube import ApiError, Kube
from paceline_core.pods import Json

T = TypeVar("T")
_log = logging.getLogger(__name__)
# A watch ends and resumes about this often, which proves that the connection still works.
_WATCH_SECONDS = 60


class Mirror(Generic[T]):
    """Follows one list of objects. `records` holds `convert(object)` by UID.

    `changed(old, new)` is called after a record is added, differs or is removed. An object that
    `convert` cannot read is logged and left out, so that it cannot stop the others.
    """

    def __init__(
        self,
        kube: Kube,
        path: str,
        convert: Callable[[Json], T | None],
        changed: Callable[[T | None, T | None], None] = lambda old, new: None,
        *,
        page_size: int = 500,
        **selectors: str,
    ) -> None:
        self.records: dict[str, T] = {}
        self.loaded = asyncio.Event()
        self.absent = False
        """The API server does not serve such objects."""
        self._kube, self._path, self._selectors = kube, path, selectors
        self._convert, self._changed, self._limit = convert, changed, str(page_size)
        self._version = ""
        self._heard = time.monotonic()

    @property
    def fresh(self) -> bool:
        return time.monotonic() - self._heard < 3 * _WATCH_SECONDS

    async def run(self) -> None:
        while True:
            try:
                if not self._version:
                    await self._list()
                await self._watch()
                self._heard = time.monotonic()
            except ApiError as error:
                if error.status == 404:
                    await self._do_without()
                    continue
                if error.status in (410, 504):  # our version is too old, or too new, to resume from
                    self._version = ""
                _log.warning("watching %s: %s", self._path, error)
                await asyncio.sleep(random.uniform(0.5, 2))

    async def _do_without(self) -> None:
        """An upgrade of the cluster may bring them."""
        self.absent, self._version, self._heard = True, "", time.monotonic()
        self.loaded.set()
        await asyncio.sleep(_WATCH_SECONDS)

    async def _list(self) -> None:
        listed: dict[str, T | None] = {}
        async for page in self._kube.pages(self._path, limit=self._limit, **self._selectors):
            listed.update((item["metadata"]["uid"], self._read(item)) for item in page["items"])
            version = page["metadata"]["resourceVersion"]
        # Applied without yielding, so that nobody sees half of an old list and half of a new one.
        for uid in self.records.keys() - listed.keys():
            self._store(uid, None)
        for uid, record in listed.items():
            self._store(uid, record)
        self._version, self._heard, self.absent = version, time.monotonic(), False
        self.loaded.set()

    async def _watch(self) -> None:
        query = {"resourceVersion": self._version, **self._selectors}
        async for event in self._kube.watch(self._path, _WATCH_SECONDS, **query):
            metadata = event["object"]["metadata"]
            if event["type"] != "BOOKMARK":
                gone = event["type"] == "DELETED"
                self._store(metadata["uid"], None if gone else self._read(event["object"]))
            self._version, self._heard = metadata["resourceVersion"], time.monotonic()

    def _read(self, item: Json) -> T | None:
        try:
            return self._convert(item)
        except Exception:
            _log.exception("cannot read %s in %s", item["metadata"]["name"], self._path)
            return None

    def _store(self, uid: str, record: T | None) -> None:
        old = self.records.get(uid)
        if old == record:
            return
        if record is None:
            del self.records[uid]
        else:
            self.records[uid] = record
        self._changed(old, record)
