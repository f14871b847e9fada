"""All workers' output, each line behind its worker's index, across restarts."""

import asyncio
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress

from paceline_cli import output, terminal
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.api import kept_logs
from paceline_core.contract import gang
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json, trainer_in


async def show(cluster: Cluster, name: str, attempt: int | None) -> None:
    """One attempt's output, by default the latest's: from its pods, or else as it was kept."""
    job = await cluster.job(name)
    latest = _latest(job)
    number = latest if attempt is None else attempt
    if number > latest:
        raise CliError(f"{name} has no attempt {number}; its latest is {latest}")
    pods = {_index(pod): pod for pod in await _pods(cluster, job) if _attempt(pod) == number}
    try:
        kept = await _kept(cluster, job, number, but=pods)
    except ApiError as error:
        if error.status != 403 or (attempt is not None and not pods):
            raise
        output.tell(f"warning: the logs of deleted pods are left out: {error}")
        kept = {}
    if attempt is None and number and (pods or kept):
        output.tell(f"attempt {number}:")
    for index in sorted(pods.keys() | kept.keys()):
        if index in pods:
            await _copy(cluster, pods[index], follow=False)
        else:
            _write(index, kept[index].removesuffix(b"\n").split(b"\n"))
    if pods or kept:
        return
    if number < latest:
        raise CliError(
            f"no log of attempt {number} was kept: it had no output, is not among the last ten, or"
            " could not be copied"
        )
    earlier = f", or --attempt {number - 1}" if number else ""
    output.tell(f"no worker of {name} has a log; try `paceline explain {name}`{earlier}")


async def follow(cluster: Cluster, name: str) -> Json:
    """Return the job once it has ended."""
    job = await cluster.job(name)
    reading: dict[tuple[int, int], asyncio.Task[None]] = {}
    unfinished, announced, state = _latest(job), 0, None
    while True:
        try:
            job = await cluster.job(name)  # before the pods, so that none is missed at the end
            pods = await _pods(cluster, job)
        except ApiError as error:
            if not error.passing:
                raise
            await asyncio.sleep(1)
            continue
        status = job.get("status", {})
        ended = "completionTime" in status
        if status.get("state") != state:
            state = status.get("state")
            output.tell(f"{name} is {state}")
        # Pods can come and go between two looks.
        while unfinished < _latest(job) + ended:
            known = (*reading, *map(_place, pods))
            seen = {index for number, index in known if number == unfinished}
            with suppress(ApiError):
                for index, text in sorted((await _kept(cluster, job, unfinished, seen)).items()):
                    _write(index, text.removesuffix(b"\n").split(b"\n"))
            unfinished += 1
        for pod in sorted(pods, key=_place):
            if _place(pod) not in reading:
                if _attempt(pod) != announced:
                    announced = _attempt(pod)
                    output.tell(f"attempt {announced}:")
                reading[_place(pod)] = asyncio.create_task(_copy(cluster, pod, follow=True))
        for task in reading.values():
            if task.done():
                task.result()
        if ended:
            break
        await asyncio.sleep(1)
    if reading:
        await asyncio.wait(reading.values(), timeout=5)  # with cleanPodPolicy None, some never end
    return job


async def _pods(cluster: Cluster, job: Json) -> list[Json]:
    """Those whose trainers have started."""
    selector = f"{gang.JOB}={job['metadata']['name']}"
    found = await cluster.items(path("pods", cluster.namespace), labelSelector=selector)
    return [pod for pod in found if _is_of(pod, job) and _has_started(pod)]


async def _kept(cluster: Cluster, job: Json, number: int, but: Collection[int]) -> dict[int, bytes]:
    """What the operator copied of an attempt that has ended, by worker."""
    current = job.get("status", {}).get("attempt", {})
    whole = len(but) >= len(current.get("workers", ())) or "verdict" not in current
    if number == _latest(job) and whole:
        return {}
    labels = kept_logs.labels(job["metadata"]["name"], number)
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    for each in await cluster.items(path("configmaps", cluster.namespace), labelSelector=selector):
        if _is_of(each, job):
            try:
                return {i: text for i, text in kept_logs.decode(each).items() if i not in but}
            except ValueError as error:
                name = each["metadata"]["name"]
                raise CliError(f"the ConfigMap {name} is damaged: {error}") from None
    return {}


def _write(index: int, lines: Iterable[bytes]) -> None:
    """A file or a pipe gets the bytes that the worker wrote."""
    if sys.stdout.isatty():
        lines = (terminal.log_line(line.decode(errors="replace")).encode() for line in lines)
    sys.stdout.buffer.writelines(b"[%d] %s\n" % (index, line) for line in lines)
    sys.stdout.buffer.flush()


async def _copy(cluster: Cluster, pod: Json, *, follow: bool) -> None:
    """A stream that breaks is taken up where it stopped."""
    own = path("pods", cluster.namespace, pod["metadata"]["name"])
    query = {"container": trainer_in(pod)["name"], "timestamps": "true"}
    last = b""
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
                    _write(_index(pod), [text])
            now = await cluster.kube.find(own) if follow else None
            if now is None or "running" not in _trainer_state(now):
                return
        except ApiError as error:
            if error.status in (400, 404):  # the pod, or its container, has gone
                return
            if not follow or not error.passing:
                raise
        await asyncio.sleep(1)


def _latest(job: Json) -> int:
    return int(job.get("status", {}).get("attempt", {}).get("number", 0))


def _attempt(pod: Json) -> int:
    return int(pod["metadata"]["labels"][gang.ATTEMPT])


def _index(pod: Json) -> int:
    return int(pod["metadata"]["labels"][gang.INDEX])


def _place(pod: Json) -> tuple[int, int]:
    return _attempt(pod), _index(pod)


def _is_of(owned: Json, job: Json) -> bool:
    owners = owned["metadata"].get("ownerReferences", ())
    return any(owner["uid"] == job["metadata"]["uid"] for owner in owners)


def _trainer_state(pod: Json) -> Json:
    name, containers = trainer_in(pod)["name"], pod["status"].get("containerStatuses", ())
    return next((each["state"] for each in containers if each["name"] == name), {})


def _has_started(pod: Json) -> bool:
    return bool(_trainer_state(pod).keys() & {"running", "terminated"})
