"""Device hours by team, namespace and model, from Prometheus and from the operator's record."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from paceline_cli import durations
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.api import usage_record
from paceline_core.api.usage_record import COUNTERS, LABELS, Seconds, UsageRecord
from paceline_core.kube import ApiError, path
from paceline_core.prometheus import PrometheusError, read_samples
from paceline_core.times import format_time, parse_time

_LONGEST_DAYS = 731


@dataclass(frozen=True)
class Use:
    team: str
    namespace: str
    model: str
    device_hours: float
    borrowed_hours: float
    computing_hours: float
    unmeasured_hours: float
    """Held by pods that do not report how much they compute."""


def period(since: str, until: str | None, now: float) -> tuple[float, float]:
    start, end = _time("--since", since, now), _time("--until", until, now) if until else now
    if not 1 <= (end := min(end, now)) - start <= _LONGEST_DAYS * 86400:
        raise CliError(f"--since must be before --until and now, by at most {_LONGEST_DAYS} days")
    return start, end


async def read(
    cluster: Cluster, start: float, end: float, now: float, namespace: str | None
) -> tuple[list[Use], list[str]]:
    """Also the warnings. Prometheus is the more exact, where it reaches back far enough."""
    warnings: list[str] = []
    try:
        if await _reaches(cluster, start):
            return _uses(namespace, await _increase(cluster, start, end)), warnings
        record = await _record(cluster, warnings)
        since = min(max(start, record.since), end) if record else end
        parts = [await _increase(cluster, start, since)]
        if record:
            record = record.advance(await usage_record.read_counters(cluster.query), now)
    except PrometheusError as error:
        if (record := await _record(cluster, [])) is None:
            raise
        warnings.append(f"hours after {format_time(record.through)} may be missing: {error}")
        since, parts = record.since, []
    if since > start:
        warnings.append(
            f"usage is on record from {format_time(record.since)}, and Prometheus does not "
            f"reach back to {format_time(start)}, so earlier hours may be missing"
            if record
            else f"Prometheus does not reach back to {format_time(start)}, so hours may be missing"
        )
    return _uses(namespace, *parts, record.between(start, end) if record else {}), warnings


async def _reaches(cluster: Cluster, start: float) -> bool:
    up = f"up{{{usage_record.SCHEDULER}}}"
    return bool(await cluster.prometheus.ask("query", query=up, time=f"{start:.3f}"))


async def _record(cluster: Cluster, warnings: list[str]) -> UsageRecord | None:
    try:
        own = path("configmaps", cluster.home, usage_record.CONFIG_MAP)
        return usage_record.read(await cluster.kube.find(own))
    except (ApiError, ValueError) as error:
        warnings.append(f"cannot read the ConfigMap {usage_record.CONFIG_MAP}: {error}")
        return None


async def _increase(cluster: Cluster, start: float, end: float) -> Seconds:
    seconds: Seconds = {}
    for column, counter in enumerate(COUNTERS if end - start >= 1 else ()):
        series = f"{counter}{{{usage_record.SCHEDULER}}}[{int(end - start)}s]"
        query = f"sum by ({', '.join(LABELS)}) (increase({series}))"
        answer = await cluster.prometheus.ask("query", query=query, time=f"{end:.3f}")
        for each in read_samples(answer):
            seconds.setdefault(usage_record.row_of(each), [0.0] * len(COUNTERS))[column] = (
                each.value
            )
    return seconds


def _uses(only: str | None, *parts: Seconds) -> list[Use]:
    found = []
    for row, seconds in usage_record.total(parts).items():
        team, namespace, model = row.split("/", 2)
        use = Use(team, namespace, model, *(round(each / 3600, 4) for each in seconds))
        if use.device_hours and only in (None, "", namespace):
            found.append(use)
    return sorted(found, key=dataclasses.astuple)


def rows(found: Sequence[Use]) -> list[dict[str, str]]:
    return [
        {
            "TEAM": each.team or "-",
            "NAMESPACE": each.namespace,
            "MODEL": each.model,
            "DEVICE HOURS": f"{each.device_hours:.2f}",
            "BORROWED": f"{each.borrowed_hours:.2f}",
            "COMPUTING": f"{each.computing_hours:.2f}",
            "UNMEASURED": f"{each.unmeasured_hours:.2f}",
        }
        for each in found
    ]


def as_csv(found: Sequence[Use]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in dataclasses.fields(Use))
    writer.writerows(map(_cell, dataclasses.astuple(each)) for each in found)
    return text.getvalue().removesuffix("\n")


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]", value) else value


def _time(flag: str, text: str, now: float) -> float:
    if (ago := durations.seconds(text)) is not None:
        return now - ago
    try:
        return parse_time(text)
    except ValueError:
        raise CliError(
            f"{flag} takes a time ago such as 90m, 12h, 7d or 2w, or a date such as 2026-03-01,"
            f" not {text!r}"
        ) from None
