"""All workers' output, each line behind its worker's index, across restarts."""

import asyncio
import sys

from paceline_cli.cluster import Cluster
from paceline_core.contract import gang
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json, trainer_of


async def show(cluster: Cluster, name: str, *, follow: bool) -> Json:
    """Return the job as it was last seen."""
    job = await cluster.job(name)
    reading: dict[str, asyncio.Task[None]] = {}
    attempt, state = "0", None
    while True:
        try:
            job = await cluster.job(name)  # before the pods, so that none is missed at the end
            selector = f"{gang.JOB}={name}"
            found = await cluster.items(path("pods", cluster.namespace), labelSelector=selector)
        except ApiError as error:
            if not follow or not error.passing:
                raise
            await asyncio.sleep(1)
            continue
        status = job.get("status", {})
        if follow and status.get("state") != state:
            state = status.get("state")
            print(f"{name} is {state}", file=sys.stderr)
        for pod in sorted(found, key=_place):
            uid, labels = pod["metadata"]["uid"], pod["metadata"]["labels"]
            if uid not in reading and _is_of(pod, job) and _has_started(pod):
                if labels[gang.ATTEMPT] != attempt:
                    attempt = labels[gang.ATTEMPT]
                    print(f"attempt {attempt}:", file=sys.stderr)
                reading[uid] = asyncio.create_task(_copy(cluster, pod, follow))
                if not follow:
                    await reading[uid]
        for task in reading.values():
            if task.done():
                task.result()
        if not follow or "completionTime" in status:
            break
        await asyncio.sleep(1)
    if reading:
        await asyncio.wait(reading.values(), timeout=5)  # with cleanPodPolicy None, some never end
    else:
        print(f"no worker of {name} has a log; try `paceline explain {name}`", file=sys.stderr)
    return job


async def _copy(cluster: Cluster, pod: Json, follow: bool) -> None:
    """A stream that breaks is taken up where it stopped."""
    own = path("pods", cluster.namespace, pod["metadata"]["name"])
    query = {"container": trainer_of(pod["spec"])["name"], "timestamps": "true"}
    prefix, last = f"[{pod['metadata']['labels'][gang.INDEX]}] ".encode(), b""
    while True:
        seen = last
        since = {"sinceTime": seen.decode()} if seen else {}
        try:
            async for line in cluster.kube.lines(
                f"{own}/log", follow=str(follow), **query, **since
            ):
                stamp, _, text = line.partition(b" ")
                if stamp > seen and stamp[:4].isdigit():
                    last = stamp
                    sys.stdout.buffer.write(prefix + text + b"\n")
                    sys.stdout.buffer.flush()
            now = await cluster.kube.find(own) if follow else None
            if now is None or "running" not in _trainer_state(now):
                return
        except ApiError as error:
            if error.status in (400, 404):  # the pod, or its container, has gone
                return
            if not follow or not error.passing:
                raise
        await asyncio.sleep(1)


def _place(pod: Json) -> list[tuple[int, str]]:
    labels = (pod["metadata"]["labels"].get(key, "") for key in (gang.ATTEMPT, gang.INDEX))
    return [(len(label), label) for label in labels]


def _is_of(pod: Json, job: Json) -> bool:
    owners = pod["metadata"].get("ownerReferences", ())
    return any(owner["uid"] == job["metadata"]["uid"] for owner in owners)


def _trainer_state(pod: Json) -> Json:
    name, containers = trainer_of(pod["spec"])["name"], pod["status"].get("containerStatuses", ())
    return next((each["state"] for each in containers if each["name"] == name), {})


def _has_started(pod: Json) -> bool:
    return bool(_trainer_state(pod).keys() & {"running", "terminated"})
