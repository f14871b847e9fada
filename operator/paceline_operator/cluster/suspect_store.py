"""Keeps the stored suspicions up to date with what jobs and agents say."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from paceline_core.api import suspects
from paceline_core.api.suspects import Accusation, Suspicion
from paceline_core.kube import ApiError, Kube, path
from paceline_core.mirror import Mirror
from paceline_core.pods import Json
from paceline_operator.model.job import Job
from paceline_operator.verdicts import suspicion

_log = logging.getLogger(__name__)
_REVIEW_SECONDS, _PAUSE_SECONDS = 60, 1


class SuspectStore:
    """Accusations are stored, since the jobs that made them may be deleted."""

    def __init__(self, kube: Kube, namespace: str, nodes: Callable[[], Collection[str]]) -> None:
        self._kube, self._nodes = kube, nodes
        self._config_maps = path("configmaps", namespace)
        self._changed = asyncio.Event()
        self._mirror: Mirror[Json] = Mirror(
            kube,
            self._config_maps,
            dict,
            lambda old, new: self._changed.set(),
            fieldSelector=f"metadata.name={suspects.CONFIG_MAP}",
        )
        self._heard: dict[str, dict[str, Accusation]] = {}
        """By job, until it is stored."""
        self._device_faults: Mapping[str, int] = {}

    def suspects(self) -> dict[str, Suspicion]:
        """Safe to call from another thread."""
        return suspects.read(self._stored()).at(self._kube.clock.now())

    def hear_job(self, job: Job) -> None:
        if any(entry.node for entry in job.status.history or ()):
            self._heard[job.uid] = suspicion.accusations(job)
            self._changed.set()

    def hear_agents(self, device_faults: Mapping[str, int]) -> None:
        if device_faults != self._device_faults:
            self._device_faults = device_faults
            self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._mirror.run())
            await self._mirror.loaded.wait()
            while True:
                self._changed.clear()
                try:
                    await self._review()
                except ApiError as error:
                    if error.status != 409:
                        _log.warning("cannot store the suspect nodes: %s", error)
                    self._changed.set()
                await asyncio.sleep(_PAUSE_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REVIEW_SECONDS):
                        await self._changed.wait()

    async def _review(self) -> None:
        body, heard, now = self._stored(), dict(self._heard), self._kube.clock.now()
        old = suspects.read(body)
        new = suspicion.review(old, heard, self._device_faults, self._nodes(), now)
        if new != old:
            if body:
                own = f"{self._config_maps}/{suspects.CONFIG_MAP}"
                await self._kube.replace(own, new.written_into(body))
            else:
                await self._kube.create(self._config_maps, new.written_into(None))
            for name in new.at(now).keys() - old.at(now).keys():
                _log.warning("the node %s is under suspicion: %s", name, new.at(now)[name].message)
        for uid, said in heard.items():
            if self._heard[uid] is said:
                del self._heard[uid]

    def _stored(self) -> Json | None:
        return next(iter(list(self._mirror.records.values())), None)
