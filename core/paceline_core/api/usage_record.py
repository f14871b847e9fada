"""Device time by team, namespace, user, job and model, kept in a ConfigMap by the scheduler.

The whole record is in Paceline's namespace. Each other namespace has a copy of its own rows.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple, Self

from pydantic import BaseModel

from paceline_core.pods import Json
from paceline_core.times import format_time

CONFIG_MAP, COPY = "paceline-usage", "paceline-namespace-usage"
KEY, FIRST_KEY = "usage.v2.json", "usage.v1.json"

_DAY = 86400
# From each age on, spans that share so much of a timestamp are merged.
_COARSENING = ((62 * _DAY, "YYYY-MM"), (3 * _DAY, "YYYY-MM-DD"), (3600, "YYYY-MM-DDTHH"))
_MAX_BYTES = 900 << 10


class Row(NamedTuple):
    """Capacity is recorded under a model alone."""

    team: str = ""
    namespace: str = ""
    user: str = ""
    job: str = ""
    model: str = ""


class Use(NamedTuple):
    """In device seconds. `borrowed` to `idle` are each a part of `held`."""

    held: float = 0
    borrowed: float = 0
    computing: float = 0
    unmeasured: float = 0
    idle: float = 0
    waited: float = 0
    capacity: float = 0

    def times(self, factor: float) -> "Use":
        return Use(*(factor * each for each in self))


Entry = tuple[Row, Use]


class Span(NamedTuple):
    start: float
    end: float
    entries: list[Entry]


class UsageRecord(BaseModel, frozen=True):
    since: float
    detailed_since: float
    """Before it, only the first four figures are known, and no user or job."""
    through: float
    spans: list[Span] = []

    def extended(self, spans: Iterable[Span]) -> Self:
        """One that it already has counts once, as after a write whose answer was lost."""
        new = [span for span in spans if span.end > self.through]
        through = max((span.end for span in new), default=self.through)
        return self.model_copy(update={"through": through, "spans": [*self.spans, *new]})

    def between(self, start: float, end: float) -> Iterator[Entry]:
        """A span that lies partly outside counts in proportion."""
        for span in self.spans:
            if part := _part_within(span, start, end):
                yield from ((row, use.times(part)) for row, use in span.entries)

    def of_namespace(self, namespace: str) -> Self:
        spans = (
            span._replace(entries=[each for each in span.entries if each[0].namespace == namespace])
            for span in self.spans
        )
        return self.model_copy(update={"spans": [span for span in spans if span.entries]})

    def compact(self) -> Self:
        """Older spans are coarser. Should it still not fit, it gives up the least that will do."""
        for record in self._ever_smaller():
            if len(record.model_dump_json().encode()) <= _MAX_BYTES:
                break
        return record

    def _ever_smaller(self) -> Iterator[Self]:
        spans = self.spans
        for haste in (1, 4):
            spans = _merged(spans, self.through, haste)
            yield self.model_copy(update={"spans": spans})
        for eighths in range(1, 9):
            oldest = len(spans) * eighths // 8
            spans = [*map(_without_jobs, spans[:oldest]), *spans[oldest:]]
            yield self.model_copy(update={"spans": spans})
        for haste in (16, 64):
            spans = _merged(spans, self.through, haste)
            yield self.model_copy(update={"spans": spans})
        for count, gone in enumerate(spans, 1):
            yield self.model_copy(update={"since": gone.end, "spans": spans[count:]})


class _FirstFormat(BaseModel):
    since: float
    through: float
    spans: list[tuple[float, float, dict[str, tuple[float, float, float, float]]]] = []


def read(config_map: Json | None) -> UsageRecord | None:
    """Raises ValueError if it is damaged."""
    data = (config_map or {}).get("data") or {}
    if KEY in data:
        return UsageRecord.model_validate_json(data[KEY])
    if FIRST_KEY not in data:
        return None
    old, spans = _FirstFormat.model_validate_json(data[FIRST_KEY]), []
    for start, end, rows in old.spans:
        named = ((name.split("/", 2), Use(*figures)) for name, figures in rows.items())
        spans.append(Span(start, end, [(Row(t, n, model=m), use) for (t, n, m), use in named]))
    return UsageRecord(
        since=old.since, detailed_since=old.through, through=old.through, spans=spans
    )


def total(entries: Iterable[Entry]) -> dict[Row, Use]:
    found: dict[Row, Use] = {}
    for row, use in entries:
        pairs = zip(found.get(row, Use()), use, strict=True)
        found[row] = Use(*(round(old + new, 3) for old, new in pairs))
    return found


def _part_within(span: Span, start: float, end: float) -> float:
    if start <= span.start and span.end <= end:
        return 1
    overlap = min(end, span.end) - max(start, span.start)
    return overlap / (span.end - span.start) if overlap > 0 else 0


def _without_jobs(span: Span) -> Span:
    entries = total((row._replace(job=""), use) for row, use in span.entries)
    return span._replace(entries=list(entries.items()))


def _merged(spans: list[Span], now: float, haste: int) -> list[Span]:
    def period(span: Span) -> object:
        age = (now - span.end) * haste
        lengths = (len(shared) for least, shared in _COARSENING if age >= least)
        return format_time(span.end)[: next(lengths, None)]

    def joined(group: list[Span]) -> Span:
        entries = total(entry for span in group for entry in span.entries)
        return Span(group[0].start, group[-1].end, list(entries.items()))

    groups = (list(group) for _, group in groupby(spans, period))
    return [joined(group) if group[1:] else group[0] for group in groups]
