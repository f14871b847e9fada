"""Says who holds, wastes and waits for how many devices, at one moment."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from paceline_core.api.usage_record import Entry, Row, Use
from paceline_core.contract.gang import JOB
from paceline_core.measurements import PodKey, WorkerMeasurement
from paceline_scheduler.cluster.objects import WatchedPod
from paceline_scheduler.model.records import Booking, Gang
from paceline_scheduler.queue.quotas import Quotas, devices_of

NO_MODEL = "none that fits"
_SILENT = WorkerMeasurement()


def held(
    quotas: Quotas,
    pods: Iterable[WatchedPod],
    live: Mapping[PodKey, WorkerMeasurement],
    idle: Mapping[str, float],
) -> Iterator[Entry]:
    """`pods` are bound. `idle` has, by node, the part of its GPUs' time in which none works."""
    by_node: defaultdict[str, list[tuple[WatchedPod, str, int]]] = defaultdict(list)
    for pod in pods:
        node = pod.node or ""
        for model, count in devices_of(quotas.ledger, [Booking(node, pod.footprint)]).items():
            by_node[node].append((pod, model, count))
    borrowed = {team.name: quotas.borrowed(team) for team in quotas.holders()}
    for node, tenants in by_node.items():
        said = [live.get((pod.namespace, pod.name), _SILENT) for pod, _, _ in tenants]
        counts = [count for _, _, count in tenants]
        working = (1 - idle[node]) * _offered(quotas, node) if node in idle else None
        busy = counts if working is None else divide(working, counts, said)
        for (pod, model, count), own, worked in zip(tenants, said, busy, strict=True):
            team = quotas.team(pod.namespace).name
            lent = borrowed.get(team, Counter())[model] / max(1, quotas.used[team][model])
            use = Use(
                held=count,
                borrowed=count * lent,
                computing=count * min(1, own.computing or 0),
                unmeasured=count * (own.computing is None),
                idle=count - worked,
            )
            yield _row(quotas, pod, model), use


def divide(working: float, counts: Sequence[int], said: Sequence[WorkerMeasurement]) -> list[float]:
    """Each pod's part of a node's working devices.

    The driver does not say whose a GPU is. A pod that reports its times works unless it waits for
    data, so those are credited first, and the rest is shared by the others.
    """
    pairs = list(zip(counts, said, strict=True))
    claims = [
        0 if own.computing is None else n * (1 - min(1, own.loading or 0)) for n, own in pairs
    ]
    silent, claimed = sum(n for n, own in pairs if own.computing is None), sum(claims)
    credited = min(working, claimed) if silent else working
    return [
        min(n, (working - credited) * n / silent)
        if own.computing is None
        else min(n, credited * claim / (claimed or 1))
        for (n, own), claim in zip(pairs, claims, strict=True)
    ]


def waited(quotas: Quotas, waiting: Iterable[tuple[Gang, WatchedPod]]) -> Iterator[Entry]:
    """A gang's devices are shared evenly between the models that it could use."""
    known: dict[Hashable, set[str]] = {}
    for gang, pod in waiting:
        if gang.demand.gpus:
            if (key := gang.eligibility) not in known:
                known[key] = {h.model_for(gang) for h in quotas.ledger.eligible(gang).values()}
            for model in (models := known[key] or {NO_MODEL}):
                yield _row(quotas, pod, model), Use(waited=gang.gpus(gang.min_size) / len(models))


def capacity(quotas: Quotas) -> Iterator[Entry]:
    return ((Row(model=model), Use(capacity=n)) for model, n in quotas.capacity.items() if n)


def _offered(quotas: Quotas, node: str) -> int:
    """A model that is offered in several ways counts once."""
    host, most = quotas.ledger.hosts[node], dict[str, int]()
    for resource, gpu in host.profile.gpus.items():
        most[gpu.name] = max(most.get(gpu.name, 0), host.node.allocatable.get(resource, 0))
    return sum(most.values())


def _row(quotas: Quotas, pod: WatchedPod, model: str) -> Row:
    team, member = quotas.team(pod.namespace), pod.member
    return Row(
        team=team.name if team in quotas.teams else "",
        namespace=pod.namespace,
        user=member.user if member else "",
        job=pod.footprint.labels.get(JOB, member.gang) if member else pod.name,
        model=model,
    )
