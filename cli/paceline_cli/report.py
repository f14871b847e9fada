"""One HTML page on a job or a sweep, with plots inline. It loads nothing and runs no script."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from paceline_cli import explain, outcome, readings, views
from paceline_cli.cluster import Cluster
from paceline_cli.ranking import BY_LOSS, Ranking
from paceline_core.api.status import TrainingJobStatus
from paceline_core.contract import sweep, worker
from paceline_core.measurements import even_step_seconds
from paceline_core.pods import Json
from paceline_core.prometheus import PrometheusError, read_samples
from paceline_core.times import parse_time

Series = Mapping[str, Sequence[tuple[float, float]]]
"""Seconds since the job was created, and values, by legend."""

_POINTS, _MAX_LINES = 400, 8
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555", "#8c564b"]
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
dt { font-weight: 600 } dd { margin: 0 0 .6em; white-space: pre-wrap; overflow-wrap: anywhere }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 1.5em }
figure { margin: 0 } figcaption { font-weight: 600 }
table { border-collapse: collapse; margin-bottom: 1.5em }
th, td { text-align: left; padding: .2em 1.5em .2em 0; border-bottom: 1px solid #ddd }
main:has(> :only-child) { grid-template-columns: minmax(0, 640px) }
small { margin-right: 1em; white-space: nowrap }
svg text { font-size: 11px; fill: #555 } polyline { fill: none; stroke-width: 1.5 }
"""


async def build(cluster: Cluster, job: Json) -> str:
    status = TrainingJobStatus.model_validate(job.get("status", {}))
    (began, end), mine = _life(cluster, job), readings.selector(job)
    notes: list[explain.Finding] = []
    try:
        plots, phases = (
            await _plots(cluster, mine, began, end),
            await _phases(cluster, mine, began, end),
        )
        steps = await _live_steps(cluster, job) if status.state == "Running" else None
    except PrometheusError as error:
        plots, phases, steps = {}, {}, None
        notes.append(explain.Finding("Plots", f"Prometheus cannot be read: {error}"))
    for past in reversed(status.history or []):
        if not steps and past.step_seconds and past.even_step_seconds:
            steps = past.step_seconds, past.even_step_seconds
    found = [*outcome.findings(status, end - began, end, phases)]
    if steps:
        found.append(outcome.saving(*steps, status.progress.step if status.progress else None))
    found += await explain.explain(cluster, job)
    return page(job["metadata"]["name"], found + notes, plots)


async def build_sweep(cluster: Cluster, name: str, ranking: Ranking) -> str:
    jobs = ranking.best_first(await cluster.sweep(name))
    rows = [_row(job, ranking) for job in jobs]
    best = f"{rows[0]['Job']}, with {ranking.text(jobs[0])}: {rows[0]['Values']}"
    topic = f"{'Highest' if ranking.highest_first else 'Lowest'} {ranking.metric}"
    unranked = ranking.value(jobs[0]) is None
    found = [explain.Finding(topic, "no job has ended with one" if unranked else best)]
    try:
        losses = {j["metadata"]["name"]: await _losses(cluster, j) for j in jobs[:_MAX_LINES]}
    except PrometheusError as error:
        losses = {}
        found.append(explain.Finding("Plots", f"Prometheus cannot be read: {error}"))
    which = f"the first {_MAX_LINES} jobs" if jobs[_MAX_LINES:] else "each job"
    return page(name, found, {f"Loss of {which}, since it began to train": losses}, rows)


def _row(job: Json, ranking: Ranking) -> dict[str, str]:
    metadata, status = job["metadata"], job.get("status", {})
    return {
        "Job": metadata["name"],
        "Values": metadata.get("annotations", {}).get(sweep.VALUES, ""),
        **({} if ranking.metric == BY_LOSS.metric else {ranking.metric: ranking.text(job)}),
        "Loss": BY_LOSS.text(job),
        "Step": str(status.get("progress", {}).get("step", "-")),
        "State": views.state(status),
        "Time on nodes": views.duration(status.get("serviceSeconds")),
    }


async def _losses(cluster: Cluster, job: Json) -> list[tuple[float, float]]:
    """From the first, so that jobs which queued for each other can be compared."""
    query = f"max({worker.LOSS}{{{readings.selector(job)}}})"
    points = (await _series(cluster, query, *_life(cluster, job))).get("", ())
    return [(at - points[0][0], loss) for at, loss in points]


def _life(cluster: Cluster, job: Json) -> tuple[float, float]:
    began = parse_time(job["metadata"]["creationTimestamp"])
    ended = job.get("status", {}).get("completionTime")
    return began, max(began + 1, parse_time(ended) if ended else cluster.kube.clock.now())


async def _plots(cluster: Cluster, mine: str, began: float, end: float) -> dict[str, Series]:
    queries = _queries(mine, max(60, 2 * _resolution(began, end)))
    return {title: await _series(cluster, query, began, end) for title, query in queries.items()}


async def _series(cluster: Cluster, query: str, began: float, end: float) -> Series:
    span = {"start": str(began), "end": str(end), "step": str(_resolution(began, end))}
    return {
        _legend(row["metric"]): [(at - began, float(value)) for at, value in row["values"]]
        for row in await cluster.prometheus.ask("query_range", query=query, **span)
    }


def _resolution(began: float, end: float) -> int:
    return max(1, math.ceil((end - began) / _POINTS))


async def _phases(cluster: Cluster, mine: str, began: float, end: float) -> dict[str, float]:
    """Each attempt has pods of its own, whose counters start at 0."""
    query = f"sum by (phase) (max_over_time({worker.TIME}{{{mine}}}[{math.ceil(end - began)}s]))"
    samples = read_samples(await cluster.prometheus.ask("query", query=query, time=str(end)))
    spent = {sample.labels.get("phase"): sample.value for sample in samples}
    return {phase.value: spent[phase] for phase in worker.Phase if phase in spent}


async def _live_steps(cluster: Cluster, job: Json) -> tuple[float, float] | None:
    """The time per step now, and what it would be with even shares."""
    ranks = [(rank.share or 0, rank.speed or 0) for rank in await readings.ranks(cluster, job)]
    first = f'{readings.selector(job)},pod="{job["status"]["attempt"]["workers"][0]["pod"]}"'
    steps, batches = [
        await cluster.query(f"{metric}{{{first}}}")
        for metric in (worker.STEP_SECONDS, worker.GLOBAL_BATCH)
    ]
    even = steps and batches and even_step_seconds(steps[0].value, batches[0].value, ranks)
    return (steps[0].value, even) if even else None


def page(
    name: str,
    findings: Sequence[explain.Finding],
    plots: Mapping[str, Series],
    rows: Sequence[Mapping[str, str]] = (),
) -> str:
    facts = "".join(f"<dt>{escape(f.topic)}</dt><dd>{escape(f.text)}</dd>" for f in findings)
    figures = "".join(_figure(title, series) for title, series in plots.items())
    nothing = (
        "<p>There are no plots: the script reported nothing, or Prometheus no longer has it.</p>"
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(name)}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{_STYLE}</style><h1>{escape(name)}</h1><dl>{facts}</dl>"
        f"{_table(rows) if rows else ''}<main>{figures or nothing}</main></html>\n"
    )


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    """Each row has its cells by heading."""
    headings = "".join(f"<th>{escape(heading)}</th>" for heading in rows[0])
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row.values()) for row in rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in (headings, *cells))}</table>"


def _queries(mine: str, window: int) -> dict[str, str]:
    queries = {
        "Step": f"max({worker.STEP}{{{mine}}} > 0)",  # it is 0 while an attempt starts
        "Loss": f"max({worker.LOSS}{{{mine}}})",
        "Seconds per step": f"max({worker.STEP_SECONDS}{{{mine}}})",
        "Share of the batch, %": f"100 * max by (rank, node) ({worker.SHARE}{{{mine}}})",
        "Samples per second of compute": f"max by (rank, node) ({worker.SPEED}{{{mine}}})",
    }
    spent = f"sum by (rank, node) (rate({worker.TIME}{{{mine}}}[{window}s]))"
    for phase in worker.Phase:
        part = f'sum by (rank, node) (rate({worker.TIME}{{{mine},phase="{phase}"}}[{window}s]))'
        queries[f"Time in {phase}, %"] = f"100 * {part} / {spent}"
    return queries


def _legend(labels: Mapping[str, str]) -> str:
    return f"{labels['rank']} on {labels.get('node')}" if "rank" in labels else ""


def _figure(title: str, series: Series) -> str:
    finite = {name: [p for p in points if math.isfinite(p[1])] for name, points in series.items()}
    if not (points := [point for line in finite.values() for point in line]):
        return ""
    right = max(x for x, _ in points) or 1
    low, high = min(0, *(y for _, y in points)), max(y for _, y in points)
    high = high if high > low else low + 1
    parts = []
    for part in (0, 0.5, 1):
        y, x = 150 - 140 * part, 50 + 280 * part
        parts.append(f'<line x1="50" x2="330" y1="{y}" y2="{y}" stroke="#ddd"/>')
        parts.append(
            f'<text x="46" y="{y + 4}" text-anchor="end">{low + (high - low) * part:.3g}</text>'
        )
        parts.append(
            f'<text x="{x}" y="168" text-anchor="middle">{views.duration(right * part)}</text>'
        )
    keys = []
    for n, (name, line) in enumerate(finite.items()):
        colour = _COLOURS[n] if n < _MAX_LINES else "#ccc"
        xy = (
            f"{50 + 280 * x / right:.1f},{150 - 140 * (y - low) / (high - low):.1f}"
            for x, y in line
        )
        parts.append(f'<polyline stroke="{colour}" points="{" ".join(xy)}"/>')
        if name and n < _MAX_LINES:
            keys.append(f'<small style="color:{colour}">{escape(name)}</small> ')
    if len(finite) > _MAX_LINES:
        keys.append(f"<small>and {len(finite) - _MAX_LINES} more</small>")
    svg = (
        f'<svg viewBox="0 0 350 175" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    )
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}{''.join(keys)}</figure>"
