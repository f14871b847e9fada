"""Device hours from the scheduler's record: the cluster's, or the copies in a team's namespaces."""

import csv
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline_cli import durations, quota
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.api import usage_record
from paceline_core.api.usage_record import Entry, Row, UsageRecord, Use
from paceline_core.contract import control
from paceline_core.kube import ApiError, path
from paceline_core.prometheus import PrometheusError, read_samples
from paceline_core.times import format_time, parse_time

Line = dict[str, str | float]
"""A row's keys, and then its hours."""

_LONGEST_DAYS = 731
_STALE_SECONDS = 600
_SCHEDULER = 'job="paceline-scheduler"'
_COUNTERS = {
    "held": control.TEAM_HELD,
    "borrowed": control.TEAM_BORROWED,
    "computing": control.TEAM_COMPUTING,
    "unmeasured": control.TEAM_UNMEASURED,
}


@dataclass
class Usage:
    start: float
    end: float
    entries: list[Entry] = field(default_factory=list)
    record: UsageRecord | None = None
    """The cluster's, if the user may read it."""
    warnings: list[str] = field(default_factory=list)


def period(since: str, until: str | None, now: float) -> tuple[float, float]:
    start, end = _time("--since", since, now), _time("--until", until, now) if until else now
    if not 1 <= (end := min(end, now)) - start <= _LONGEST_DAYS * 86400:
        raise CliError(f"--since must be before --until and now, by at most {_LONGEST_DAYS} days")
    return start, end


def read_keys(text: str) -> list[str]:
    keys = [word.strip().lower() for word in text.split(",")]
    if not set(keys) <= set(Row._fields):
        raise CliError(f"--by takes some of {', '.join(Row._fields)}, with commas, not {text!r}")
    # Two namespaces may have jobs of one name.
    return list(dict.fromkeys(each for k in keys for each in (*["namespace"] * (k == "job"), k)))


async def read(cluster: Cluster, start: float, end: float, namespace: str | None) -> Usage:
    usage = Usage(start, end)
    try:
        usage.record = await _stored(cluster, cluster.home, usage_record.CONFIG_MAP)
    except ApiError as error:
        if error.status != 403:
            raise
        if not os.environ.get("PACELINE_PROMETHEUS_URL"):
            await _read_copies(cluster, usage, namespace)
            return usage
        usage.warnings.append(f"only Prometheus is read: {error}")
    await _read_whole(cluster, usage)
    if namespace:
        usage.entries = [each for each in usage.entries if each[0].namespace == namespace]
    return usage


async def _read_whole(cluster: Cluster, usage: Usage) -> None:
    """Prometheus may know of the time before the record began."""
    record, start, end = usage.record, usage.start, usage.end
    recorded = min(record.since, end) if record else end
    if recorded - start >= 1:
        try:
            usage.entries += await _from_prometheus(cluster, start, recorded)
            up = f"up{{{_SCHEDULER}}}"
            reaches = bool(await cluster.prometheus.ask("query", query=up, time=f"{start:.3f}"))
        except PrometheusError:
            if record is None:
                raise
            reaches = False
        if not reaches:
            began = f"usage is on record from {format_time(record.since)}, and " if record else ""
            usage.warnings.append(
                f"{began}Prometheus does not reach back to {format_time(start)}, so earlier hours "
                "may be missing"
            )
    if record:
        earlier = any(use.held for _, use in usage.entries)
        usage.entries += record.between(start, end)
        if start < record.detailed_since and (earlier or record.since < record.detailed_since):
            usage.warnings.append(
                f"before {format_time(record.detailed_since)}, users, jobs, capacity, and idle and "
                "waited hours are not known"
            )
        if record.through < end - _STALE_SECONDS:
            usage.warnings.append(f"nothing is on record after {format_time(record.through)}")


async def _read_copies(cluster: Cluster, usage: Usage, only: str | None) -> None:
    team = None if only else await quota.read(cluster)
    for namespace in team.namespaces if team else [cluster.namespace]:
        try:
            record = await _stored(cluster, namespace, usage_record.COPY)
        except ApiError as error:
            if error.status != 403 or namespace == cluster.namespace:
                raise
            usage.warnings.append(f"the namespace {namespace} is left out: you may not read it")
        else:
            usage.entries += record.between(usage.start, usage.end) if record else ()


async def _stored(cluster: Cluster, namespace: str, name: str) -> UsageRecord | None:
    try:
        return usage_record.read(await cluster.kube.find(path("configmaps", namespace, name)))
    except ValueError as error:
        raise CliError(f"the ConfigMap {name} in {namespace} is damaged: {error}") from None


async def _from_prometheus(cluster: Cluster, start: float, end: float) -> list[Entry]:
    entries = []
    for column, counter in _COUNTERS.items():
        series = f"{counter}{{{_SCHEDULER}}}[{int(end - start)}s]"
        query = f"sum by (team, namespace, model) (increase({series}))"
        answer = await cluster.prometheus.ask("query", query=query, time=f"{end:.3f}")
        for each in read_samples(answer):
            row = Row(*(each.labels.get(key, "") for key in Row._fields))
            entries.append((row, Use(**{column: each.value})))
    return entries


def lines(entries: Sequence[Entry], keys: Sequence[str]) -> list[Line]:
    """Only a model has a capacity."""
    by_model = list(keys) == ["model"] and any(use.capacity for _, use in entries)
    columns = [each for each in Use._fields if by_model or each != "capacity"]
    grouped = ((Row(**{key: getattr(row, key) for key in keys}), use) for row, use in entries)
    found: list[Line] = []
    for row, use in usage_record.total(grouped).items():
        hours = {_hours(each): round(getattr(use, each) / 3600, 4) for each in columns}
        if any(hours.values()):
            found.append({**{key: getattr(row, key) for key in keys}, **hours})
    return sorted(found, key=lambda line: [str(line[key]) for key in keys])


def _hours(column: str) -> str:
    return "device_hours" if column == "held" else f"{column}_hours"


def cells(line: Line) -> dict[str, str]:
    def heading(key: str) -> str:
        return "DEVICE HOURS" if key == "device_hours" else key.removesuffix("_hours").upper()

    return {heading(k): v or "-" if isinstance(v, str) else f"{v:.2f}" for k, v in line.items()}


def as_csv(found: Sequence[Line], keys: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(found[0] if found else [*keys, *map(_hours, Use._fields[:-1])])
    writer.writerows(map(_cell, line.values()) for line in found)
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
