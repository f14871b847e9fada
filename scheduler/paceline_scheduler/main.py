"""The scheduler's process. Every replica answers its own kube-scheduler; only the leader plans."""

import asyncio
import logging
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from paceline_core import service
from paceline_core.kube import ApiError, Kube, connect, path
from paceline_core.lease import Lease, LeaseTimes
from paceline_core.mirror import Mirror
from paceline_core.prometheus import Prometheus, Source
from paceline_scheduler.cluster import metrics
from paceline_scheduler.cluster.extender import Extender
from paceline_scheduler.cluster.measurements import Measurements
from paceline_scheduler.cluster.reporter import Reporter
from paceline_scheduler.cluster.state import ClusterState
from paceline_scheduler.cluster.writer import Writer
from paceline_scheduler.learning import store
from paceline_scheduler.planner import Options, Planner

CONFIG_MAP = "paceline-workloads"
_log = logging.getLogger(__name__)
_SAVE_SECONDS, _RETRY_SECONDS = 5, 60
# During a cycle the event loop waits this long for the interpreter after each system call.
_SWITCH_SECONDS = 0.0005
_FIRST_MEASUREMENTS_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the command line says."""

    namespace: str
    port: int
    extender_port: int
    source: Source | None
    options: Options
    lease_times: LeaseTimes


async def serve(settings: Settings) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    async with connect("paceline-scheduler") as kube, aiohttp.ClientSession() as session:
        measurements = Measurements()
        metrics.PROMETHEUS_UP.set_function(lambda: measurements.up)
        source = settings.source
        state = ClusterState(
            kube, measurements, source.poll_seconds if source else 0, settings.namespace
        )
        status = service.status_app(
            alive=lambda: all(mirror.fresh for mirror in state.mirrors), ready=lambda: state.loaded
        )
        async with (
            service.serving(status, None, settings.port),
            service.serving(
                Extender(state, kube.clock.now).app(), "127.0.0.1", settings.extender_port
            ),
            asyncio.TaskGroup() as tasks,
        ):
            await _start_watches(state, tasks)
            if source:
                prometheus = Prometheus(session, source)
                changed = state.measurements_changed
                tasks.create_task(measurements.follow(prometheus, source.poll_seconds, changed))
                with suppress(TimeoutError):
                    async with asyncio.timeout(_FIRST_MEASUREMENTS_SECONDS):
                        await measurements.asked.wait()
            lease = Lease(kube, settings.namespace, "paceline-planner", settings.lease_times)
            await lease.lead(lambda: _lead(kube, state, settings))


async def _start_watches(state: ClusterState, tasks: asyncio.TaskGroup) -> None:
    for mirror in state.mirrors:
        tasks.create_task(mirror.run())
    for optional in state.optional_mirrors:
        tasks.create_task(_run_optional(optional))
    for mirror in state.mirrors:
        await mirror.loaded.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_MEASUREMENTS_SECONDS):
            for optional in state.optional_mirrors:
                await optional.loaded.wait()


async def _run_optional(mirror: Mirror[Any]) -> None:
    """Gangs can be scheduled without it, so no answer to it may end the process."""
    while True:
        try:
            await mirror.run()
        except Exception:
            _log.exception("a watch failed; going on without it for now")
            await asyncio.sleep(_RETRY_SECONDS)


async def _lead(kube: Kube, state: ClusterState, settings: Settings) -> None:
    learned = await _load(kube, settings.namespace)
    try:
        async with asyncio.TaskGroup() as tasks:
            writer = Writer(kube, state, tasks)
            poll_seconds = settings.source.poll_seconds if settings.source else 0
            reporter = Reporter(kube, poll_seconds, settings.namespace)
            tasks.create_task(reporter.run())
            planner = Planner(state, learned, writer, reporter, settings.options, kube.clock.now)
            tasks.create_task(planner.run())
            await _keep_saved(kube, settings.namespace, learned)
    finally:
        # Writes that were under way are cancelled, and another leader may plan those pods anew.
        state.forget_assumptions()
        metrics.WAITING.set(0)


async def _load(kube: Kube, namespace: str) -> store.WorkloadStore:
    while True:
        try:
            stored = await kube.find(path("configmaps", namespace, CONFIG_MAP)) or {}
        except ApiError as error:
            _log.warning("cannot read what was learned: %s", error)
            await asyncio.sleep(_SAVE_SECONDS)
        else:
            learned = store.WorkloadStore()
            learned.load(stored.get("data", {}).get(store.KEY, "{}"))
            return learned


async def _keep_saved(kube: Kube, namespace: str, learned: store.WorkloadStore) -> None:
    while True:
        await asyncio.sleep(_SAVE_SECONDS)
        if learned.dirty:
            try:
                text = await asyncio.to_thread(learned.dump)
                await kube.store(namespace, CONFIG_MAP, {store.KEY: text})
            except ApiError as error:
                _log.warning("cannot store what was learned: %s", error)
                learned.dirty = True
