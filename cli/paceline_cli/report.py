"""The page on a job or a sweep: its loss, its time and its speed."""

import math
from collections.abc import Mapping

from paceline_cli import explain, outcome, page, readings, views
from paceline_cli.cluster import Cluster
from paceline_cli.page import Series
from paceline_cli.ranking import BY_LOSS, Ranking
from paceline_cli.workers import members
from paceline_core.api.status import TrainingJobStatus
from paceline_core.contract import sweep, worker
from paceline_core.measurements import even_step_seconds
from paceline_core.pods import Json
from paceline_core.prometheus import PrometheusError, read_samples
from paceline_core.times import parse_time

_POINTS = 400


async def build(cluster: Cluster, job: Json) -> str:
    status = TrainingJobStatus.model_validate(job.get("status", {}))
    (began, end), mine = _life(cluster, job), readings.selector(job)
    notes: list[explain.Finding] = []
    plots: dict[str, Series] | None
    try:
        plots, phases = (
            await _plots(cluster, mine, began, end),
            await _phases(cluster, mine, began, end),
        )
        steps = await _live_steps(cluster, job) if status.state == "Running" else None
        notes += await _padding(cluster, mine, began, end)
    except PrometheusError as error:
        plots, phases, steps = None, {}, None
        notes.append(explain.Finding("Plots", f"Prometheus cannot be read: {error}"))
    for past in reversed(status.history or []):
        if not steps and past.step_seconds and past.even_step_seconds:
            steps = past.step_seconds, past.even_step_seconds
    found = [*outcome.findings(status, end - began, end, phases)]
    if steps:
        found.append(outcome.saving(*steps, status.progress.step if status.progress else None))
    found += await explain.explain(cluster, job)
    return page.render(job["metadata"]["name"], found + notes, plots)


async def build_sweep(cluster: Cluster, name: str, ranking: Ranking) -> str:
    jobs = ranking.best_first(await cluster.sweep(name))
    rows = [_row(job, ranking) for job in jobs]
    best = f"{rows[0]['Job']}, with {ranking.text(jobs[0])}: {rows[0]['Values']}"
    topic = f"{'Highest' if ranking.highest_first else 'Lowest'} {ranking.metric}"
    unranked = ranking.value(jobs[0]) is None
    found = [explain.Finding(topic, "no job has ended with one" if unranked else best)]
    try:
        losses = {j["metadata"]["name"]: await _losses(cluster, j) for j in jobs[: page.MAX_LINES]}
    except PrometheusError as error:
        losses = {}
        found.append(explain.Finding("Plots", f"Prometheus cannot be read: {error}"))
    which = f"the first {page.MAX_LINES} jobs" if jobs[page.MAX_LINES :] else "each job"
    plots = {f"Loss of {which}, since it began to train": losses} if losses else None
    return page.render(name, found, plots, {"Jobs": rows})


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


async def _padding(cluster: Cluster, mine: str, began: float, end: float) -> list[explain.Finding]:
    query = f"avg(last_over_time({worker.PADDING_SAVED}{{{mine}}}[{math.ceil(end - began)}s]))"
    samples = read_samples(await cluster.prometheus.ask("query", query=query, time=str(end)))
    text = "{:.0%} of the tokens that the script's own batches hold were not computed"
    return [explain.Finding("Padding saved", text.format(sample.value)) for sample in samples]


async def _live_steps(cluster: Cluster, job: Json) -> tuple[float, float] | None:
    """The time per step now, and what it would be with even shares."""
    ranks = [(rank.share or 0, rank.speed or 0) for rank in await readings.ranks(cluster, job)]
    first = f'{readings.selector(job)},pod="{members(job)[0]["pod"]}"'
    steps, batches = [
        await cluster.query(f"{metric}{{{first}}}")
        for metric in (worker.STEP_SECONDS, worker.GLOBAL_BATCH)
    ]
    even = steps and batches and even_step_seconds(steps[0].value, batches[0].value, ranks)
    return (steps[0].value, even) if even else None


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
