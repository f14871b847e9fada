"""etcd, the API server, the controller manager and the default scheduler, as plain processes.

The full lab starts them in its hub namespace. Tests start them alone on loopback, as any user,
with Node objects that have no kubelet.
"""

import json
import secrets
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import trustme

from lab.paths import BIN, OTHER_KUBERNETES
from lab.shell import Argv, LabError, run, spawn, succeeds, tail, wait_until

# Alpha in 1.34, and unknown before. It does nothing until a class names an extended resource.
DRA_GATES = () if OTHER_KUBERNETES else ("--feature-gates=DRAExtendedResource=true",)
SERVICE_RANGE = "10.202.0.0/16"
_API_NAMES = ["10.202.0.1", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"]


@dataclass
class ControlPlane:
    folder: Path
    address: str
    api_port: int = 6443
    etcd_port: int = 2379
    peer_port: int = 2380
    wrap: Callable[[Argv], Argv] = lambda argv: argv
    """Turns a command into one that runs where the control plane lives."""
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "admin.kubeconfig"

    def launch(self, users: Mapping[str, tuple[str, str]] | None = None) -> None:
        """Start everything, and return once the API answers.

        Each of `users`, a user and a group, gets the file `KEY.kubeconfig`.
        """
        self._write_keys()
        self._write_users({"admin": ("admin", "system:masters"), **(users or {})})
        self.spawn("etcd", self._etcd_flags())
        self.spawn("kube-apiserver", self._api_server_flags())
        self._wait_for("get", "--raw=/readyz")
        alone = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self.spawn("kube-controller-manager", [*alone, *self._controller_flags()])
        self.spawn("kube-scheduler", alone)

    def wait_until_ready(self) -> None:
        self._wait_for("get", "serviceaccount", "default")

    def spawn(self, program: str, flags: Argv) -> None:
        log = self.folder / f"{program}.log"
        self.processes[program] = spawn(self.wrap([BIN / program, *flags]), log)

    def restart(self, program: str) -> None:
        """Kill it, start it again, and return once the API answers."""
        process = self.processes[program]
        process.kill()
        process.wait()
        self.processes[program] = spawn(cast(Argv, process.args), self.folder / f"{program}.log")
        self._wait_for("get", "--raw=/readyz")

    def kubectl(self, *arguments: str | Path, stdin: str | None = None) -> str:
        return run(*self._kubectl(arguments), stdin=stdin)

    def write_kubeconfig(self, name: str, token: str) -> Path:
        cluster = {
            "server": f"https://{self.address}:{self.api_port}",
            "certificate-authority": str(self.folder / "ca.crt"),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def _kubectl(self, arguments: Argv) -> Argv:
        flags = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}"]
        return self.wrap([BIN / "kubectl", *flags, *arguments])

    def _wait_for(self, *arguments: str) -> None:
        def ready() -> bool:
            for program, process in self.processes.items():
                if process.poll() is not None:
                    log = (self.folder / f"{program}.log").read_text(errors="replace")
                    raise LabError(f"{program} exited with {process.returncode}:\n{tail(log)}")
            return succeeds(*self._kubectl(arguments))

        wait_until(ready, f"`kubectl {' '.join(arguments)}`; the logs are in {self.folder}")

    def _write_keys(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.crt")
        for name, issued in {
            "serving": authority.issue_cert(self.address, *_API_NAMES),
            "kubelet-client": authority.issue_cert(
                "apiserver", common_name="apiserver", organization_name="system:masters"
            ),
        }.items():
            issued.private_key_and_cert_chain_pem.write_to_path(self.folder / f"{name}.pem")
        trustme.CA().private_key_pem.write_to_path(self.folder / "accounts.key")

    def _write_users(self, users: Mapping[str, tuple[str, str]]) -> None:
        rows = []
        for name, (user, group) in users.items():
            token = secrets.token_hex(16)
            self.write_kubeconfig(name, token)
            rows.append(f"{token},{user},{user},{group}\n")
        (self.folder / "tokens.csv").write_text("".join(rows))

    def _etcd_flags(self) -> list[str]:
        clients, peers = (f"http://127.0.0.1:{port}" for port in (self.etcd_port, self.peer_port))
        return [
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        ]

    def _api_server_flags(self) -> list[str]:
        here = self.folder
        return [
            f"--etcd-servers=http://127.0.0.1:{self.etcd_port}",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            f"--secure-port={self.api_port}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            f"--tls-cert-file={here}/serving.pem",
            f"--tls-private-key-file={here}/serving.pem",
            f"--client-ca-file={here}/ca.crt",
            f"--token-auth-file={here}/tokens.csv",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={here}/accounts.key",
            f"--service-account-signing-key-file={here}/accounts.key",
            f"--kubelet-client-certificate={here}/kubelet-client.pem",
            f"--kubelet-client-key={here}/kubelet-client.pem",
            "--kubelet-preferred-address-types=InternalIP",
            "--authorization-mode=Node,RBAC",
            # The second is on in OpenShift, and makes our roles prove that they suffice there.
            "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
            # This etcd is too old for watch-list; with it, even a plain watch fails.
            "--feature-gates=WatchList=false",
            *(DRA_GATES if self._alone else ()),
            # An Endpoints object may not name loopback.
            f"--endpoint-reconciler-type={'none' if self._alone else 'lease'}",
        ]

    def _controller_flags(self) -> list[str]:
        return [
            "--use-service-account-credentials",
            f"--service-account-private-key-file={self.folder}/accounts.key",
            f"--root-ca-file={self.folder}/ca.crt",
            f"--flex-volume-plugin-dir={self.folder}/flex",
            # Without kubelets, it would declare every node lost.
            "--controllers=*,-node-lifecycle-controller" if self._alone else "--controllers=*",
        ]

    @property
    def _alone(self) -> bool:
        return self.address == "127.0.0.1"


@contextmanager
def on_loopback(folder: Path) -> Iterator[ControlPlane]:
    api, etcd, peer = free_ports(3)
    plane = ControlPlane(folder, "127.0.0.1", api, etcd, peer)
    try:
        plane.launch()
        plane.wait_until_ready()
        yield plane
    finally:
        for process in plane.processes.values():
            process.kill()
            process.wait()


def free_ports(count: int) -> tuple[int, ...]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return tuple(listener.getsockname()[1] for listener in held)
