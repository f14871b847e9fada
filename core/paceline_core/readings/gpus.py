"""Asks Prometheus what the agents see of their nodes' GPUs, and reads its answers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from paceline_core.contract import node
from paceline_core.measurements import DeviceGroup, Telemetry
from paceline_core.prometheus import Ask, Sample


def _series(metric: str, *matchers: str) -> str:
    return metric + "{" + ",".join(('job="paceline-agent"', *matchers)) + "}"


def _per_gpu(metric: str, *matchers: str, operator: str = "max") -> str:
    return f"{operator} by (node, gpu) ({_series(metric, *matchers)})"


_SPLIT = "split"
_IDENTITY = f"node, {node.MODEL_LABEL}, {node.CAPABILITY_LABEL}, {node.DRIVER_LABEL}"
_INFO = f"max by (gpu, {_IDENTITY}) ({_series(node.GPU_INFO)})"
_MIG = _per_gpu(node.GPU_MIG_MEMORY, operator="min")
_DEVICES = (
    f'(label_replace({_INFO} and on (node, gpu) {_MIG}, "{_SPLIT}", "true", "gpu", ".*")'
    f" or on (node, gpu) {_INFO})"
)
# Any busy GPU meets its power cap, so only heat and faults count as ill health.
_THROTTLED = _per_gpu(node.GPU_THROTTLED, 'reason!="power_cap"') + " == 1"
_CLOCK = f"{_per_gpu(node.GPU_CLOCK)} / {_per_gpu(node.GPU_MAX_CLOCK)}"


def _per_group(operator: str, per_gpu: str) -> str:
    """Prometheus reduces the devices to groups, so the answers stay small in a large cluster."""
    joined = f"{_DEVICES} * on (node, gpu) group_left () ({per_gpu})"
    return f"{operator} by ({_IDENTITY}, {_SPLIT}) ({joined})"


QUERIES = {
    "count": f"count by ({_IDENTITY}, {_SPLIT}) ({_DEVICES})",
    "memory": _per_group("min", _per_gpu(node.GPU_MEMORY_TOTAL)),
    "link": _per_group(
        "min", f"{_per_gpu(node.GPU_NVLINK_SPEED)} or {_per_gpu(node.GPU_PCIE_SPEED)}"
    ),
    # A throttled GPU never counts as well, and as half as fast if its clocks are unknown.
    "health": _per_group(
        "min", f"clamp({_CLOCK}, 0.05, 0.9) and ({_THROTTLED}) or 0.5 * ({_THROTTLED})"
    ),
    "memory_errors": _per_group("max", f"{_per_gpu(node.GPU_ERRORS)} > 0"),
    "mig_instances": _per_group("sum", _per_gpu(node.GPU_MIG_MEMORY, operator="count")),
    "mig_memory": _per_group("min", _MIG),
    "lost": f"count by (node) ({_per_gpu(node.GPU_UP)} == 0)",
    "throttled": f"count by (node) ({_THROTTLED})",
}
# A lost GPU has no count of errors, and stands for one.
_FAULTS = f"sum by (node) ({_per_gpu(node.GPU_ERRORS)} or 1 - {_per_gpu(node.GPU_UP)})"
# The driver itself keeps up to about 900 MiB. A job between two steps shows only in memory.
_BUSY = (
    f"count by (node) ({_series(node.GPU_UTILISATION)} > 0.05"
    f" or on (node, gpu) {_series(node.GPU_MEMORY_USED)} > {2**30})"
)
# Memory says nothing here: a job that hangs keeps it. A node with no figure for a GPU is left out.
_USED = f"max by (node, gpu) (max_over_time({_series(node.GPU_UTILISATION)}[5m]))"
_WORKING = (
    f"sum by (node) ({_USED} > bool 0.05) and on (node) {_series(node.GPU_UTILISATION)}"
    f" unless on (node) ({_per_gpu(node.GPU_UP)} unless on (node, gpu) {_USED})"
)
_COUNTS = ("lost", "throttled")


async def faults(ask: Ask) -> dict[str, int]:
    """By node. One whose agent is silent is left out."""
    return _by_node(await ask(_FAULTS))


async def busy(ask: Ask) -> dict[str, int]:
    """By node, how many devices are in use."""
    return _by_node(await ask(_BUSY))


async def working(ask: Ask) -> dict[str, int]:
    """By node, how many devices have computed in the last five minutes, as far as is known."""
    return _by_node(await ask(_WORKING))


def _by_node(samples: Iterable[Sample]) -> dict[str, int]:
    return {s.labels.get("node", ""): int(s.value) for s in samples if 0 <= s.value < 1e15}


def read(answers: Mapping[str, Iterable[Sample]]) -> dict[str, Telemetry]:
    """By node. `answers` has the keys of `QUERIES`."""
    fields: defaultdict[tuple[str, ...], dict[str, Any]] = defaultdict(dict)
    counts: defaultdict[str, dict[str, int]] = defaultdict(dict)
    keys = ("node", node.MODEL_LABEL, node.CAPABILITY_LABEL, node.DRIVER_LABEL, _SPLIT)
    for field, samples in answers.items():
        for sample in samples:
            if sample.value <= 0 or "node" not in sample.labels:
                continue
            if field in _COUNTS:
                counts[sample.labels["node"]][field] = int(sample.value)
            else:
                fields[tuple(sample.labels.get(key, "") for key in keys)][field] = sample.value
    groups: dict[str, list[DeviceGroup]] = {name: [] for name in counts}
    for (name, model, version, driver, _), figures in sorted(fields.items()):
        capability = float(version) if re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", version) else 0
        group = DeviceGroup(model=model, capability=capability, driver=driver, **figures)
        groups.setdefault(name, []).append(group)
    return {name: Telemetry(tuple(each), **counts[name]) for name, each in groups.items()}
