"""Single runs, each in a folder of its own."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from bench import peers, ranks
from bench.elastic import peer, workload
from bench.elastic.workload import RANKS, Entry, Plan
from lab.shell import Argv, LabError, tail, wait_until
from paceline_core.contract import env

IN_PLACE = {env.IN_PLACE: "1"}
SECONDS_BETWEEN_CHANGES, CHANGES = 10, 8

_OURS = "-m", "bench.elastic.ours"
_FATAL_STEP, _WARM_UP = 100, 60


class _Crew:
    """Processes of which some are meant to end early."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self.folder = stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def start(self, command: Argv, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        own = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0", **variables}
        with (self.folder / "errors").open("a") as errors:
            process = subprocess.Popen(command, env=own, stderr=errors, process_group=0)
        self._stack.callback(ranks.stop, process)
        return process

    def start_here(self, arguments: Argv, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """All ranks, over loopback. Returns rank 0."""
        shared = {"WORLD_SIZE": str(RANKS), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _port(), "LIGHTHOUSE_PORT": _port()}
        own = (shared | {"RANK": str(rank), **variables} for rank in range(RANKS))
        return [self.start([sys.executable, *arguments], each) for each in own][0]  # noqa: RUF015

    def failure(self, what: str) -> LabError:
        return LabError(f"{what}:\n{tail((self.folder / 'errors').read_text(), 40)}")


@contextmanager
def _crew() -> Iterator[_Crew]:
    with ExitStack() as stack:
        yield _Crew(stack)


def _port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@dataclass(frozen=True)
class Kill:
    stall: float
    """The longest gap between two steps, from the kill on."""
    usual_step: float
    samples_lost: int


def kill(settings: peer.Settings | None) -> Kill:
    """Ours, or torchft with these settings."""
    with _crew() as crew:
        plan = Plan(str(crew.folder), steps=_FATAL_STEP + 110, fatal_step=_FATAL_STEP)
        if settings:
            paths = [str(peers.install("torchft", peer.PACKAGES)), os.environ.get("PYTHONPATH", "")]
            arguments = "-m", "bench.elastic.peer", plan.encode(), json.dumps(vars(settings))
            first = crew.start_here(arguments, {"PYTHONPATH": os.pathsep.join(paths)})
        else:
            first = crew.start_here((*_OURS, plan.encode()), IN_PLACE)
        # The last steps are left out, since torchft's replicas may run out of data apart.
        last = plan.steps - 10
        with suppress(LabError):
            wait_until(
                lambda: first.poll() is not None or _has_reached(crew.folder, last + 1),
                "a run",
                timeout=45,
                every=1,
            )
        if not _has_reached(crew.folder, last):
            raise crew.failure("the survivors did not go on")
        own = [entry for entry in workload.read(crew.folder, 0) if entry.step <= last]
        steps = range(_FATAL_STEP, last + 1)
        seen = {n for e in workload.read(crew.folder) if e.step in steps for n in e.samples}
        after = workload.gaps([entry for entry in own if entry.step >= _FATAL_STEP - 2])
        return Kill(max(after), median(after), len(steps) * plan.batch - len(seen))


def steady_seconds(variables: Mapping[str, str]) -> float:
    with _crew() as crew:
        plan = Plan(str(crew.folder), steps=_WARM_UP + 240)
        if crew.start_here((*_OURS, plan.encode()), variables).wait(600):
            raise crew.failure("an undisturbed run failed")
        return fmean(workload.gaps(workload.read(crew.folder, 0)[_WARM_UP:]))


def _churn_plan(folder: Path) -> Plan:
    return Plan(str(folder), steps=2000, batch=1536)


def steps_a_second(size: int, cores: float) -> float:
    """Of so many members that nothing disturbs, once they have settled."""
    with ranks.cluster([ranks.Node(cores=cores)] * size) as nodes, _crew() as crew:
        for command in nodes.commands((*_OURS, _churn_plan(crew.folder).encode()), crew.folder):
            crew.start(command, IN_PLACE)
        wait_until(lambda: _has_reached(crew.folder, 2 * _WARM_UP), "a run", timeout=300, every=2)
        return 1 / fmean(workload.gaps(workload.read(crew.folder, 0)[_WARM_UP:]))


def churn(cores: float) -> list[Entry]:
    """Rank 0's steps while the last rank leaves and joins in turn."""
    with ranks.cluster([ranks.Node(cores=cores)] * RANKS) as nodes, _crew() as crew:
        commands = [*nodes.commands((*_OURS, _churn_plan(crew.folder).encode()), crew.folder)]
        *_, last = (crew.start(command, IN_PLACE) for command in commands)
        wait_until(lambda: _has_reached(crew.folder, _WARM_UP), "a run", timeout=300, every=2)
        began, hold = time.monotonic(), crew.folder / "hold"
        for change in range(CHANGES):
            if change % 2:
                hold.unlink()
            else:
                hold.touch()
                last.send_signal(signal.SIGTERM)
                last.wait(60)
                last = crew.start(commands[-1], {env.JOINS_AS: f"{RANKS - 1}/{RANKS}"})
            time.sleep(max(began + (change + 1) * SECONDS_BETWEEN_CHANGES - time.monotonic(), 0))
        entries = [entry for entry in workload.read(crew.folder, 0) if entry.time >= began]
        if (changes := _changes(entries)) != CHANGES:
            raise crew.failure(f"only {changes} of {CHANGES} changes took place")
        return entries


def goodput(entries: Sequence[Entry], rates: Mapping[int, float]) -> float:
    """A stall counts at the rate of the members before it or after it, whichever is higher."""
    pairs = zip(entries, entries[1:], workload.gaps(entries), strict=False)
    possible = sum(gap * max(rates[one.members], rates[other.members]) for one, other, gap in pairs)
    return (len(entries) - 1) / possible


def _changes(entries: Sequence[Entry]) -> int:
    return sum(a.members != b.members for a, b in itertools.pairwise(entries))


def _has_reached(folder: Path, step: int) -> bool:
    return any(file.read_bytes().count(b"\n") >= step for file in folder.glob("log-0-*"))
