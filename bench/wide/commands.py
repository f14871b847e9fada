"""Each command that reads, beside kubectl, on a real API server with few jobs and with many."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench.harness import interleave
from bench.scale import fleet
from lab import jobs
from lab.api import Api
from lab.paths import BIN
from lab.services import quiet_plane
from lab.shell import LabError, tail, wait_until
from paceline_core.contract import sweep

COUNTS = 10, 10_000
PEER = "kubectl get trainingjobs"
_COMMANDS = (
    "jobs",
    "jobs -o json",
    "jobs --sweep search",
    "queue",
    "top",
    "explain job-1",
    "logs job-0",
    "quota",
)
_WAITING = 5
"""Every so many jobs, one waits. The others have ended."""


def timed() -> dict[int, dict[str, list[float]]]:
    """The operator gives one job of each kind its status, and the others get copies."""

    def create(number: int) -> None:
        waits = number % _WAITING == 1
        body = jobs.manifest(f"job-{number}", runPolicy={"cancel": not waits})
        body["metadata"]["labels"] = {sweep.NAME: "search"} if number < min(COUNTS) else {}
        api.create("trainingjobs", body)
        if statuses:
            api.patch(f"trainingjobs/job-{number}/status", {"status": statuses[waits]})

    with quiet_plane() as (plane, services), tempfile.TemporaryDirectory() as folder:
        api, statuses, found = Api(plane, "default"), list[object](), {}
        fleet.each(create, range(made := 2))
        services.start("operator")
        statuses += _status(api, "job-0", "Failed"), _status(api, "job-1", "Created")
        services.stop("operator")
        command = str(Path(sys.executable).with_name("paceline"))
        lines = {words: [command, *words.split()] for words in _COMMANDS}
        lines[PEER] = [str(BIN / "kubectl"), *PEER.split()[1:]]
        run = functools.partial(_seconds, str(plane.kubeconfig), folder)
        for count in COUNTS:
            fleet.each(create, range(made, made := count))
            contenders = {words: functools.partial(run, argv) for words, argv in lines.items()}
            found[count] = interleave(contenders, rounds=3, warmup=0)
    return found


def _status(api: Api, name: str, condition: str) -> object:
    wait_until(lambda: jobs.holds(api.get(f"trainingjobs/{name}"), condition), f"{name}'s status")
    return api.get(f"trainingjobs/{name}")["status"]


def _seconds(kubeconfig: str, folder: str, argv: Sequence[str]) -> float:
    start, env = time.perf_counter(), os.environ | {"KUBECONFIG": kubeconfig}
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise LabError(f"{' '.join(argv)} failed:\n{tail(done.stderr)}")
    return time.perf_counter() - start
