"""What running workers say of themselves."""

from collections.abc import Collection, Iterable

from paceline_core.contract import worker
from paceline_core.measurements import PodKey, RankMeasurement, WorkerMeasurement
from paceline_core.prometheus import Ask, ask_each

# A pod's ranks each have a share and a speed. The rest is the job's.
_SUMS = {"share": worker.SHARE, "speed": worker.SPEED}
_GAUGES = {
    "up": "up",
    "step": worker.STEP,
    "total_steps": worker.TOTAL_STEPS,
    "saved_step": worker.SAVED_STEP,
    "resumed_step": worker.RESUMED_STEP,
    "resumable": worker.RESUMABLE,
    "regroups": worker.REGROUPS,
    "regroup_seconds": worker.REGROUP_SECONDS,
    "step_seconds": worker.STEP_SECONDS,
    "global_batch": worker.GLOBAL_BATCH,
    "gradient_bytes": worker.GRADIENT_BYTES,
    "gathered_bytes": worker.GATHERED_BYTES,
    "sharded_bytes": worker.SHARDED_BYTES,
    "unit_bytes": worker.UNIT_BYTES,
    "balanced": worker.BALANCED,
}
QUERIES = {
    field: f'{combine} by (namespace, pod) ({metric}{{job="paceline-worker"}})'
    for combine, metrics in (("sum", _SUMS), ("max", _GAUGES))
    for field, metric in metrics.items()
}
QUERIES |= {
    field: f"avg by (namespace, pod) (rate({worker.TIME}"
    f'{{job="paceline-worker",phase="{phase}"}}[2m]))'
    for field, phase in (("computing", worker.Phase.COMPUTE), ("loading", worker.Phase.LOADING))
}
# The figures come from users' code, and some end up in a job's status as whole numbers.
_LARGEST = 1e15


async def read(ask: Ask, fields: Iterable[str] = QUERIES) -> dict[PodKey, WorkerMeasurement]:
    found: dict[PodKey, dict[str, float]] = {}
    for field, samples in (await ask_each(ask, {f: QUERIES[f] for f in fields})).items():
        for sample in samples:
            if 0 <= sample.value < _LARGEST:
                pod = sample.labels.get("namespace", ""), sample.labels.get("pod", "")
                found.setdefault(pod, {})[field] = sample.value
    return {pod: WorkerMeasurement(**figures) for pod, figures in found.items()}


async def ranks(ask: Ask, selector: str, pods: Collection[str]) -> list[RankMeasurement]:
    """Those in `pods`, of the job that `selector` picks."""
    gauges = _SUMS | {"padding_saved": worker.PADDING_SAVED}
    queries = {field: f"{metric}{{{selector}}}" for field, metric in gauges.items()}
    spent = f"sum without (phase) (rate({worker.TIME}{{{selector}}}[2m]))"
    for phase in worker.Phase:
        part = f'rate({worker.TIME}{{{selector},phase="{phase}"}}[2m])'
        queries[phase.value] = f"{part} / ignoring (phase) {spent}"
    found: dict[tuple[int, str], dict[str, float]] = {}
    for field, samples in (await ask_each(ask, queries)).items():
        for each in samples:
            if each.labels.get("pod") in pods and each.labels.get("rank", "").isdecimal():
                place = int(each.labels["rank"]), each.labels.get("node", "")
                found.setdefault(place, {})[field] = each.value
    return [RankMeasurement(rank, node, **row) for (rank, node), row in sorted(found.items())]
