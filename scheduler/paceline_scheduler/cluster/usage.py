"""Meters the devices that each team holds, for `paceline usage` and the dashboard."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from paceline_core.measurements import PodKey, WorkerMeasurement
from paceline_scheduler.cluster import metrics
from paceline_scheduler.cluster.objects import Pod
from paceline_scheduler.model.records import Booking
from paceline_scheduler.queue.quotas import Quotas, devices_of

# A leader that was held up for longer does not know what ran meanwhile.
_LONGEST_SECONDS = 60


def meter(
    quotas: Quotas, pods: Iterable[Pod], live: Mapping[PodKey, WorkerMeasurement], seconds: float
) -> None:
    """Count these bound pods as having held their devices for so long."""
    alike: defaultdict[tuple[str, float | None], list[Booking]] = defaultdict(list)
    for pod in pods:
        said = live.get((pod.namespace, pod.name))
        computing = said.computing if said else None
        alike[pod.namespace, computing].append(Booking(pod.node or "", pod.footprint))
    for (namespace, computing), bookings in alike.items():
        team = quotas.team(namespace)
        name = team.name if team in quotas.teams else ""
        used, borrowed = quotas.used[team.name], quotas.borrowed(team)
        for model, count in devices_of(quotas.ledger, bookings).items():
            held = count * min(seconds, _LONGEST_SECONDS)
            parts = {
                metrics.TEAM_HELD: 1,
                metrics.TEAM_BORROWED: borrowed[model] / max(1, used[model]),
                metrics.TEAM_COMPUTING: min(1, computing or 0),
                metrics.TEAM_UNMEASURED: computing is None,
            }
            for counter, part in parts.items():
                counter.labels(name, namespace, model).inc(held * part)
