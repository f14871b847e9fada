"""Turns what a run reported into knowledge that carries over to other nodes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low

from paceline_scheduler.model.records import Gang
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.cost import BACKWARD, StepPredictor
from paceline_scheduler.placement.ledger import Host, Ledger
from paceline_scheduler.placement.sharding import memories_on

# Reports come from users' code. These bounds keep a wild one from overflowing a prediction.
_SECONDS = (1e-6, 1e7)
_FACTOR = (0.1, 10.0)
_FILL = (0.01, 1e3)
_LEAST_SENT = 1 / 16
_MAX_MODELS, _MAX_ROUTES = 16, 16
# Speeds wander by less than this.
_CLEARLY_SLOWER, _SLOWEST = 0.75, 0.01


@dataclass(slots=True, kw_only=True)
class RunReport:
    """From a gang's metrics, or from its final summary. Anything may be missing."""

    step: float | None = None
    total_steps: float | None = None
    saved_step: float | None = None
    resumed_step: float | None = None
    resumable: bool | None = None
    """False if it would not at every size that it may be given, whatever earlier runs did."""
    step_seconds: float | None = None
    global_batch: float | None = None
    gradient_bytes: float | None = None
    gathered_bytes: float | None = None
    sharded_bytes: float | None = None
    unit_bytes: float | None = None
    balanced: bool | None = None
    speeds: dict[int, float] = field(default_factory=dict)
    """Samples for each second of compute, by worker."""
    out_of_memory_on: str | None = None
    """A node."""
    partial: bool = False
    """Some of its workers are gone, so the devices that it had are not all known."""


def learn(ledger: Ledger, gang: Gang, nodes: Sequence[str], report: RunReport) -> Workload:
    """`nodes` has one for each worker, or none. The gang's own pods must not be booked."""
    known = gang.workload
    known = replace(
        known,
        gradient_bytes=known.gradient_bytes
        if report.gradient_bytes is None
        else report.gradient_bytes,
        balanced=known.balanced if report.balanced is None else report.balanced,
        total_steps=int(report.total_steps) if report.total_steps else known.total_steps,
        resumes=known.resumes or bool(report.resumable or report.resumed_step),
    )
    known = _with_state(known, report)
    located = bool(nodes) and all(node in ledger.hosts for node in nodes)
    if known.divided_bytes:
        # Its devices were too small together, which says nothing against any one model.
        known = replace(known, too_small=frozenset())
        known = _with_fill(known, memories_on(ledger, gang, nodes) if located else [], report)
    elif gang.demand.gpus and (host := ledger.hosts.get(report.out_of_memory_on or "")):
        known = replace(known, too_small=known.too_small | {host.model_for(gang)})
    if not report.step_seconds or not located:
        return known
    hosts = [ledger.hosts[node] for node in nodes]
    workers = Counter(hosts)
    model = StepPredictor(replace(gang, workload=known), ledger.survey)
    if by_host := _from_speeds(model, hosts, workers, report):
        gang = replace(gang, workload=_with_speeds(model.gang, by_host))
        return _with_exchange(ledger, gang, workers, report.step_seconds)
    # Only the whole step is known: what the exchange does not explain is compute.
    predicted = model.predict(workers)
    compute = max(report.step_seconds - predicted.exchange, report.step_seconds / 5)
    limiting = workers if known.balanced else [ledger.hosts[predicted.slowest]]
    names = {host.model_for(gang) for host in limiting}
    return _with_seconds(
        known, {n: model.seconds_on(n) * compute / predicted.compute for n in names}
    )


def _with_state(known: Workload, report: RunReport) -> Workload:
    """A script that no longer shards reports only its gradients. A refused one never gets there."""
    if report.gradient_bytes is not None:
        known = replace(known, gathered_bytes=report.gathered_bytes or 0)
    elif report.unit_bytes is None:
        return known
    state = report.sharded_bytes or 0
    if (state, report.unit_bytes) == (known.sharded_bytes, known.unit_bytes):
        return known
    known = replace(known, trained_fill=0, failed_fill=None)
    return replace(known, sharded_bytes=state, unit_bytes=report.unit_bytes)


def _with_fill(known: Workload, memories: Sequence[float], report: RunReport) -> Workload:
    """Nobody reports the activations, so runs show how much room they need."""
    if not memories or not all(memories):
        return known
    unit = known.unit_bytes or 0
    fill = max((known.sharded_bytes + unit * len(memories)) / sum(memories), unit / min(memories))
    # Rounded up, so that the same devices are seen to hold it again.
    fill = _clamp(math.floor(fill * 1000 + 1.001) / 1000, _FILL)
    failed = known.failed_fill or math.inf
    if report.out_of_memory_on:
        return replace(known, failed_fill=min(fill, failed))
    if (report.step or 0) <= (report.resumed_step or 0):
        return known
    known = replace(known, trained_fill=max(fill, known.trained_fill))
    return replace(known, failed_fill=None) if fill >= failed else known


def _with_exchange(
    ledger: Ledger, gang: Gang, workers: Mapping[Host, int], step_seconds: float
) -> Workload:
    """What compute does not explain of a step is the exchange."""
    known, model = gang.workload, StepPredictor(gang, ledger.survey)
    route, compute = model.route(workers), model.predict(workers).compute
    if not (exchange := model.exchange(route)):
        return known
    shown = max(step_seconds - compute, 0)
    if gang.demand.gpus and route.per_byte:
        models = model.models(workers)
        # One model's figure is the best guess for another. A mix also loses time to its shares.
        keys = [route.kind(models), *([route.kind()] if len(models) == 1 else [])]
        older = [each for each in known.exchanges.items() if each[0] not in keys]
        newer = [(key, min(shown, _SECONDS[1])) for key in keys]
        known = replace(known, exchanges=dict((older + newer)[-_MAX_ROUTES:]))
    # Within one node the exchange is too small a part of a step to say anything of links.
    if not route.spans_nodes:
        return known
    if (sent := (shown + BACKWARD * compute) / exchange) < 1:
        # Quicker than the links allow, so it sends less: it accumulates, or narrows the gradients.
        # In halves, so that noise does not keep changing what is stored.
        part = 2.0 ** math.floor(math.log2(max(sent, _LEAST_SENT)))
        known, exchange = known.sending(part), exchange * part
    return replace(known, exchange_factor=_clamp(shown / exchange, _FACTOR))


def _from_speeds(
    model: StepPredictor, hosts: Sequence[Host], workers: Mapping[Host, int], report: RunReport
) -> dict[Host, float]:
    """What one device would take for a global batch, going by each node's workers."""
    samples: dict[Host, list[float]] = {}
    for index, host in enumerate(hosts):
        if report.global_batch and (speed := report.speeds.get(index)):
            seconds = report.global_batch / speed * model.devices(host, workers[host])
            samples.setdefault(host, []).append(_clamp(seconds, _SECONDS))
    return {host: median_low(values) for host, values in samples.items()}


def _with_speeds(gang: Gang, by_host: Mapping[Host, float]) -> Workload:
    """Whatever the agents did not see can only have slowed a worker. So the lower median is taken
    for the workload's own speed, and a node that is clearly behind it for slowed."""
    by_model: dict[str, list[float]] = {}
    for host, value in by_host.items():
        by_model.setdefault(host.model_for(gang), []).append(value)
    seconds = {name: median_low(values) for name, values in by_model.items()}
    parts = {h.node.name: seconds[h.model_for(gang)] / value for h, value in by_host.items()}
    slowed = {name: max(part, _SLOWEST) for name, part in parts.items() if part < _CLEARLY_SLOWER}
    return replace(_with_seconds(gang.workload, seconds), slowed_on=slowed)


def _with_seconds(known: Workload, seconds: Mapping[str, float]) -> Workload:
    older = [(name, value) for name, value in known.seconds.items() if name not in seconds]
    newer = [(name, _clamp(value, _SECONDS)) for name, value in seconds.items()]
    return replace(known, seconds=dict((older + newer)[-_MAX_MODELS:]))


def _clamp(value: float, bounds: tuple[float, float]) -> float:
    return min(max(value, bounds[0]), bounds[1])
