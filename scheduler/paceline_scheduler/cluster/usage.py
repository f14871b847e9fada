"""Meters devices over time, for the record of usage and the dashboards."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from prometheus_client import Counter

from paceline_core.api.usage_record import Entry, Row, Span, Use, total
from paceline_scheduler.cluster import metrics
from paceline_scheduler.cluster.objects import WatchedPod
from paceline_scheduler.model.records import Booking
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.queue.quotas import devices_of

# A leader that was held up for longer does not know what ran meanwhile.
_LONGEST_SECONDS = 60


class Meter:
    """Prometheus takes a series' first value for its start, and would miss what is in it. So a new
    series stays at 0 for two scrapes."""

    def __init__(self, scrape_seconds: float) -> None:
        self._delay = 2 * scrape_seconds
        self._ages: dict[Counter, float] = {}
        self._owed: defaultdict[Counter, float] = defaultdict(float)
        self._open: dict[Row, Use] = {}

    def count(self, devices: Iterable[Entry], seconds: float) -> None:
        """These have been held, waited for or offered for so long."""
        self._ages = {series: age + seconds for series, age in self._ages.items()}
        grown = [
            (r, use.times(min(seconds, _LONGEST_SECONDS))) for r, use in total(devices).items()
        ]
        self._open = total([*self._open.items(), *grown])
        by_team = total((row._replace(user="", job=""), use) for row, use in grown if row.namespace)
        for row, use in by_team.items():
            for column, counter in metrics.TEAM_USE.items():
                self._owed[counter.labels(row.team, row.namespace, row.model)] += getattr(
                    use, column
                )
        for series in list(self._owed):
            if self._ages.setdefault(series, 0) >= self._delay:
                series.inc(self._owed.pop(series))

    def close(self, start: float, end: float) -> Span:
        """What was counted since the last call."""
        entries, self._open = list(self._open.items()), {}
        return Span(start, end, entries)


def utilisation(measured: Iterable[Entry]) -> dict[tuple[str, str], float]:
    """By namespace and job."""
    by_job = total((Row(namespace=row.namespace, job=row.job), use) for row, use in measured)
    return {
        (row.namespace, row.job): 1 - use.idle / use.held for row, use in by_job.items() if use.held
    }


def idle_gpus(
    ledger: Ledger, pods: Iterable[WatchedPod], working: Mapping[str, int]
) -> dict[str, int]:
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
