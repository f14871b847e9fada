"""The operator's process: kopf watches the TrainingJobs, behind a Lease.

The handler only records and enqueues. kopf drops a handler's errors, and its timers and delete
handlers would add finalizers, on which a namespace hangs once the operator is uninstalled.
"""

import asyncio
import logging
import threading
from typing import Any

import aiohttp
import kopf
from prometheus_client import REGISTRY

from paceline_core import service
from paceline_core.api import GROUP, PLURAL, VERSION
from paceline_core.kube import connect
from paceline_core.lease import Lease, LeaseTimes
from paceline_core.prometheus import Prometheus, Source
from paceline_operator.cluster import measurements
from paceline_operator.cluster.controller import Controller
from paceline_operator.cluster.metrics import OperatorCollector

_log = logging.getLogger(__name__)
_WATCH_SECONDS, _RETRY_SECONDS = 60, 2


async def serve(
    *, namespace: str, port: int, source: Source | None, times: LeaseTimes, keep_logs: bool
) -> None:
    async with connect("paceline-operator") as kube, aiohttp.ClientSession() as session:
        lease = Lease(kube, namespace, "paceline-operator", times)
        controller: Controller | None = None

        async def lead() -> None:
            nonlocal controller
            # Made only now: a cache from before the last leader's last write must not be used.
            controller = Controller(kube, namespace, keep_logs=keep_logs)
            collector = OperatorCollector(
                controller.jobs_and_pods, controller.suspect_store.suspects
            )
            REGISTRY.register(collector)
            try:
                await _operate(controller, session, source)
            finally:
                REGISTRY.unregister(collector)
                controller = None

        app = service.status_app(
            alive=lambda: controller is None or controller.fresh, ready=lambda: lease.reachable
        )
        async with service.serving(app, None, port):
            await lease.lead(lead)


async def _operate(
    controller: Controller, session: aiohttp.ClientSession, source: Source | None
) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(controller.run())
        if source:
            prometheus = Prometheus(session, source)
            tasks.create_task(measurements.follow(prometheus, source.poll_seconds, controller.hear))
        while True:
            try:
                await _watch_jobs(controller)
            except Exception as error:  # kopf gives up on an API server that stays slow
                _log.warning("kopf has stopped, and starts again: %r", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _watch_jobs(controller: Controller) -> None:
    """kopf runs in a thread: it takes over the signals and the tasks of the loop that it is in."""
    loop, stop = asyncio.get_running_loop(), threading.Event()
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_kubeconfig(**arguments) or kopf.login_with_service_account(
            **arguments
        )

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def job_changed(event: kopf.RawEvent, **_: Any) -> None:
        body: Any = event["object"]
        if event["type"] == "DELETED":
            loop.call_soon_threadsafe(controller.jobs.forget, body["metadata"]["uid"])
        else:
            loop.call_soon_threadsafe(controller.jobs.watched, body)

    logging.getLogger("kopf").setLevel(logging.WARNING)
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)  # "signals ignored"
    try:
        await asyncio.to_thread(
            kopf.run,
            registry=registry,
            settings=_settings(),
            standalone=True,
            clusterwide=True,
            stop_flag=stop,
        )
    finally:
        stop.set()


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # it would post every log line as an Event
    settings.scanning.disabled = True  # it would need to watch all namespaces and CRDs
    # Without all three, a connection that dies silently is never noticed.
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 15
    settings.networking.request_timeout = 30
    return settings
