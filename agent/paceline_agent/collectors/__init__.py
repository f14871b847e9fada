"""Passive readings, one source a file. Each collector is a function that yields readings."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client.metrics_core import Metric

from paceline_core.contract import node

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """A counter if the name ends in `_total`, else a gauge."""

    name: str
    value: float
    labels: Mapping[str, str] = field(default_factory=dict)


Collector = Callable[[], Iterable[Reading]]


def number(path: Path) -> float | None:
    """The first word of a kernel file. None if this machine does not have or support it."""
    try:
        return float(path.read_text().split()[0])
    except (OSError, ValueError, IndexError):
        return None


class _Run(threading.Thread):
    """One call of a collector. `earlier` is what the call before it returned."""

    def __init__(self, name: str, collector: Collector, earlier: list[Reading] | None) -> None:
        super().__init__(name=name, daemon=True)
        self._collector = collector
        self.earlier, self.began = earlier, time.monotonic()
        self.readings: list[Reading] | None = None
        self.error = "it does not return"
        self.start()

    def run(self) -> None:
        try:
            self.readings = list(self._collector())
        except Exception as error:
            self.error = repr(error)


class Collectors:
    """Runs each collector alone. One that raises or hangs, as a sick GPU's driver can, is
    reported as down while the others still answer.

    Opening NVML can take seconds where the driver is not kept loaded. So a collector that misses
    `timeout` answers with its previous readings, until it has run for `hung_after` seconds.
    """

    def __init__(
        self, collectors: Mapping[str, Collector], timeout: float = 1.5, hung_after: float = 30
    ) -> None:
        self._collectors, self._timeout, self._hung_after = collectors, timeout, hung_after
        self._runs: dict[str, _Run] = {}
        self._down: set[str] = set()
        self._lock = threading.Lock()

    def read(self) -> list[Reading]:
        with self._lock:
            for name, collector in self._collectors.items():
                last = self._runs.get(name)
                if last is None or not last.is_alive():
                    self._runs[name] = _Run(name, collector, last.readings if last else None)
            deadline = time.monotonic() + self._timeout
            return [
                reading for run in self._runs.values() for reading in self._await(run, deadline)
            ]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for reading in self.read():
            if reading.name not in families:
                stem = reading.name.removesuffix("_total")
                kind = "gauge" if stem == reading.name else "counter"
                families[reading.name] = Metric(stem, node.HELP[reading.name], kind)
            families[reading.name].add_sample(reading.name, dict(reading.labels), reading.value)
        return iter(families.values())

    def _await(self, run: _Run, deadline: float) -> list[Reading]:
        run.join(max(0, deadline - time.monotonic()))
        slow = run.is_alive() and time.monotonic() < run.began + self._hung_after
        readings = run.earlier if slow else run.readings
        if readings is not None:
            self._down.discard(run.name)
        elif run.name not in self._down:
            self._down.add(run.name)
            _log.warning("the %s collector is down: %s", run.name, run.error)
        up = Reading(node.COLLECTOR_UP, float(readings is not None), {"collector": run.name})
        return [*(readings or ()), up]
