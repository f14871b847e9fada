"""The lab as a whole, on whichever back end this machine can run."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from lab import images, storage
from lab.backend import Backend
from lab.gpus.simulation import Simulation
from lab.kind import Kind
from lab.namespaces import Namespaces
from lab.paths import BIN, CHART, KUBECONFIG, NAMESPACE, RUN
from lab.shape import STANDARD, SYSTEM, SYSTEM_TAINT, Limits
from lab.shell import LabError, run, step, succeeds, wait_until

_FINGERPRINT = RUN / "fingerprint"


class NoBackendError(LabError):
    """Neither back end can run here."""


def choose() -> "Lab":
    """kind where Docker runs, else namespaces. `LAB_BACKEND` names one instead."""
    backends: list[Backend] = [Kind(), Namespaces()]
    wanted = os.environ.get("LAB_BACKEND")
    if wanted and wanted not in (backend.name for backend in backends):
        raise LabError(f"LAB_BACKEND is {wanted!r}; it must be 'kind' or 'namespaces'")
    obstacles = []
    for backend in backends:
        if wanted in (None, "", backend.name):
            if (obstacle := backend.obstacle()) is None:
                return Lab(backend)
            obstacles.append(obstacle)
    raise NoBackendError(f"the lab cannot run here: {' and '.join(obstacles)}")


@contextmanager
def running(*, brisk: bool = True) -> Iterator["Lab"]:
    """The lab for a while. It stays up only if it was up before."""
    lab = choose()
    was_up = lab.is_up()
    try:
        lab.up(brisk=brisk)
        yield lab
    finally:
        if not was_up:
            lab.down()


@dataclass(frozen=True)
class Lab:
    backend: Backend

    @property
    def environment(self) -> dict[str, str]:
        path = os.pathsep.join([str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]])
        return {
            "PATH": path,
            "KUBECONFIG": str(KUBECONFIG),
            "KUBECACHEDIR": str(RUN / "cache"),
        }

    def run(self, *argv: str | Path, stdin: str | None = None) -> str:
        return run(*self.backend.command(argv), stdin=stdin, env=self.environment)

    def get(self, *arguments: str) -> Any:
        return json.loads(self.run("kubectl", "get", *arguments, "--output=json"))

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        return [
            (row["metric"], float(row["value"][1])) for row in self.ask("query", query=expression)
        ]

    def ask(self, endpoint: str, **parameters: str) -> Any:
        """Ask the chart's Prometheus, through the API server."""
        service = f"/api/v1/namespaces/{NAMESPACE}/services/paceline-prometheus:9090/proxy"
        url = f"{service}/api/v1/{endpoint}?{urlencode(parameters)}"
        return json.loads(self.run("kubectl", "get", "--raw", url))["data"]["result"]

    def is_up(self) -> bool:
        ask = [str(BIN / "kubectl"), f"--kubeconfig={KUBECONFIG}", "get", "--raw=/readyz"]
        return self.backend.is_started() and succeeds(*self.backend.command(ask))

    def up(self, *, brisk: bool = True, simulated_gpus: bool = False) -> None:
        gpus = Simulation(self) if simulated_gpus else None
        self.start_cluster()
        self.install_paceline(brisk=brisk, gpus=gpus)

    def start_cluster(self, *, train: bool = True) -> None:
        """Leave a healthy one with current images alone; replace any other.

        Without `train`, the training image is not built.
        """
        self.backend.install()
        targets = [target for target in images.TARGETS if train or target != "train"]
        current = " ".join([images.fingerprint(), *targets])
        running = _FINGERPRINT.read_text() if _FINGERPRINT.exists() else ""
        if not (running.startswith(current) and self.is_up()):
            self.down()
            self.backend.build_images(targets)
            self.backend.start(targets)
            with step("waiting for the nodes"):
                wait_until(self.nodes_ready, f"the nodes; the logs are in {RUN}", timeout=180)
            _FINGERPRINT.write_text(current)
        self.reshape(STANDARD)

    def install_paceline(self, *, brisk: bool = True, gpus: Simulation | None = None) -> None:
        """Unless `brisk` is false it measures every few seconds, since nobody wants to wait minutes
        for a lab to notice a change. Simulated GPUs are added to a running lab, or taken from it.
        """
        if gpus:
            with step("adding simulated GPUs"):
                gpus.add()
        elif isinstance(self.backend, Namespaces):
            Simulation(self).remove()
        objects = storage.as_list([*storage.classes(), *storage.provisioning()])
        self.run("kubectl", "apply", "--filename=-", stdin=objects)
        self.add_claim("default", "checkpoints")
        with step("helm install paceline charts/paceline"):
            self._install_chart(brisk)
        with step("waiting for the agents' first measurements"):
            wait_until(self._measured, "the scheduler to have measurements of every node")
            if gpus:
                wait_until(gpus.are_measured, "the agents to report the simulated GPUs")
            # Five agents that start together on a few cores first measure each other.
            with suppress(LabError):
                wait_until(self._settled, "the measurements to settle", timeout=20)

    def down(self) -> None:
        self.backend.stop()
        if RUN.exists():
            shutil.rmtree(RUN)

    def add_claim(self, namespace: str, name: str) -> Path:
        """One that all nodes can mount at once. Returns where this machine sees its files."""
        folder = RUN / "shared" / namespace
        if folder.exists():
            return folder
        folder.mkdir()
        folder.chmod(0o777)
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": namespace}
        size, path = {"storage": "1Gi"}, f"/var/lib/shared/{namespace}"
        for kind, title, spec in (
            ("PersistentVolume", namespace, {"capacity": size, "hostPath": {"path": path}}),
            ("PersistentVolumeClaim", name, {"resources": {"requests": size}}),
        ):
            body = {"apiVersion": "v1", "kind": kind, "metadata": {"name": title}}
            text = json.dumps(body | {"spec": shared | spec})
            self.run("kubectl", "apply", f"--namespace={namespace}", "--filename=-", stdin=text)
        return folder

    def reshape(self, shape: Mapping[str, Limits]) -> None:
        for node, limits in shape.items():
            self.backend.limit(node, limits)

    def nodes_ready(self) -> bool:
        ready = [
            node
            for node in self.get("nodes")["items"]
            if any(
                c["type"] == "Ready" and c["status"] == "True" for c in node["status"]["conditions"]
            )
            and all(taint["key"] == SYSTEM_TAINT for taint in node["spec"].get("taints", []))
        ]
        return len(ready) == len(STANDARD)

    def _measured(self) -> bool:
        nodes = len(STANDARD)
        links = f"count(paceline_link_bandwidth_bytes_per_second) >= {nodes * (nodes - 1)}"
        try:
            return bool(
                self.query(f"{links} and max(paceline_scheduler_measured_nodes) == {nodes}")
            )
        except LabError:  # the Service has no endpoint yet
            return False

    def _settled(self) -> bool:
        rows = self.query("min_over_time(paceline_node_cpu_usable_cores[5s])")
        return all(cores > 0.9 * (STANDARD[labels["node"]].cores or 0) for labels, cores in rows)

    def _install_chart(self, brisk: bool) -> None:
        repository, _, tag = images.TARGETS["control-plane"].partition(":")
        values = {
            "image": {"repository": repository, "tag": tag},
            "nodeSelector": {"kubernetes.io/hostname": SYSTEM},
            "tolerations": [{"key": SYSTEM_TAINT, "operator": "Exists"}],
        }
        if brisk:
            values |= {
                "agent": {"probeIntervalSeconds": 5},
                "prometheus": {"scrapeIntervalSeconds": 2},
            }
        self.run(
            *["helm", "upgrade", "--install", "paceline", str(CHART), "--values=-", "--wait"],
            *[f"--namespace={NAMESPACE}", "--create-namespace", "--timeout=5m"],
            *[f"--set={key}={value}" for key, value in self.backend.chart_values.items()],
            stdin=json.dumps(values),
        )
