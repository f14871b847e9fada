"""Suspends, resumes, cancels and reruns jobs."""

import re

from paceline_cli import jobfile
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_cli.submit import creation, predecessor, project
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
    if bool(names) == bool(sweep):
        raise CliError("name one or more jobs, or a sweep with --sweep")
    jobs = await cluster.sweep(sweep) if sweep else [await cluster.job(name) for name in names]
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
    return lines


async def rerun(cluster: Cluster, old: str, name: str | None, *, resume: bool) -> Json:
    """A new job with the same spec and code. The old one keeps its record and its logs."""
    job = await cluster.job(old)
    spec, theirs = job["spec"], job["metadata"]
    spec["runPolicy"] = {
        k: v for k, v in spec["runPolicy"].items() if k not in ("suspend", "cancel")
    }
    if resume and not spec.get("checkpoint"):
        raise CliError(f"the job {old} has no checkpoint claim, so there is nothing to resume from")
    if resume and not _has_ended(job):
        raise CliError(f"the job {old} still uses its checkpoints; cancel it first")
    if resume:
        spec["checkpoint"].setdefault("path", old)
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


def _has_ended(job: Json) -> bool:
    return "completionTime" in job.get("status", {}) or bool(job["spec"]["runPolicy"].get("cancel"))
