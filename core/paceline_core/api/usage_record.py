"""Device time by team, namespace and model, kept in a ConfigMap so that it outlives Prometheus.

It holds the scheduler's counters as last read, beside the spans that their growth has filled. So
whoever reads the counters next, after whatever restart, adds each second once.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, Self

from pydantic import BaseModel

from paceline_core.contract import control
from paceline_core.pods import Json
from paceline_core.prometheus import Ask, Sample
from paceline_core.times import format_time

CONFIG_MAP, KEY = "paceline-usage", "usage.v1.json"
LABELS = ("team", "namespace", "model")
COUNTERS = (
    control.TEAM_HELD,
    control.TEAM_BORROWED,
    control.TEAM_COMPUTING,
    control.TEAM_UNMEASURED,
)
SCHEDULER = 'job="paceline-scheduler"'
Seconds = dict[str, list[float]]
"""By `team/namespace/model`, a figure for each of the counters."""

_DAY = 86400
# From each age on, spans that share so much of a timestamp are merged.
_COARSENING = ((62 * _DAY, "YYYY-MM"), (3 * _DAY, "YYYY-MM-DD"), (3600, "YYYY-MM-DDTHH"))
_MAX_BYTES = 900 << 10
# A counter that comes back after it is forgotten would be added whole.
_FORGET_SECONDS = 7 * _DAY


class Span(NamedTuple):
    start: float
    end: float
    seconds: Seconds


class Counter(NamedTuple):
    value: float
    missing_since: float | None = None


class UsageRecord(BaseModel, frozen=True):
    since: float
    through: float
    counters: dict[str, Counter] = {}
    spans: list[Span] = []

    @classmethod
    def begin(cls, readings: Sequence[Sequence[Sample]], now: float) -> Self:
        """What the counters hold already is of unknown times."""
        empty = cls(since=now, through=now)
        return empty.advance(readings, now).model_copy(update={"spans": []})

    def advance(self, readings: Sequence[Sequence[Sample]], now: float) -> Self:
        counters = {
            key: Counter(each.value, each.missing_since or now)
            for key, each in self.counters.items()
            if now - (each.missing_since or now) < _FORGET_SECONDS
        }
        grown: Seconds = defaultdict(_zeros)
        for column, samples in enumerate(readings):
            for sample in samples:
                row = row_of(sample)
                key = _key(column, sample.labels.get("instance", ""), row)
                before = counters.get(key, Counter(0)).value
                # A slight fall is a Prometheus replica that lags, and a deep one a restart.
                before = 0 if sample.value < before / 2 else before
                counters[key] = Counter(max(before, sample.value))
                if sample.value > before:
                    grown[row][column] += sample.value - before
        now = max(now, self.through)
        new = [Span(self.through, now, total([grown]))] if grown else []
        changes = {"through": now, "counters": counters, "spans": [*self.spans, *new]}
        return self.model_copy(update=changes)

    def between(self, start: float, end: float) -> Seconds:
        """A span that lies partly outside counts in proportion."""
        return total(
            {row: [part * each for each in figures] for row, figures in span.seconds.items()}
            for span in self.spans
            if (part := _part_within(span, start, end))
        )

    def compact(self) -> Self:
        """Older spans are coarser. Should it still not fit, all are, and at last the oldest go."""
        record, haste = self, 1
        while True:
            record = record.model_copy(update={"spans": _merged(record, haste)})
            if len(record.model_dump_json()) <= _MAX_BYTES or not record.spans:
                return record
            if (haste := 2 * haste) > 64:
                oldest, *rest = record.spans
                record = record.model_copy(update={"since": oldest.end, "spans": rest})


def read(config_map: Json | None) -> UsageRecord | None:
    """Raises ValueError if it is damaged."""
    text = ((config_map or {}).get("data") or {}).get(KEY)
    return None if text is None else UsageRecord.model_validate_json(text)


async def read_counters(ask: Ask) -> list[list[Sample]]:
    """All as of one moment, and with the last values of a scheduler that has just gone."""
    by = ", ".join(["instance", *LABELS])
    queries = (
        f"label_replace(max by ({by}) (last_over_time({name}{{{SCHEDULER}}}[10m])),"
        f' "counter", "{name}", "", "")'
        for name in COUNTERS
    )
    samples = await ask(" or ".join(queries))
    return [[each for each in samples if each.labels.get("counter") == name] for name in COUNTERS]


def row_of(sample: Sample) -> str:
    return "/".join(sample.labels.get(label, "") for label in LABELS)


def _zeros() -> list[float]:
    return [0.0] * len(COUNTERS)


def _key(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:12]


def total(parts: Iterable[Mapping[str, Sequence[float]]]) -> Seconds:
    found: Seconds = {}
    for part in parts:
        for row, figures in part.items():
            pairs = zip(found.get(row) or _zeros(), figures, strict=True)
            found[row] = [round(old + new, 2) for old, new in pairs]
    return found


def _part_within(span: Span, start: float, end: float) -> float:
    if start <= span.start and span.end <= end:
        return 1
    overlap = min(end, span.end) - max(start, span.start)
    return overlap / (span.end - span.start) if overlap > 0 else 0


def _merged(record: UsageRecord, haste: int) -> list[Span]:
    def period(span: Span) -> object:
        age = (record.through - span.end) * haste
        lengths = (len(shared) for least, shared in _COARSENING if age >= least)
        return format_time(span.end)[: next(lengths, None)]

    groups = (list(group) for _, group in groupby(record.spans, period))
    return [Span(g[0].start, g[-1].end, total(each.seconds for each in g)) for g in groups]
