"""What workers say of themselves, and agents of their GPUs, as polled from Prometheus."""

import asyncio
import logging
from collections.abc import Callable

from paceline_core.measurements import PodKey, WorkerMeasurement
from paceline_core.prometheus import Prometheus, PrometheusError
from paceline_core.readings import gpus, workers

_log = logging.getLogger(__name__)
_FIELDS = ("up", "share", "step", "total_steps", "saved_step", "step_seconds")
Readings = dict[PodKey, WorkerMeasurement]


async def follow(
    prometheus: Prometheus, interval: float, deliver: Callable[[Readings, dict[str, int]], None]
) -> None:
    """While Prometheus is down there are no readings, so no job is taken to have stalled."""
    well = True
    while True:
        try:
            deliver(
                await workers.read(prometheus.query, _FIELDS), await gpus.faults(prometheus.query)
            )
            well = True
        except Exception as error:  # no answer, however odd, may end the operator
            if well:
                odd = not isinstance(error, PrometheusError)
                _log.warning("jobs' progress is unknown for now: %s", error, exc_info=odd)
            deliver({}, {})
            well = False
        await asyncio.sleep(interval)
