"""Starts pairs of workers on the lab, and has them train on command."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any, NamedTuple

from lab import images, jobs
from lab.cluster import Lab
from lab.paths import RUN
from lab.shape import STANDARD, SYSTEM
from lab.shell import LabError, wait_until
from paceline_core.api import API_VERSION, KIND
from paceline_core.contract import gang
from paceline_core.pods import Json

NODES = [name for name in STANDARD if name != SYSTEM]
_PATIENCE = 300


class Script(NamedTuple):
    """The arguments of `worker.training`."""

    way: str
    width: int
    batch: int
    bucket_mb: float | None = None


@dataclass
class Pair:
    ranks: "list[Connection[Any, Any]]"
    nodes: tuple[str, ...]
    predicted: float = 0

    def train(self, steps: int) -> list[float]:
        """The seconds of each step on rank 0."""
        for rank in self.ranks:
            rank.send(steps)
        seconds: list[list[float]] = [_receive(rank) for rank in self.ranks]
        return seconds[0]

    def timed_step(self) -> float:
        """After a pause, the first step starts out of step and with cold caches."""
        return self.train(2)[1]

    def stop(self) -> None:
        for rank in self.ranks:
            rank.send(0)


class Stage:
    def __init__(self, lab: Lab, namespace: str) -> None:
        self._lab, self._namespace, self._serial = lab, namespace, count()
        shutil.copy(Path(__file__).with_name("worker.py"), RUN / "shared")
        socket = RUN / "shared/placement.socket"
        socket.unlink(missing_ok=True)
        self._listener = Listener(str(socket), backlog=16)
        socket.chmod(0o777)
        socket_object: Any = self._listener
        socket_object._listener._socket.settimeout(_PATIENCE)  # a pod that fails never connects
        self._hosts: dict[str, tuple[Connection[Any, Any], str]] = {}

    def start_hosts(self) -> None:
        """An Indexed Job under the default scheduler, with one pod on each node."""
        job = {"completionMode": "Indexed", "completions": len(NODES), "parallelism": len(NODES)}
        template = _template(["python", "/shared/worker.py", "host"], {"job-name": "hosts"})
        self._apply("batch/v1", "Job", "hosts", {**job, "template": template})
        for _ in NODES:
            connection = self._listener.accept()
            node, _ = _receive(connection)
            self._hosts[node] = connection, _receive(connection)

    def pair_on(self, nodes: tuple[str, ...], script: Script) -> Pair:
        serial = next(self._serial)
        shared = {"MASTER_ADDR": self._hosts[nodes[0]][1], "MASTER_PORT": str(20000 + serial)}
        for rank, node in enumerate(nodes):
            environment = {**shared, "RANK": str(rank), "WORLD_SIZE": str(len(nodes))}
            self._hosts[node][0].send((f"pair-{serial}", environment))
        return Pair(self._greet(len(nodes), script), nodes)

    @contextmanager
    def training_job(self, script: Script, hints: Json) -> Iterator[Pair]:
        name = f"job-{next(self._serial)}"
        template = _template(["python", "/shared/worker.py", "job", name], {gang.JOB: name})
        self._apply(
            API_VERSION, KIND, name, {"workers": 2, "workload": hints, "template": template}
        )
        ranks = self._greet(2, script)
        pods = self._get("pods", f"--selector={gang.JOB}={name}")["items"]
        nodes = tuple(sorted((pod["spec"]["nodeName"] for pod in pods), key=NODES.index))
        pair = Pair(ranks, nodes, float(pods[0]["metadata"]["annotations"][gang.PREDICTED_STEP]))
        yield pair
        pair.stop()
        wait_until(lambda: jobs.has_ended(self._get("trainingjob", name)), f"{name} to end")

    def start_hog(self, node: str) -> None:
        container = {"name": "hog", "image": images.TARGETS["train"], "resources": _REQUESTS}
        spin = {"command": ["timeout", "900", "python", "-c", "while True: pass"]}
        spec = {"nodeName": node, "terminationGracePeriodSeconds": 0}
        self._apply("v1", "Pod", "hog", {**spec, "containers": [{**container, **spin}]})

    def _greet(self, ranks: int, script: Script) -> "list[Connection[Any, Any]]":
        arrived = [self._listener.accept() for _ in range(ranks)]
        ordered = sorted(arrived, key=lambda connection: _receive(connection)[1])
        for connection in ordered:
            connection.send(tuple(script))
        return ordered

    def _get(self, *arguments: str) -> Any:
        return self._lab.get(f"--namespace={self._namespace}", *arguments)

    def _apply(self, version: str, kind: str, name: str, spec: Json) -> None:
        metadata = {"name": name, "namespace": self._namespace}
        body = {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
        self._lab.run("kubectl", "apply", "--filename=-", stdin=json.dumps(body))


_REQUESTS = {"requests": {"cpu": "100m"}}


def _template(command: list[str], own_labels: dict[str, str]) -> Json:
    fields = {"NODE": "spec.nodeName", "ADDRESS": "status.podIP"}
    env: list[Json] = [
        {"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in fields.items()
    ]
    container = {
        "name": "trainer",
        "image": images.TARGETS["train"],
        "command": command,
        "env": [*env, {"name": "OMP_NUM_THREADS", "value": "1"}],
        "resources": _REQUESTS,
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": own_labels}}
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": "shared", "hostPath": {"path": "/var/lib/shared"}}],
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        },
    }
    return {"spec": spec}


def _receive(connection: "Connection[Any, Any]") -> Any:
    if not connection.poll(_PATIENCE):
        raise LabError(f"a worker said nothing for {_PATIENCE} s")
    return connection.recv()
