"""Connects the user's terminal and ports to a worker, through kubectl."""

import asyncio
import re
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from paceline_cli import explain, kubectl, logs, output, views, workers
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_cli.submit import creation, unpack
from paceline_cli.submit.plan import Plan
from paceline_core.kube import ApiError
from paceline_core.pods import Json

_BEST_SHELL = 'exec "$(command -v bash || echo sh)" "$@"'
_KILLED = 128 + 9


class Port(NamedTuple):
    local: int
    remote: int


def read_port(text: str) -> Port:
    """One that is taken is refused before the shell queues."""
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    port = Port(int(found[1] or found[2]), int(found[2])) if found else Port(0, 0)
    if not all(0 < number < 65536 for number in port):
        raise CliError(f"--port takes a port such as 8888, or LOCAL:REMOTE, not {text!r}")
    try:
        socket.create_server(("127.0.0.1", port.local)).close()
    except OSError as error:
        raise CliError(
            f"cannot listen on port {port.local}: {error.strerror}. Name another, as in "
            f"--port OTHER:{port.remote}"
        ) from None
    return port


async def enter(
    cluster: Cluster, name: str, worker: int, command: str | None, ports: Sequence[Port]
) -> int:
    """Returns the shell's exit code."""
    workers.check_index(job := await cluster.job(name), worker)
    await workers.check_may(cluster, "exec", *["portforward"] * bool(ports))
    if (container := (await workers.running(cluster, job)).get(worker)) is None:
        state = views.state(job.get("status", {}))
        raise CliError(f"worker {worker} of {name} is not running; the job is {state}")
    return await _connect(container, command, ports)


async def open_new(cluster: Cluster, plan: Plan, command: str | None, ports: Sequence[Port]) -> int:
    """The job is deleted however this ends. If this is killed outright, its keeper ends it."""
    await workers.check_may(cluster, "exec", *["portforward"] * bool(ports))
    (job,) = await creation.create(cluster, *plan)
    name = job["metadata"]["name"]
    try:
        container = await _await_start(cluster, name)
        output.tell(f"{name} ends when you leave it. Only what is on a volume is kept.")
        if (code := await _connect(container, command, ports)) == _KILLED:
            with suppress(CliError, ApiError):
                last_words = logs.Excerpt(lambda line: output.tell(line.text), tail=1)
                await logs.read(cluster, await cluster.job(name), 0, last_words)
        return code
    finally:
        deleting = asyncio.ensure_future(_delete(cluster, name, job["metadata"]["uid"]))
        try:
            await asyncio.shield(deleting)
        finally:  # the terminal may be closed just as the shell is left
            await deleting


async def _delete(cluster: Cluster, name: str, uid: str) -> None:
    try:
        await cluster.kube.delete(cluster.jobs_path(name), uid)
    except ApiError as error:
        output.tell(f"warning: {name} could not be deleted, and ends once it is idle: {error}")


async def _await_start(cluster: Cluster, name: str) -> workers.Container:
    said: set[str] = set()
    while True:
        try:
            job = await cluster.job(name)
            running = await workers.running(cluster, job) if "status" in job else {}
        except ApiError as error:
            if not error.passing:
                raise
            job, running = {}, {}
        if "completionTime" in job.get("status", {}):
            raise CliError(f"{name} ended before it could be entered: {_news(job)[0]}")
        for line in _news(job):
            if line not in said:
                said.add(line)
                output.tell(line)
        if running:
            return running[0]
        await asyncio.sleep(1)


def _news(job: Json) -> list[str]:
    found = explain.from_status(job) if "status" in job else ()
    # It is created suspended, and its status may still say so.
    stale = (
        "Running",
        *["Suspended"] * (not job.get("spec", {}).get("runPolicy", {}).get("suspend")),
    )
    return [f"{each.topic}: {each.text}" for each in found if each.topic not in stale]


async def _connect(container: workers.Container, command: str | None, ports: Sequence[Port]) -> int:
    program = (container.spec.get("command") or [""])[0]
    activator = [program] * program.endswith(f"/{unpack.ACTIVATOR}")
    words = [*activator, "sh", "-c", _BEST_SHELL, "sh", *(["-c", command] if command else [])]
    terminal = sys.stdin.isatty() and sys.stdout.isatty()
    forwards = [asyncio.create_task(_forward(container, port)) for port in ports]
    try:
        async with kubectl.running(container.command(*words, terminal=terminal)) as process:
            code = await process.wait()
    finally:
        for task in forwards:
            task.cancel()
        await asyncio.gather(*forwards, return_exceptions=True)
    return code if code >= 0 else 128 - code


async def _forward(container: workers.Container, port: Port) -> None:
    """kubectl gives up when a connection is refused, as it is until the server has started."""
    output.tell(f"Port {port.remote} of the worker is at http://127.0.0.1:{port.local}")
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.DEVNULL)
    while True:
        async with kubectl.running(container.forward("{}:{}".format(*port)), **quiet) as process:
            await process.wait()
        await asyncio.sleep(0.5)
