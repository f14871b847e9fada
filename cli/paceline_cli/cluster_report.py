"""One HTML page on how a cluster's GPUs were used, by model, team, user and job."""

from collections import defaultdict
from collections.abc import Sequence

from paceline_cli import page, usage
from paceline_cli.explain import Finding
from paceline_cli.usage import Usage
from paceline_core.api.usage_record import Row, Use, total
from paceline_core.times import format_time

_MAX_ROWS, _POINTS = 20, 96
_TABLES = {
    "By model": ["model"],
    "By team": ["team"],
    "By user": ["user"],
    "By job": ["namespace", "job", "user"],
}
_PLOTS = {"held": "Devices held", "idle": "Held, but idle", "waited": "Devices waited for"}
_MEANINGS = (
    "Tables are in device hours. Idle is the part of the held time in which a GPU ran no kernel. "
    "Waited is what queued jobs asked for, shared between the models that each could use."
)


def build(found: Usage) -> str:
    findings = [Finding("Period", f"{format_time(found.start)} to {format_time(found.end)}")]
    findings += _answers(found)
    findings += [Finding("Note", "\n".join([_MEANINGS, *found.warnings]))]
    tables = dict(_table(title, found, keys) for title, keys in _TABLES.items())
    plots = {title: _series(found, column) for column, title in _PLOTS.items()}
    title = "Use of the cluster" if found.record else "Use of your namespaces"
    return page.render(title, findings, plots if found.record else None, tables)


def _answers(found: Usage) -> list[Finding]:
    whole = total((Row(), use) for _, use in found.entries).get(Row(), Use())
    models = total((Row(model=row.model), use) for row, use in found.entries)
    if not whole.held:
        answers = [Finding("Held", "no device was held")]
    else:
        known = whole.capacity >= whole.held
        of_all = f", {whole.held / whole.capacity:.0%} of the capacity" if known else ""
        idle = f"{whole.idle / whole.held:.0%} of them were idle"
        answers = [Finding("Held", f"{_hours(whole.held)} device hours{of_all}. {idle}")]
    if whole.waited:
        row, use = max(models.items(), key=lambda entry: entry[1].waited)
        answers.append(
            Finding("Most waited for", f"{row.model}: {_hours(use.waited)} device hours")
        )
    return answers


def _table(title: str, found: Usage, keys: Sequence[str]) -> tuple[str, list[dict[str, str]]]:
    lines = usage.lines(found.entries, keys)
    lines.sort(key=lambda line: float(line["device_hours"]), reverse=True)
    rows = []
    for line in lines[:_MAX_ROWS]:
        held, idle = float(line["device_hours"]), float(line["idle_hours"])
        row = {key.capitalize(): str(line[key]) or "-" for key in keys}
        if "capacity_hours" in line:
            row["Capacity"] = _figure(line["capacity_hours"])
        row |= {"Held": _figure(held), "Idle": _figure(idle)}
        row["Idle, %"] = f"{100 * idle / held:.0f}" if held else "-"
        row |= {
            "Borrowed": _figure(line["borrowed_hours"]),
            "Waited": _figure(line["waited_hours"]),
        }
        rows.append(row)
    more = f": the first {_MAX_ROWS} of {len(lines)}" if lines[_MAX_ROWS:] else ""
    return title + more, rows


def _series(found: Usage, column: str) -> page.Series:
    """The mean number of devices of each model, in each stretch of the period that is on record."""
    if (record := found.record) is None:
        return {}
    start, end = max(found.start, record.since), min(found.end, record.through)
    step, models = (end - start) / _POINTS, sorted({row.model for row, _ in found.entries})
    series: dict[str, list[tuple[float, float]]] = {model: [] for model in models}
    for at in (start + n * step for n in range(_POINTS * (step > 0))):
        seconds: defaultdict[str, float] = defaultdict(float)
        for row, use in record.between(at, at + step):
            seconds[row.model] += getattr(use, column)
        for model, points in series.items():
            points.append((at + step - start, seconds[model] / step))
    return series


def _hours(seconds: float) -> str:
    return _figure(seconds / 3600)


def _figure(hours: str | float) -> str:
    return f"{float(hours):,.{2 if 0 < float(hours) < 10 else 0}f}"
