"""The series that graph training adds to the pod's `/metrics`."""

import functools
import weakref
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.graph.team import GraphStrategy
from paceline.reporting import metrics, process
from paceline_core.contract import graph
from paceline_core.contract.worker import RANK_LABEL


class GraphCollector(Collector):
    def __init__(self) -> None:
        self._team: weakref.ref[GraphStrategy] | None = None

    def follow(self, team: GraphStrategy) -> None:
        """Weakly, so that a run which the script has dropped frees its cache."""
        self._team = weakref.ref(team)

    def collect(self) -> Iterator[Metric]:
        team = self._team() if self._team else None
        if not team or not (tallies := team.tallies):
            return
        for kind, name, meaning, field in (
            (GaugeMetricFamily, graph.LANES, "Lanes of the last step.", "lanes"),
            (GaugeMetricFamily, graph.CACHE_BYTES, "Results kept between steps.", "cache_bytes"),
            (CounterMetricFamily, graph.OPERATORS, "Operators run.", "operators"),
            (CounterMetricFamily, graph.REUSED, "Operators whose result was reused.", "reused"),
        ):
            family = kind(name, meaning, labels=[RANK_LABEL])
            for rank in process.current().devices:
                family.add_metric([str(rank)], getattr(tallies[rank], field))
            yield family


@functools.cache
def collector() -> GraphCollector:
    metrics.registry.register(own := GraphCollector())
    return own
