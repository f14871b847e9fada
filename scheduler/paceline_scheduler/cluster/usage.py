"""Meters the devices that each team holds, for `paceline usage` and the dashboard."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from prometheus_client import Counter

from paceline_core.measurements import PodKey, WorkerMeasurement
from paceline_scheduler.cluster import metrics
from paceline_scheduler.cluster.objects import Pod
from paceline_scheduler.model.records import Booking
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.queue.quotas import Quotas, devices_of

# A leader that was held up for longer does not know what ran meanwhile.
_LONGEST_SECONDS = 60


class Meter:
    """Prometheus takes a series' first value for its start, and would miss what is in it. So a new
    series stays at 0 for two scrapes."""

    def __init__(self, scrape_seconds: float) -> None:
        self._delay = 2 * scrape_seconds
        self._ages: dict[Counter, float] = {}
        self._owed: defaultdict[Counter, float] = defaultdict(float)

    def count(
        self,
        quotas: Quotas,
        pods: Iterable[Pod],
        live: Mapping[PodKey, WorkerMeasurement],
        seconds: float,
    ) -> None:
        """These bound pods have held their devices for so long."""
        self._ages = {series: age + seconds for series, age in self._ages.items()}
        alike: defaultdict[tuple[str, float | None], list[Booking]] = defaultdict(list)
        for pod in pods:
            said = live.get((pod.namespace, pod.name))
            computing = said.computing if said else None
            alike[pod.namespace, computing].append(Booking(pod.node or "", pod.footprint))
        for (namespace, computing), bookings in alike.items():
            for model, count in devices_of(quotas.ledger, bookings).items():
                for series, part in _parts(quotas, namespace, model, computing).items():
                    self._owed[series] += part * count * min(seconds, _LONGEST_SECONDS)
        for series in list(self._owed):
            if self._ages.setdefault(series, 0) >= self._delay:
                series.inc(self._owed.pop(series))


def idle_gpus(ledger: Ledger, pods: Iterable[Pod], working: Mapping[str, int]) -> dict[str, int]:
    """By node, those that these bound pods hold beyond those that work. Parts of a GPU have no
    figure of their own, so a node that offers any is left out."""
    held: defaultdict[str, list[Booking]] = defaultdict(list)
    for pod in pods:
        if pod.node and pod.node in working and pod.node in ledger.hosts:
            held[pod.node].append(Booking(pod.node, pod.footprint))
    return {
        node: idle
        for node, bookings in held.items()
        if all(gpu.whole for gpu in ledger.hosts[node].profile.gpus.values())
        and (idle := devices_of(ledger, bookings).total() - working[node]) > 0
    }


def _parts(
    quotas: Quotas, namespace: str, model: str, computing: float | None
) -> dict[Counter, float]:
    team = quotas.team(namespace)
    labels = team.name if team in quotas.teams else "", namespace, model
    parts = {
        metrics.TEAM_HELD: 1,
        metrics.TEAM_BORROWED: quotas.borrowed(team)[model] / max(1, quotas.used[team.name][model]),
        metrics.TEAM_COMPUTING: min(1, computing or 0),
        metrics.TEAM_UNMEASURED: computing is None,
    }
    return {counter.labels(*labels): part for counter, part in parts.items()}
