"""Reads the agents' and the workers' metrics in the background.

Decisions never wait for Prometheus. While it is down, the last values stand.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from paceline_core.contract import node, worker
from paceline_core.prometheus import Prometheus, PrometheusError, Sample
from paceline_scheduler.cluster import gpu_queries
from paceline_scheduler.learning.reports import RunReport
from paceline_scheduler.model.accelerators.telemetry import Telemetry
from paceline_scheduler.placement.profiles import NodeMeasurement

_log = logging.getLogger(__name__)
_NODE_FIELDS = {
    node.CPU_CORE_FLOPS: "core_flops",
    node.CPU_STOLEN: "stolen",
    node.CPU_USABLE_CORES: "usable_cores",
    node.MEMORY_FREE: "memory_free",
}
_JOB_FIELDS = {
    worker.STEP: "step",
    worker.TOTAL_STEPS: "total_steps",
    worker.SAVED_STEP: "saved_step",
    worker.RESUMED_STEP: "resumed_step",
    worker.STEP_SECONDS: "step_seconds",
    worker.GLOBAL_BATCH: "global_batch",
    worker.GRADIENT_BYTES: "gradient_bytes",
    worker.GATHERED_BYTES: "gathered_bytes",
    worker.SHARDED_BYTES: "sharded_bytes",
    worker.BALANCED: "balanced",
}
_AGENTS = '{job="paceline-agent"}'
# Prometheus reduces each to one figure a node, so the answers stay small in a large cluster.
NODE_QUERIES = {
    **{field: f"max by (node) ({name}{_AGENTS})" for name, field in _NODE_FIELDS.items()},
    "busy_cores": f"max by (node) (irate({node.CPU_BUSY}{_AGENTS}[5m]))",
    "rdma": f"sum by (node) ({node.RDMA_SPEED}{_AGENTS})",
    "round_trip": f"quantile by (node) (0.5, {node.LINK_ROUND_TRIP}{_AGENTS})",
    "bandwidth": f"max by (node, peer) ({node.LINK_BANDWIDTH}{_AGENTS})",
}
_WORKERS = 'job="paceline-worker"'
JOB_QUERY = f'{{__name__=~"{"|".join(_JOB_FIELDS)}",{_WORKERS}}}'
SPEED_QUERY = f"sum by (namespace, pod) ({worker.SPEED}{{{_WORKERS}}})"

# The other GPU queries are about faults and MIG, and give nothing for most nodes.
_GPU_FACTS = ("count", "memory", "link")
_GAP_POLLS = 4

PodKey = tuple[str, str]


class LiveReports(NamedTuple):
    """What running workers said at one poll, by namespace and pod."""

    reports: Mapping[PodKey, RunReport]
    speeds: Mapping[PodKey, float]


class _GapFiller:
    """Where an answer lacks some of a node's figures, the last stands in for a few polls."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], tuple[int, list[Sample]]] = {}
        """By query and node: for how many polls it has been missing, and the samples."""

    def fill(self, answers: Mapping[str, list[Sample]]) -> dict[str, list[Sample]]:
        found: dict[tuple[str, str], tuple[int, list[Sample]]] = {}
        for key, samples in answers.items():
            for sample in samples:
                found.setdefault((key, sample.labels.get("node", "")), (0, []))[1].append(sample)
        heard = {name for _, name in found}
        for (key, name), (missed, samples) in self._last.items():
            if name in heard and missed < _GAP_POLLS:
                found.setdefault((key, name), (missed + 1, samples))
        self._last = found
        whole: dict[str, list[Sample]] = {key: [] for key in answers}
        for (key, _), (_, samples) in found.items():
            whole[key] += samples
        return whole


class Measurements:
    """The latest that Prometheus said of nodes and of running workers."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeMeasurement] = {}
        self.reports: dict[PodKey, RunReport] = {}
        self.speeds: dict[PodKey, float] = {}
        self.asked = asyncio.Event()
        """Prometheus has answered or failed once."""
        self.up = False
        self._busy: dict[str, float] = {}
        self._gaps, self._gpu_gaps = _GapFiller(), _GapFiller()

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
                self.up = False
            self.asked.set()
            await asyncio.sleep(interval)

    async def poll(self, prometheus: Prometheus) -> None:
        answers = {key: await prometheus.query(query) for key, query in NODE_QUERIES.items()}
        gpus = {key: await prometheus.query(query) for key, query in gpu_queries.QUERIES.items()}
        reports = _reports(await prometheus.query(JOB_QUERY))
        speeds = {_pod(s): s.value for s in await prometheus.query(SPEED_QUERY) if s.value > 0}
        gpus |= self._gpu_gaps.fill({key: gpus[key] for key in _GPU_FACTS})
        fresh = read_nodes(self._gaps.fill(answers), gpu_queries.read(gpus), time.time())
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
        self.reports, self.speeds, self._busy, self.up = reports, speeds, busy, True


def read_nodes(
    answers: dict[str, list[Sample]], gpus: dict[str, Telemetry], now: float
) -> dict[str, NodeMeasurement]:
    found: dict[str, dict[str, Any]] = {name: {"at": now, "gpus": g} for name, g in gpus.items()}
    for key, samples in answers.items():
        for sample in samples:
            if sample.value <= 0 or "node" not in sample.labels:
                continue
            fields, labels = found.setdefault(sample.labels["node"], {"at": now}), sample.labels
            if key == "bandwidth":
                peer = labels.get(node.PEER_LABEL, "")
                fields.setdefault("bandwidth_from", {})[peer] = sample.value
            else:
                fields[key] = sample.value
    for fields in found.values():
        if (stolen := fields.pop("stolen", None)) and "core_flops" in fields:
            fields["core_flops"] *= max(0.01, 1 - stolen)
    return {name: NodeMeasurement(**fields) for name, fields in found.items()}


def _reports(samples: Iterable[Sample]) -> dict[PodKey, RunReport]:
    reports: dict[PodKey, RunReport] = {}
    for sample in samples:
        field = _JOB_FIELDS.get(sample.labels.get("__name__", ""))
        if field and 0 <= sample.value < 2**63:
            value = bool(sample.value) if field == "balanced" else sample.value
            setattr(reports.setdefault(_pod(sample), RunReport()), field, value)
    return reports


def _pod(sample: Sample) -> PodKey:
    return sample.labels.get("namespace", ""), sample.labels.get("pod", "")
