"""Deletes jobs, and says beforehand what goes with them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from paceline_cli import outputs, workers
from paceline_cli.cluster import Cluster
from paceline_core.api.outputs import is_own
from paceline_core.pods import Json


class Doomed(NamedTuple):
    name: str
    uid: str
    what_goes: str
    loses_outputs: bool


async def survey(cluster: Cluster, names: Sequence[str], sweep: str | None) -> list[Doomed]:
    jobs = await cluster.named(names, sweep)
    uids = {job["metadata"]["uid"] for job in jobs}
    return [_doomed(job, await outputs.claims_of(cluster, job), uids) for job in jobs]


async def delete(cluster: Cluster, jobs: Sequence[Doomed]) -> None:
    for job in jobs:
        await cluster.kube.delete(cluster.jobs_path(job.name), job.uid)


def _doomed(job: Json, claims: Sequence[Json], uids: Collection[str]) -> Doomed:
    name, lost = job["metadata"]["name"], False
    text = f"{name}: its pods, its record and its logs are deleted."
    for claim in claims[:1]:
        owners = claim["metadata"].get("ownerReferences", ()) if is_own(claim) else ()
        staying = [owner["name"] for owner in owners if owner["uid"] not in uids]
        if not owners:
            text += f" The claim {claim['metadata']['name']} keeps {outputs.folders(job)}."
        elif staying and not claims[1:]:
            text += f" Its outputs stay on {claim['metadata']['name']} until {staying[0]} is too."
        elif lost := workers.has_run(job) or "checkpoint" in job["spec"]:
            text += f" So are its outputs, which `paceline download {name} FOLDER` fetches."
    return Doomed(name, job["metadata"]["uid"], text, lost)
