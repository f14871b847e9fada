"""Reads the agents' and the workers' metrics in the background.

Decisions never wait for Prometheus. While it is down, the last values stand.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from paceline_core.measurements import NodeMeasurement, PodKey, Telemetry, WorkerMeasurement
from paceline_core.prometheus import Prometheus, PrometheusError
from paceline_core.readings import gpus, workers
from paceline_core.readings.nodes import NodeReader

_log = logging.getLogger(__name__)
_WORKER_FIELDS = [field for field in workers.QUERIES if field not in ("up", "share")]


class Measurements:
    """The latest that Prometheus said of nodes and of running workers."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeMeasurement] = {}
        self.workers: dict[PodKey, WorkerMeasurement] = {}
        self.working_gpus: dict[str, int] = {}
        """By node. Empty while Prometheus is down."""
        self.asked = asyncio.Event()
        """Prometheus has answered or failed once."""
        self.up = False
        self._busy: dict[str, float] = {}
        self._reader = NodeReader()

    async def follow(
        self, prometheus: Prometheus, interval: float, changed: Callable[[], None]
    ) -> None:
        while True:
            try:
                await self.poll(prometheus)
                changed()
            except Exception as error:  # no answer, however odd, may end the scheduler
                if self.up or not self.asked.is_set():
                    odd = not isinstance(error, PrometheusError)
                    _log.warning("going on with the last measurements: %s", error, exc_info=odd)
                self.up, self.working_gpus = False, {}
            self.asked.set()
            await asyncio.sleep(interval)

    async def poll(self, prometheus: Prometheus) -> None:
        reported = await workers.read(prometheus.query, _WORKER_FIELDS)
        fresh = await self._reader.read(prometheus.query, time.time())
        self.working_gpus = await gpus.working(prometheus.query)
        busy = {name: measured.busy_cores for name, measured in fresh.items()}
        for name, measured in fresh.items():
            # Load counts once it is seen twice: starting a container is a spike, not a tenant.
            measured.busy_cores = min(
                measured.busy_cores, self._busy.get(name, measured.busy_cores)
            )
            # A driver that stops answering must not turn a known GPU into an average one.
            if measured.gpus == Telemetry() and name in self.nodes:
                measured.gpus = Telemetry(self.nodes[name].gpus.groups)
        self.nodes = self.nodes | fresh
        self.workers, self._busy, self.up = reported, busy, True
