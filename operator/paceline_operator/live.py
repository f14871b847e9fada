"""What workers say of themselves, and agents of their GPUs, as polled from Prometheus."""

import asyncio
import logging
from collections.abc import Callable

from paceline_core.contract import node, worker
from paceline_core.prometheus import Prometheus, PrometheusError
from paceline_operator.pod import Live

_log = logging.getLogger(__name__)
_WORKERS = '{job="paceline-worker"}'
QUERIES = {
    field: f"{combine} by (namespace, pod) ({metric}{_WORKERS})"
    for field, combine, metric in [
        ("share", "sum", worker.SHARE),
        ("step", "max", worker.STEP),
        ("total_steps", "max", worker.TOTAL_STEPS),
        ("saved_step", "max", worker.SAVED_STEP),
        ("step_seconds", "max", worker.STEP_SECONDS),
        ("up", "max", "up"),
    ]
}
_GPUS = 'max by (node, gpu) (%s{job="paceline-agent"})'
# A lost GPU has no count of errors, and stands for one.
DEVICE_FAULTS = f"sum by (node) ({_GPUS % node.GPU_ERRORS} or 1 - {_GPUS % node.GPU_UP})"
Readings = dict[tuple[str, str], Live]
"""By namespace and pod."""


async def follow(
    prometheus: Prometheus, interval: float, deliver: Callable[[Readings, dict[str, int]], None]
) -> None:
    """While Prometheus is down there are no readings, so no job is taken to have stalled."""
    well = True
    while True:
        try:
            deliver(await read(prometheus), await read_device_faults(prometheus))
            well = True
        except Exception as error:  # no answer, however odd, may end the operator
            if well:
                odd = not isinstance(error, PrometheusError)
                _log.warning("jobs' progress is unknown for now: %s", error, exc_info=odd)
            deliver({}, {})
            well = False
        await asyncio.sleep(interval)


async def read(prometheus: Prometheus) -> Readings:
    found: dict[tuple[str, str], dict[str, float]] = {}
    for field, query in QUERIES.items():
        for sample in await prometheus.query(query):
            if 0 <= sample.value < 1e15:
                pod = sample.labels.get("namespace", ""), sample.labels.get("pod", "")
                found.setdefault(pod, {})[field] = sample.value
    return {pod: Live(**fields) for pod, fields in found.items()}


async def read_device_faults(prometheus: Prometheus) -> dict[str, int]:
    """By node. One whose agent is silent is left out."""
    samples = await prometheus.query(DEVICE_FAULTS)
    return {s.labels.get("node", ""): int(s.value) for s in samples if 0 <= s.value < 1e15}
