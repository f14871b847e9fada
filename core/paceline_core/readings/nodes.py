"""What the agents measure of their nodes."""

from collections.abc import Mapping
from typing import Any

from paceline_core.contract import node
from paceline_core.measurements import NodeMeasurement, Telemetry
from paceline_core.prometheus import Ask, Sample, ask_each
from paceline_core.readings import gpus

_AGENTS = '{job="paceline-agent"}'
_GAUGES = {
    "core_flops": node.CPU_CORE_FLOPS,
    "stolen": node.CPU_STOLEN,
    "usable_cores": node.CPU_USABLE_CORES,
    "memory_free": node.MEMORY_FREE,
}
# Prometheus reduces each to one figure a node, so the answers stay small in a large cluster.
QUERIES = {
    **{field: f"max by (node) ({name}{_AGENTS})" for field, name in _GAUGES.items()},
    "busy_cores": f"max by (node) (irate({node.CPU_BUSY}{_AGENTS}[5m]))",
    "rdma": f"sum by (node) ({node.RDMA_SPEED}{_AGENTS})",
    "round_trip": f"quantile by (node) (0.5, {node.LINK_ROUND_TRIP}{_AGENTS})",
    # A figure of 0 would be taken for none.
    "gpus_idle": f"clamp(1 - avg by (node) ({node.GPU_UTILISATION}{_AGENTS}), 1e-6, 1)",
    "bandwidth": f"max by (node, peer) ({node.LINK_BANDWIDTH}{_AGENTS})",
}
# Long enough to even out the agent's own probes, or else between the last two scrapes.
_BUSY_NOW = (
    f"max by (node) (rate({node.CPU_BUSY}{_AGENTS}[15s]) or irate({node.CPU_BUSY}{_AGENTS}[5m]))"
)
# The other GPU queries are about faults and MIG, and give nothing for most nodes.
_GPU_FACTS = ("count", "memory", "link")
_GAP_POLLS = 4


class NodeReader:
    """Kept between polls, it bridges an answer that lacks some of a node's figures."""

    def __init__(self) -> None:
        self._gaps, self._gpu_gaps = _GapFiller(), _GapFiller()

    async def read(self, ask: Ask, now: float) -> dict[str, NodeMeasurement]:
        answers, devices = await ask_each(ask, QUERIES), await ask_each(ask, gpus.QUERIES)
        devices |= self._gpu_gaps.fill({key: devices[key] for key in _GPU_FACTS})
        return _measurements(self._gaps.fill(answers), gpus.read(devices), now)


async def busy_cores(ask: Ask) -> dict[str, float]:
    """By node, in the last few seconds."""
    return {each.labels.get("node", ""): each.value for each in await ask(_BUSY_NOW)}


def _measurements(
    answers: Mapping[str, list[Sample]], devices: Mapping[str, Telemetry], now: float
) -> dict[str, NodeMeasurement]:
    found: dict[str, dict[str, Any]] = {name: {"gpus": each} for name, each in devices.items()}
    for key, samples in answers.items():
        for sample in samples:
            if sample.value <= 0 or "node" not in sample.labels:
                continue
            fields = found.setdefault(sample.labels["node"], {})
            if key == "bandwidth":
                peer = sample.labels.get(node.PEER_LABEL, "")
                fields.setdefault("bandwidth_from", {})[peer] = sample.value
            else:
                fields[key] = sample.value
    for fields in found.values():
        if (stolen := fields.pop("stolen", None)) and "core_flops" in fields:
            fields["core_flops"] *= max(0.01, 1 - stolen)
    return {name: NodeMeasurement(at=now, **fields) for name, fields in found.items()}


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
