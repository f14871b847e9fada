"""Suspends, resumes, cancels and reruns jobs."""

import re

from paceline_cli import jobfile, output, outputs, workers
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_cli.submit import creation, predecessor, project
from paceline_core.api.outputs import place_of
from paceline_core.contract import submission
from paceline_core.pods import Json

_NOT_COPIED = (
    "kubectl.kubernetes.io/",
    "kopf.zalando.org/",
    "argocd.argoproj.io/",
    submission.ID,
    submission.OPEN_UNTIL,
)


async def change(
    cluster: Cluster, names: list[str], sweep: str | None, done: str, **policy: bool
) -> list[str]:
    """Set fields of the jobs' run policy. Returns a line for each job."""
    jobs = await cluster.named(names, sweep)
    lines = []
    for job in jobs:
        name = job["metadata"]["name"]
        if _has_ended(job):
            if not sweep and "cancel" not in policy and len(jobs) == 1:
                raise CliError(f"the job {name} has ended; `paceline rerun {name}` runs it again")
            lines.append(f"trainingjob/{name} has already ended")
            continue
        stored = (await cluster.set_policy(name, **policy))["spec"]["runPolicy"]
        if not policy.keys() <= stored.keys():
            raise CliError(
                "this cluster's Paceline is too old for that: upgrade it, or use "
                f"`kubectl delete trainingjob {name}`"
            )
        lines.append(f"trainingjob/{name} {done}")
        if (
            policy.get("suspend")
            and workers.has_run(job)
            and not await outputs.can_save(cluster, job)
        ):
            output.tell(
                f"warning: {name} has no volume to resume from. Unless it saves elsewhere, its "
                "work so far is lost"
            )
    return lines


async def rerun(cluster: Cluster, old: str, name: str | None, *, resume: bool) -> Json:
    """A new job with the same spec and code. The old one keeps its record and its logs."""
    job = await cluster.job(old)
    spec, theirs, ended = job["spec"], job["metadata"], _has_ended(job)
    spec["runPolicy"] = {
        k: v for k, v in spec["runPolicy"].items() if k not in ("suspend", "cancel")
    }
    if resume:
        await _hand_on(cluster, job, ended)
    elif spec.get("checkpoint"):
        spec["checkpoint"].pop("path", None)
    if job.get("status", {}).get("attempt"):
        spec.pop("after", None)  # that job has succeeded, and may be gone by now
    elif "after" in spec:
        await predecessor.find(cluster, spec["after"])
    stem = re.sub(r"-rerun-\w{5}$", "", old)[:45].rstrip("-.")
    metadata: Json = {"name": name} if name else {"generateName": f"{stem}-rerun-"}
    for kind in ("labels", "annotations"):
        marks = theirs.get(kind, {}).items()
        metadata[kind] = {key: value for key, value in marks if not key.startswith(_NOT_COPIED)}
    new = {"apiVersion": job["apiVersion"], "kind": job["kind"], "metadata": metadata, "spec": spec}
    jobfile.check(new, "the job")
    parts = [await cluster.find("ConfigMap", part) for part in project.parts_of(job)]
    if None in parts:
        raise CliError(f"the ConfigMaps with the code of {old} are gone; submit the project again")
    return (await creation.create(cluster, [new], list(filter(None, parts))))[0]


async def _hand_on(cluster: Cluster, job: Json, ended: bool) -> None:
    """Make the spec name the folder that the job has used."""
    name, spec, place = job["metadata"]["name"], job["spec"], place_of(job)
    claims = await outputs.claims_of(cluster, job)
    if not (place and claims) or outputs.worker_of(claims[0]) is not None:
        raise CliError(
            f"the job {name} has no checkpoint folder, so there is nothing to resume from"
        )
    if not ended:
        raise CliError(f"the job {name} still uses its checkpoints; cancel it first")
    if "checkpoint" not in spec:  # the claim goes with its last job, and must not do so unasked
        spec["runPolicy"].pop("ttlSecondsAfterFinished", None)
    spec["checkpoint"] = {"claimName": place.claim, "path": place.folder}


def _has_ended(job: Json) -> bool:
    return "completionTime" in job.get("status", {}) or bool(job["spec"]["runPolicy"].get("cancel"))
