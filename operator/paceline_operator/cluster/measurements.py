"""What workers say of themselves, and agents of their GPUs, as polled from Prometheus."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from paceline_core.measurements import PodKey, WorkerMeasurement
from paceline_core.prometheus import Prometheus, PrometheusError
from paceline_core.readings import gpus, workers

_log = logging.getLogger(__name__)
_FIELDS = ("up", "share", "step", "total_steps", "saved_step", "step_seconds", "regroups")


@dataclass(frozen=True)
class Readings:
    workers: Mapping[PodKey, WorkerMeasurement] = field(default_factory=dict)
    device_faults: Mapping[str, int] = field(default_factory=dict)
    """By node."""
    idle_nodes: frozenset[str] = frozenset()
    """Those on which no GPU works."""


async def follow(
    prometheus: Prometheus, interval: float, deliver: Callable[[Readings], None]
) -> None:
    """While Prometheus is down there are no readings, so no job is taken to have stalled."""
    well = True
    while True:
        try:
            ask = prometheus.query
            idle = frozenset(node for node, count in (await gpus.working(ask)).items() if not count)
            deliver(Readings(await workers.read(ask, _FIELDS), await gpus.faults(ask), idle))
            well = True
        except Exception as error:  # no answer, however odd, may end the operator
            if well:
                odd = not isinstance(error, PrometheusError)
                _log.warning("jobs' progress is unknown for now: %s", error, exc_info=odd)
            deliver(Readings())
            well = False
        await asyncio.sleep(interval)
