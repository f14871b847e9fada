"""The waiting jobs in order, from the listings that the user may read."""

from collections.abc import Iterable
from dataclasses import dataclass

from paceline_cli import views
from paceline_cli.cluster import Cluster
from paceline_core.api import API_VERSION, PLURAL, queue_listing
from paceline_core.kube import path
from paceline_core.pods import Json
from paceline_core.times import parse_time

_WHY = {"Pending": "Created", "Queued": "Scheduled"}
"""The states in which a job waits, and the condition that says for what."""


@dataclass(frozen=True)
class Waiting:
    namespace: str
    name: str
    waits_for: str
    place: int | None = None
    team: str | None = None
    gpus: int = 0
    expected_start: str | None = None


async def read(cluster: Cluster, *, everywhere: bool) -> list[Waiting]:
    namespace = None if everywhere else cluster.namespace
    jobs = await cluster.to_show(path(PLURAL, namespace, group=API_VERSION))
    return _merged(await _listed(cluster, namespace), jobs)


async def of_job(cluster: Cluster, job: Json) -> Waiting | None:
    name = job["metadata"]["name"]
    return next((w for w in await _listed(cluster, cluster.namespace) if w.name == name), None)


def start_in_words(waiting: Waiting, now: float) -> str:
    if waiting.expected_start is None:
        return "unknown"
    return f"in about {views.duration(max(1, parse_time(waiting.expected_start) - now))}"


def rows(found: Iterable[Waiting], now: float) -> list[dict[str, str]]:
    return [
        {
            "PLACE": str(each.place or "-"),
            "NAMESPACE": each.namespace,
            "NAME": each.name,
            "TEAM": each.team or "-",
            "GPUS": str(each.gpus or "-"),
            "STARTS": start_in_words(each, now),
            "WAITS FOR": each.waits_for,
        }
        for each in found
    ]


async def _listed(cluster: Cluster, namespace: str | None) -> list[Waiting]:
    named = f"metadata.name={queue_listing.CONFIG_MAP}"
    return [
        Waiting(listing["metadata"]["namespace"], **gang.model_dump())
        for listing in await cluster.items(path("configmaps", namespace), fieldSelector=named)
        for gang in queue_listing.read(listing)
    ]


def _merged(listed: Iterable[Waiting], jobs: Iterable[Json]) -> list[Waiting]:
    """A listing is some seconds old, and lacks the jobs that have no pods."""
    found = {(each.namespace, each.name): each for each in listed}
    for job in jobs:
        key, status = (job["metadata"]["namespace"], job["metadata"]["name"]), job.get("status", {})
        if (kind := _WHY.get(status.get("state", "Pending"))) is None:
            found.pop(key, None)
        elif key not in found:
            said = (c["message"] for c in status.get("conditions", ()) if c["type"] == kind)
            found[key] = Waiting(*key, next(said, "the operator has not made its pods yet"))
    return sorted(found.values(), key=lambda w: (w.place is None, w.place, w.namespace, w.name))
