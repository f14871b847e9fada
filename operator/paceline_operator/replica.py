"""One replica of the operator. It stands by, and runs a controller while it holds the Lease."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import aiohttp
from prometheus_client import REGISTRY

from paceline_core import service
from paceline_core.kube import Kube
from paceline_core.lease import Lease, LeaseTimes
from paceline_core.pods import Json
from paceline_core.prometheus import Prometheus, Source
from paceline_operator.cluster import measurements
from paceline_operator.cluster.controller import Controller, Indices
from paceline_operator.cluster.metrics import OperatorCollector
from paceline_operator.planning.quota import PriorityClass


@dataclass(frozen=True, kw_only=True)
class ReplicaSettings:
    """What the command line says."""

    namespace: str
    port: int
    source: Source | None
    lease_times: LeaseTimes
    keep_logs: bool


class Replica:
    """Lives from kopf's start-up to its clean-up."""

    def __init__(self, kube: Kube, settings: ReplicaSettings) -> None:
        self._kube, self._settings = kube, settings
        self._controller: Controller | None = None
        self._task: asyncio.Task[None] | None = None
        self._indexed = asyncio.Event()
        # Not an index of kopf's, whose first filling takes time quadratic in the objects.
        self._job_versions: dict[str, int] = {}
        self.ended = asyncio.Event()

    def start(self, priority_classes: Mapping[None, Collection[PriorityClass]]) -> None:
        indices = Indices(self._job_versions, priority_classes)
        self._task = asyncio.create_task(self._serve(indices))
        self._task.add_done_callback(lambda _: self.ended.set())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await self.ended.wait()

    def raise_failure(self) -> None:
        """Not from `stop`: kopf would call a handler that fails again and again."""
        if self._task and not self._task.cancelled():
            self._task.result()

    def hear(self, job: Json, *, deleted: bool) -> None:
        self._indexed.set()  # kopf calls no handler before its indices are filled
        uid, controller = job["metadata"]["uid"], self._controller
        if deleted:
            self._job_versions.pop(uid, None)
            if controller:
                controller.jobs.forget(uid)
        else:
            self._job_versions[uid] = int(job["metadata"]["resourceVersion"])
            if controller:
                controller.jobs.observe(job)

    async def _serve(self, indices: Indices) -> None:
        settings = self._settings
        lease = Lease(self._kube, settings.namespace, "paceline-operator", settings.lease_times)
        # Not kopf's own probe, whose port can serve neither readiness nor metrics.
        status = service.status_app(
            alive=lambda: self._controller is None or self._controller.fresh,
            ready=lambda: lease.reachable,
        )
        async with service.serving(status, None, settings.port):
            await lease.lead(lambda: self._lead(indices))

    async def _lead(self, indices: Indices) -> None:
        settings = self._settings
        # Made only now: a cache from before the last leader's last write must not be used.
        controller = self._controller = Controller(
            self._kube, settings.namespace, indices, keep_logs=settings.keep_logs
        )
        collector = OperatorCollector(controller.jobs_and_pods, controller.suspect_store.suspects)
        REGISTRY.register(collector)
        try:
            async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
                tasks.create_task(controller.run(self._indexed))
                if source := settings.source:
                    prometheus = Prometheus(session, source)
                    await measurements.follow(prometheus, source.poll_seconds, controller.hear)
        finally:
            REGISTRY.unregister(collector)
            self._controller = None
