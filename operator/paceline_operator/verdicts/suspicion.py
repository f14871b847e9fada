"""Decides which nodes are under suspicion for everyone: records in, records out.

A namespace is one user, whose scripts may be broken in the same way. So it takes two of them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from paceline_core.api.status import Departure, PastAttempt, TrainingJobStatus
from paceline_core.api.suspects import Accusation, NodeRecord, Suspects, Suspicion
from paceline_core.times import parse_time
from paceline_operator.model import history, reasons
from paceline_operator.model.job import Job
from paceline_operator.model.pod import DEVICE_REFUSAL
from paceline_operator.verdicts import bad_nodes

SECONDS = 2 * 3600
"""How long evidence counts."""
# Whatever jobs say, most of the cluster stays open.
_LARGEST_PART = 0.25
# These bound the store, which must fit in a ConfigMap.
_PER_NAMESPACE, _PER_NODE, _MAX_NODES = 2, 4, 500


def accusations(job: Job) -> dict[str, Accusation]:
    """By node, the job's latest failure that points at it."""
    status, found = job.status, {}
    past, loop = status.history or [], history.streak(status)
    blamed = {e.node for e in loop if e.outcome == "Failed" or e.reason in bad_nodes.BLAMING}
    # A job that fails wherever it goes says nothing about those nodes.
    void = loop if len(blamed) > 1 and not _trains(status) else []
    for position, entry in enumerate(past):
        if entry.node and entry not in void and _points_at_node(status, position):
            found[entry.node] = _accusation(job, entry, entry.end_time)
    # The other workers trained on, so these failures did not follow the job.
    for each in status.departures or ():
        if each.node and each.reason in bad_nodes.BLAMING:
            new = _accusation(job, each, each.time)
            found[each.node] = max(found.get(each.node, new), new, key=lambda one: one.time)
    return found


def _accusation(job: Job, entry: PastAttempt | Departure, time: str) -> Accusation:
    return Accusation(
        namespace=job.namespace,
        job=job.name,
        uid=job.uid,
        time=int(parse_time(time)),
        refused_devices=_refused_devices(entry),
    )


def review(
    stored: Suspects,
    heard: Mapping[str, Mapping[str, Accusation]],
    device_faults: Mapping[str, int],
    nodes: Collection[str],
    now: float,
) -> Suspects:
    """`heard` has the accusations of some jobs by their UID, in place of those that are stored."""
    accused: defaultdict[str, list[Accusation]] = defaultdict(list)
    for name, record in stored.nodes.items():
        accused[name] += (each for each in record.accusations if each.uid not in heard)
    for by_node in heard.values():
        for name, accusation in by_node.items():
            accused[name].append(accusation)
    records = {}
    for name in accused.keys() | {name for name, count in device_faults.items() if count}:
        record = stored.nodes.get(name, NodeRecord())
        record = _with_evidence(record, accused[name], device_faults.get(name), now)
        remembered = record.device_faults or now < record.cleared_time + SECONDS
        if name in nodes and (record.accusations or remembered):
            records[name] = record
    return Suspects(nodes=_judged(records, stored, max(1, int(len(nodes) * _LARGEST_PART)), now))


def _points_at_node(status: TrainingJobStatus, position: int) -> bool:
    """A plain crash does if it came before any progress, and the job then got on elsewhere."""
    past, attempt = status.history or [], status.attempt
    entry = past[position]
    if entry.reason != reasons.WORKER_FAILED or history.made_progress(past, position):
        return entry.reason in bad_nodes.BLAMING
    for later in range(position + 1, len(past)):
        if history.made_progress(past, later):
            return entry.node not in (past[later].nodes or ())
    workers = (attempt and attempt.workers) or ()
    return _trains(status) and all(worker.node != entry.node for worker in workers)


def _trains(status: TrainingJobStatus) -> bool:
    """The running attempt has saved a step beyond all that the earlier ones did."""
    before = status.history[-1].saved_step if status.history else None
    saved = status.progress.saved_step if status.progress else None
    return status.state == "Running" and (saved or 0) > (before or 0)


def _refused_devices(entry: PastAttempt | Departure) -> bool:
    return entry.reason == reasons.POD_REJECTED and f": {DEVICE_REFUSAL}:" in entry.message


def _with_evidence(
    record: NodeRecord, accused: Iterable[Accusation], device_faults: int | None, now: float
) -> NodeRecord:
    since = max(record.cleared_time, now - SECONDS)
    kept: list[Accusation] = []
    for each in sorted(accused, key=lambda each: (-each.time, each.uid)):
        alike = sum(other.namespace == each.namespace for other in kept)
        if each.time > since and alike < _PER_NAMESPACE and len(kept) < _PER_NODE:
            kept.append(each)
    record = record.model_copy(update={"accusations": tuple(kept)})
    if device_faults is None or device_faults == record.device_faults:
        return record
    changed = max(int(now), record.cleared_time + 1)
    return record.model_copy(update={"device_faults": device_faults, "device_faults_time": changed})


def _judged(
    records: Mapping[str, NodeRecord], stored: Suspects, most: int, now: float
) -> dict[str, NodeRecord]:
    # Those that are suspected already keep their places.
    suspected, judged = stored.at(now), {}
    order = sorted(records, key=lambda n: (n not in suspected, -len(records[n].accusations), n))
    for name in order[:_MAX_NODES]:
        by_jobs = _by_jobs(records[name].accusations) if most else None
        most -= bool(by_jobs)
        suspicion = by_jobs or _by_agent(records[name], now)
        judged[name] = records[name].model_copy(update={"suspicion": suspicion})
    return judged


def _by_jobs(newest_first: tuple[Accusation, ...]) -> Suspicion | None:
    for position, second in enumerate(newest_first):
        for first in newest_first[:position]:
            by_kubelet = first.refused_devices and second.refused_devices
            if by_kubelet or first.namespace != second.namespace:
                jobs = " and ".join(f"{each.namespace}/{each.job}" for each in (first, second))
                message = f"the jobs {jobs} failed because of it"
                return Suspicion(evidence="jobs", message=message, until=second.time + SECONDS)
    return None


def _by_agent(record: NodeRecord, now: float) -> Suspicion | None:
    time = record.device_faults_time
    if not record.device_faults or time <= max(record.cleared_time, now - SECONDS):
        return None
    message = "its agent reports a lost GPU or uncorrected memory errors"
    return Suspicion(evidence="agent", message=message, until=time + SECONDS)
