"""All workers' output, each line behind its worker's index, across restarts."""

import asyncio
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from paceline_cli import output, terminal, workers
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.api import kept_logs
from paceline_core.contract import gang
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json, trainer_in


@dataclass(frozen=True)
class LogLine:
    worker: int
    data: bytes
    """As the worker wrote it, without its newline."""

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(frozen=True)
class Excerpt:
    """Which of a job's lines to read, and who takes them."""

    take: Callable[[LogLine], object]
    worker: int | None = None
    tail: int | None = None
    """So many of each worker's last lines."""

    def has(self, index: int) -> bool:
        return self.worker in (None, index)


def show(line: LogLine, prefix: str = "") -> None:
    """A file or a pipe gets the bytes that the worker wrote."""
    data = terminal.log_line(line.text).encode() if sys.stdout.isatty() else line.data
    sys.stdout.buffer.write(b"[%s%d] %s\n" % (prefix.encode(), line.worker, data))
    sys.stdout.buffer.flush()


async def show_sweep(cluster: Cluster, name: str, worker: int | None, tail: int | None) -> None:
    for job in await cluster.sweep(name):
        take = partial(show, prefix=f"{job['metadata']['name']} ")
        await read(cluster, job, None, Excerpt(take, worker, tail))


async def read(cluster: Cluster, job: Json, attempt: int | None, excerpt: Excerpt) -> None:
    """One attempt's output, by default the latest's: from its pods, or else as it was kept."""
    name, latest = job["metadata"]["name"], _latest(job)
    number = latest if attempt is None else attempt
    if number > latest:
        raise CliError(f"{name} has no attempt {number}; its latest is {latest}")
    pods: dict[int, list[Json]] = {}
    for pod in sorted(await workers.started(cluster, job), key=_place):
        if _attempt(pod) == number:
            pods.setdefault(workers.index(pod), []).append(pod)
    try:
        kept = await _kept(cluster, job, number, but=pods)
    except ApiError as error:
        if error.status != 403 or (attempt is not None and not pods):
            raise
        output.tell(f"warning: the logs of deleted pods are left out: {error}")
        kept = {}
    indices = sorted(filter(excerpt.has, pods.keys() | kept.keys()))
    if attempt is None and number and indices:
        output.tell(f"attempt {number} of {name}:")
    for index in indices:
        for pod in pods.get(index, ()):
            await _copy(cluster, pod, excerpt, follow=False)
        if index not in pods:
            _hand_over({index: kept[index]}, excerpt)
    if indices:
        return
    workers.check_index(job, excerpt.worker)
    if pods or kept:
        output.tell(f"worker {excerpt.worker} of {name} has no log in attempt {number}")
        return
    if number < latest:
        raise CliError(
            f"no log of attempt {number} was kept: it had no output, is not among the last ten, or"
            " could not be copied"
        )
    earlier = f", or --attempt {number - 1}" if number else ""
    output.tell(f"no worker of {name} has a log; try `paceline explain {name}`{earlier}")


async def follow(cluster: Cluster, name: str, excerpt: Excerpt) -> Json:
    """Return the job once it has ended. A worker that starts meanwhile is shown whole."""
    job = await cluster.job(name)
    workers.check_index(job, excerpt.worker)
    reading: dict[tuple[int, int, int], asyncio.Task[None]] = {}
    unfinished, announced, state = _latest(job), 0, None
    while True:
        try:
            job = await cluster.job(name)  # before the pods, so that none is missed at the end
            pods = await workers.started(cluster, job)
        except ApiError as error:
            if not error.passing:
                raise
            await asyncio.sleep(1)
            continue
        status = job.get("status", {})
        ended = "completionTime" in status
        # A job is created suspended, and its status may still say so.
        released = status.get("state") == "Suspended" and not job["spec"]["runPolicy"]["suspend"]
        if status.get("state") != state and not released:
            state = status.get("state")
            output.tell(f"{name} is {state}")
        # Pods can come and go between two looks.
        while unfinished < _latest(job) + ended:
            known = (*reading, *map(_place, pods))
            seen = {index for number, index, _ in known if number == unfinished}
            with suppress(ApiError):
                _hand_over(await _kept(cluster, job, unfinished, seen), excerpt)
            unfinished += 1
        for pod in sorted(pods, key=_place):
            if _place(pod) not in reading and excerpt.has(workers.index(pod)):
                if _attempt(pod) != announced:
                    announced = _attempt(pod)
                    output.tell(f"attempt {announced}:")
                copying = _copy(cluster, pod, excerpt, follow=True)
                reading[_place(pod)] = asyncio.create_task(copying)
        excerpt = replace(excerpt, tail=None)
        for task in reading.values():
            if task.done():
                task.result()
        if ended:
            break
        await asyncio.sleep(1)
    if reading:
        await asyncio.wait(reading.values(), timeout=5)  # with cleanPodPolicy None, some never end
    return job


async def _kept(cluster: Cluster, job: Json, number: int, but: Collection[int]) -> dict[int, bytes]:
    """What the operator copied of an attempt that has ended, by worker."""
    current = job.get("status", {}).get("attempt", {})
    whole = len(but) >= len(current.get("workers", ())) or "verdict" not in current
    if number == _latest(job) and whole:
        return {}
    labels = kept_logs.labels(job["metadata"]["name"], number)
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    for each in await cluster.items(path("configmaps", cluster.namespace), labelSelector=selector):
        if workers.is_of(each, job):
            try:
                return {i: text for i, text in kept_logs.decode(each).items() if i not in but}
            except ValueError as error:
                name = each["metadata"]["name"]
                raise CliError(f"the ConfigMap {name} is damaged: {error}") from None
    return {}


def _hand_over(kept: Mapping[int, bytes], excerpt: Excerpt) -> None:
    for index in sorted(filter(excerpt.has, kept)):
        lines = kept[index].removesuffix(b"\n").split(b"\n")
        first = 0 if excerpt.tail is None else max(0, len(lines) - excerpt.tail)
        for line in lines[first:]:
            excerpt.take(LogLine(index, line))


async def _copy(cluster: Cluster, pod: Json, excerpt: Excerpt, *, follow: bool) -> None:
    """A stream that breaks is taken up where it stopped."""
    own = path("pods", cluster.namespace, pod["metadata"]["name"])
    query = {"container": trainer_in(pod)["name"], "timestamps": "true"}
    tail = {} if excerpt.tail is None else {"tailLines": str(excerpt.tail)}
    last = b""
    while True:
        seen = last
        since = {"sinceTime": seen.decode()} if seen else tail
        try:
            async for line in cluster.kube.lines(
                f"{own}/log", follow=str(follow), **query, **since
            ):
                stamp, _, text = line.partition(b" ")
                if stamp > seen and stamp[:4].isdigit():
                    last = stamp
                    excerpt.take(LogLine(workers.index(pod), text))
            now = await cluster.kube.find(own) if follow else None
            if now is None or "running" not in workers.trainer_state(now):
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


def _place(pod: Json) -> tuple[int, int, int]:
    return _attempt(pod), workers.index(pod), workers.generation(pod)
