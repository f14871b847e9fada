"""A live view of the jobs that have not ended."""

import asyncio
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from paceline_cli import readings, terminal, views
from paceline_cli.cluster import Cluster
from paceline_core.kube import ApiError
from paceline_core.measurements import RankMeasurement
from paceline_core.pods import Json
from paceline_core.prometheus import PrometheusError

_REFRESH_SECONDS = 2
_MAX_DETAILED = 10


@dataclass
class Entry:
    job: Json
    ranks: list[RankMeasurement]


async def read(cluster: Cluster, name: str | None) -> tuple[list[Entry], str]:
    """Also says what is missing."""
    jobs = [await cluster.job(name)] if name else await cluster.to_show(cluster.jobs_path())
    entries = [Entry(job, []) for job in jobs if name or not _has_ended(job)]
    running = [e for e in entries if e.job.get("status", {}).get("state") == "Running"]
    silent: dict[str, PrometheusError] = {}
    for entry in running[:_MAX_DETAILED]:
        try:
            entry.ranks = await readings.ranks(cluster, entry.job)
        except PrometheusError as error:
            silent[entry.job["metadata"]["name"]] = error
    if silent:
        return entries, (
            f"No worker of {', '.join(silent)} answers: a script reports only once it has started "
            f"Paceline's runtime. Prometheus cannot be read either: {next(iter(silent.values()))}"
        )
    if len(running) > _MAX_DETAILED:
        return entries, f"Workers are shown for {_MAX_DETAILED} jobs. Name another to see its own."
    return entries, "" if entries else f"No job is under way in the namespace {cluster.namespace}."


def view(entries: list[Entry], note: str) -> RenderableType:
    jobs = (views.top(each.job, each.ranks) for each in entries)
    return terminal.Plain(Group(*jobs, *([Text(note)] if note else [])))


async def watch(cluster: Cluster, name: str | None) -> None:
    """Until the named job ends. While the API server is away, the last view stays."""
    entries, note = await read(cluster, name)
    with Live(view(entries, note), auto_refresh=False) as live:
        while not (name and _has_ended(entries[0].job)):
            await asyncio.sleep(_REFRESH_SECONDS)
            try:
                entries, note = await read(cluster, name)
            except ApiError as error:
                if not error.passing:
                    raise
                note = f"This is not current: {error}"
            live.update(view(entries, note), refresh=True)


def _has_ended(job: Json) -> bool:
    return "completionTime" in job.get("status", {})
