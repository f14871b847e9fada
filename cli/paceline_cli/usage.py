"""Device hours by team, namespace and model, from the scheduler's counters in Prometheus."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.contract import control
from paceline_core.prometheus import read_samples
from paceline_core.times import format_time, parse_time

_LABELS = ("team", "namespace", "model")
_COUNTERS = (
    control.TEAM_HELD,
    control.TEAM_BORROWED,
    control.TEAM_COMPUTING,
    control.TEAM_UNMEASURED,
)
_UNITS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LONGEST_DAYS = 731
_SCHEDULER = '{job="paceline-scheduler"}'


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


async def read(cluster: Cluster, start: float, end: float, namespace: str | None) -> list[Use]:
    only = f',namespace="{namespace}"' if namespace else ""
    hours: dict[tuple[str, ...], list[float]] = {}
    for column, counter in enumerate(_COUNTERS):
        series = f"{counter}{_SCHEDULER[:-1]}{only}}}[{int(end - start)}s]"
        query = f"sum by ({', '.join(_LABELS)}) (increase({series}))"
        for each in read_samples(
            await cluster.prometheus.ask("query", query=query, time=f"{end:.3f}")
        ):
            key = tuple(each.labels.get(label, "") for label in _LABELS)
            hours.setdefault(key, [0.0] * len(_COUNTERS))[column] = round(each.value / 3600, 4)
    return [Use(t, n, m, *row) for (t, n, m), row in sorted(hours.items()) if row[0]]


async def gap(cluster: Cluster, start: float) -> str | None:
    """A warning, if Prometheus does not reach back to the start of the period."""
    if await cluster.prometheus.ask("query", query=f"up{_SCHEDULER}", time=f"{start:.3f}"):
        return None
    return (
        f"Prometheus has nothing of the scheduler from {format_time(start)}, so earlier hours may"
        " be missing. The bundled one keeps only prometheus.retention, and only while its pod lives"
    )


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
    if ago := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([mhdw])", text):
        return now - float(ago[1]) * _UNITS[ago[2]]
    try:
        return parse_time(text)
    except ValueError:
        raise CliError(
            f"{flag} takes a time ago such as 90m, 12h, 7d or 2w, or a date such as 2026-03-01,"
            f" not {text!r}"
        ) from None
