"""Runs the ranks of a benchmark on nodes with shaped links and CPU quotas. Needs root.

    with cluster([Node(link=1e9, cores=0.8), Node(link=1e9, cores=0.2)]) as nodes:
        by_rank = nodes.run(["-m", "bench.example", "--worker"])

Each rank gets torchrun's environment, or MPI's, and hands back its figures with `report`.
"""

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
from typing import Any

from lab import cgroups
from lab.cgroups import Cgroup
from lab.mpi import Mpi
from lab.network import Network
from lab.shell import Argv, LabError, succeeds, tail

_ROOT = Path(__file__).resolve().parents[1]
_NETWORK, _NODE, _CGROUP, _REPORT = (f"BENCH_{n}" for n in ("NETWORK", "NODE", "CGROUP", "REPORT"))


@dataclass(frozen=True)
class Node:
    link: float | None = None
    """Bits a second each way. None is unlimited."""
    cores: float | None = None
    """Shared by the node's ranks. None is unlimited."""
    ranks: int = 1


def available() -> bool:
    """Whether this user may make network namespaces and shape their links."""
    return os.geteuid() == 0 and succeeds("unshare", "--net", "tc", "qdisc", "show")


def report(figures: object) -> None:
    """In a rank: hand something that JSON can hold to `Cluster.run`."""
    Path(os.environ[_REPORT]).write_text(json.dumps(figures))


def shape_own_link(bits_per_second: float | None) -> None:
    """In a rank: change its node's link."""
    network = Network(os.environ[_NETWORK])
    network.shape(network.host(int(os.environ[_NODE])), bits_per_second)


def limit_own_cpu(cores: float | None) -> None:
    """In a rank: change its node's quota. Some node of the cluster must have been given `cores`."""
    Cgroup((Path(os.environ[_CGROUP]),)).limit_cpu(cores)


def pin(rank: int, *, in_turn: bool = False) -> None:
    """In a rank: take one processor. Left alone, Linux can stack throttled ranks on one.

    If there are too few, the last ranks share one, or with `in_turn` all share evenly.
    """
    processors = sorted(os.sched_getaffinity(0))
    place = rank % len(processors) if in_turn else min(rank, len(processors) - 1)
    os.sched_setaffinity(0, {processors[place]})


@dataclass(frozen=True)
class Cluster:
    name: str
    nodes: Sequence[Node]
    quotas: Cgroup | None

    def run(
        self,
        arguments: Argv,
        *,
        env: Mapping[str, str] | None = None,
        mpi: Mpi | None = None,
        timeout: float = 900,
    ) -> list[Any]:
        """Run Python with `arguments` as every rank, and return what each reported, or None."""
        network = Network(self.name)
        shared = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0", **(env or {})}
        with tempfile.TemporaryDirectory() as folder:
            commands = list(self.commands(arguments, Path(folder)))
            reports = [Path(folder, f"{rank}.json") for rank in range(len(commands))]
            if mpi:
                commands = [network.hub.command(mpi.command(*commands))]
                shared |= {**mpi.env, **mpi.over_tcp}
            run_together(commands, shared, timeout)
            return [json.loads(path.read_text()) if path.exists() else None for path in reports]

    def commands(self, arguments: Argv, folder: Path) -> Iterator[list[str]]:
        """Each rank's, which reports in `folder`."""
        network = Network(self.name)
        places = [(i, local) for i, node in enumerate(self.nodes) for local in range(node.ranks)]
        for rank, (index, local_rank) in enumerate(places):
            quota = self.quotas.child(str(index)) if self.quotas else None
            own = {
                "RANK": rank,
                "WORLD_SIZE": len(places),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": self.nodes[index].ranks,
                "MASTER_ADDR": network.host(0).address,
                "MASTER_PORT": 29500,
                _NETWORK: self.name,
                _NODE: index,
                _REPORT: folder / f"{rank}.json",
                **({_CGROUP: quota.folders[0]} if quota else {}),
            }
            settings = [f"{name}={value}" for name, value in own.items()]
            command = network.host(index).command(["env", *settings, sys.executable, *arguments])
            yield quota.command(command) if quota else command


@contextmanager
def cluster(nodes: Sequence[Node]) -> Iterator[Cluster]:
    """Make the nodes, and remove them on leaving, also after Ctrl-C or SIGTERM."""
    if not available():
        raise LabError("this benchmark shapes network links, which needs root and iproute2")
    name = f"paceline-bench-{os.getpid()}"
    network = Network(name)
    with ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        stack.callback(network.destroy)
        for host, node in zip(network.create(len(nodes)), nodes, strict=True):
            network.shape(host, node.link)
        quotas = None
        if any(node.cores for node in nodes):
            if not cgroups.available():
                raise LabError("this benchmark sets CPU quotas, which needs root and cgroup v1")
            quotas = Cgroup.below_current(name, only=["cpu"])
            stack.callback(quotas.destroy)
            quotas.create()
            for index, node in enumerate(nodes):
                quotas.child(str(index)).create().limit_cpu(node.cores)
        yield Cluster(name, nodes, quotas)


def run_here(arguments: Argv, envs: Sequence[Mapping[str, str]], timeout: float) -> list[Any]:
    """Like `Cluster.run`, but over this machine's loopback, with a rank for each of `envs`.

    It needs no root.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, f"{rank}.json") for rank in range(len(envs))]
        commands = []
        for rank, env in enumerate(envs):
            own = {"RANK": rank, "LOCAL_RANK": rank, _REPORT: reports[rank], **env}
            settings = [f"{name}={value}" for name, value in own.items()]
            commands.append(["env", *settings, sys.executable, *arguments])
        shared = {
            **os.environ,
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(envs))),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
            "OMP_NUM_THREADS": "1",
        }
        run_together(commands, shared, timeout)
        return [json.loads(path.read_text()) if path.exists() else None for path in reports]


def run_together(commands: Sequence[Argv], env: Mapping[str, str], timeout: float) -> None:
    """Run all to their end. If one fails, stop the rest and raise with the end of their output."""
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryFile("w+", errors="replace") as errors, ExitStack() as stack:
        running = []
        for argv in commands:
            process = subprocess.Popen(
                argv, env=env, cwd=_ROOT, stdin=subprocess.DEVNULL, stderr=errors, process_group=0
            )
            stack.callback(stop, process)
            running.append(process)
        while (codes := [process.poll() for process in running]) != [0] * len(running):
            if any(codes) or time.monotonic() > deadline:
                errors.seek(0)
                what = f"exited with {codes}" if any(codes) else f"took over {timeout:.0f} s"
                raise LabError(f"the ranks {what}:\n{tail(errors.read(), 60)}")
            time.sleep(0.2)


def stop(process: subprocess.Popen[Any]) -> None:
    """End a process that leads its own group. SIGTERM comes first, so mpiexec ends its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
