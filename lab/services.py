"""Paceline's services as plain processes beside a control plane that has no kubelets.

The chart is really installed, and each process runs as its ServiceAccount with the chart's own
settings, so a missing permission shows here.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import yaml

from lab import provisioner, storage
from lab.api import Api
from lab.control_plane import ControlPlane, free_ports, on_loopback
from lab.paths import BIN, CHART, NAMESPACE
from lab.shell import Argv, LabError, run, spawn, tail, wait_until

_NO_PODS = {
    "operator": {"replicas": 0},
    "scheduler": {"replicas": 0},
    "agent": {"nodeSelector": {"absent": "true"}},
    "prometheus": {"url": "http://127.0.0.1:1"},
}


@contextmanager
def quiet_plane() -> Iterator[tuple[ControlPlane, "Services"]]:
    """A control plane of its own with the chart, for benchmarks. Nothing watches it yet, so
    nothing takes processor time from the contenders."""
    with tempfile.TemporaryDirectory() as folder, on_loopback(Path(folder)) as plane:
        services = Services(plane)
        services.install_chart()
        for idle in ("kube-scheduler", "kube-controller-manager"):
            plane.processes[idle].kill()
        try:
            yield plane, services
        finally:
            services.stop_all()


class Services:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.ports: dict[str, int] = {}
        (self.extender_port,) = free_ports(1)

    def helm(self, *arguments: str | Path, stdin: str | None = None) -> str:
        flags = [f"--kubeconfig={self._plane.kubeconfig}", f"--namespace={NAMESPACE}"]
        return run(BIN / "helm", *flags, *arguments, stdin=stdin)

    def install_chart(self, chart: Path = CHART) -> None:
        install = ["upgrade", "--install", "paceline", str(chart), "--create-namespace"]
        self.helm(*install, "--values=-", stdin=json.dumps(_NO_PODS))
        self._plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
        if "provisioner" not in self._plane.processes:
            self._start_storage()

    def start(self, part: str, *flags: str, name: str | None = None, wait: bool = True) -> None:
        """`part` is `operator`, `scheduler` or `agent`."""
        name = name or part
        (port,) = free_ports(1)
        self.ports[name] = port
        command = [str(Path(sys.executable).with_name("paceline")), part, f"--port={port}", *flags]
        if name == "scheduler":
            command.append(f"--extender-port={self.extender_port}")
        self._spawn(name, ["env", f"KUBECONFIG={self._account(part)}", *command])
        if wait:
            wait_until(lambda: self._ready(name), f"{name} to be ready; see {self.log(name)}")

    def start_kube_scheduler(self, *flags: str) -> None:
        stored = Api(self._plane, NAMESPACE).get("configmaps/paceline-scheduler")
        config = yaml.safe_load(stored["data"]["config.yaml"])
        config["clientConnection"]["kubeconfig"] = str(self._account("scheduler"))
        config["extenders"][0]["urlPrefix"] = f"http://127.0.0.1:{self.extender_port}"
        file = self._plane.folder / "kube-scheduler.json"
        file.write_text(json.dumps(config))
        self._spawn(
            "kube-scheduler",
            [BIN / "kube-scheduler", f"--config={file}", "--secure-port=0", *flags],
        )
        wait_until(self._kube_scheduler_leads, f"kube-scheduler; see {self.log('kube-scheduler')}")

    def _start_storage(self) -> None:
        """The lab's storage classes. Their provisioner ends with the control plane."""
        plane = self._plane
        plane.kubectl("apply", "--filename=-", stdin=storage.as_list(storage.classes()))
        command = [sys.executable, "-P", provisioner.__file__, str(plane.folder / "volumes")]
        argv = ["env", f"KUBECONFIG={plane.kubeconfig}", *command]
        plane.processes["provisioner"] = spawn(argv, plane.folder / "provisioner.log")

    def stop(self, name: str, *, kill: bool = False) -> int:
        process = self.processes.pop(name)
        if kill:
            process.kill()
        else:
            process.terminate()
        return process.wait(30)

    def stop_all(self) -> None:
        for name in list(self.processes):
            self.stop(name, kill=True)

    def peak_mebibytes(self, name: str) -> float:
        status = Path(f"/proc/{self.processes[name].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def log(self, name: str) -> Path:
        return self._plane.folder / f"paceline-{name}.log"

    def _spawn(self, name: str, argv: Argv) -> None:
        self.processes[name] = spawn(argv, self.log(name))

    def _account(self, part: str) -> Path:
        flags = [f"--namespace={NAMESPACE}", "--duration=6h"]
        token = self._plane.kubectl("create", "token", f"paceline-{part}", *flags)
        return self._plane.write_kubeconfig(f"account-{part}", token.strip())

    def _kube_scheduler_leads(self) -> bool:
        leases = Api(self._plane, NAMESPACE).items("leases")
        ours = (each for each in leases if each["metadata"]["name"] == "paceline-kube-scheduler")
        return any(lease["spec"].get("holderIdentity") for lease in ours)

    def _ready(self, name: str) -> bool:
        if self.processes[name].poll() is not None:
            raise LabError(f"{name} exited:\n{tail(self.log(name).read_text())}")
        try:
            urlopen(f"http://127.0.0.1:{self.ports[name]}/readyz", timeout=5).close()
        except OSError:
            return False
        return True
