"""The back end that needs only root: each node is a set of Linux namespaces."""

import json
import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import cgroups, image_store, images, machine, programs
from lab.backend import KILL
from lab.control_plane import ControlPlane
from lab.network import HUB_ADDRESS, Network
from lab.node import Node
from lab.paths import IMAGES, KUBECONFIG, NAME, RUN
from lab.shape import STANDARD, Limits
from lab.shell import Argv, run, spawn, step, wait_until

# Outside the checkout, so that it survives `git clean` and, like the lab, not a reboot.
_RECORD = Path("/run") / f"{NAME}.json"
_PROGRAMS = [*programs.CONTROL_PLANE, "coredns"]
# It caches as a real cluster's does, since that shapes how workers must find each other.
_COREFILE = """\
.:53 {{
    kubernetes cluster.local in-addr.arpa ip6.arpa {{
        kubeconfig {kubeconfig} lab
        pods insecure
        ttl 30
    }}
    cache 30
}}
"""


class Namespaces:
    name = "namespaces"

    def __init__(self) -> None:
        self.chart_values = {
            "scheduler.kubeScheduler.image.repository": images.KUBE_SCHEDULER.partition(":")[0],
            "prometheus.image.repository": images.PROMETHEUS.partition(":")[0],
            "prometheus.image.tag": images.PROMETHEUS.partition(":")[2],
        }
        self._network = Network(NAME)
        self.nodes = {name: Node(name, self._network.host(i)) for i, name in enumerate(STANDARD)}

    def obstacle(self) -> str | None:
        return machine.obstacle()

    def will_install(self) -> list[str]:
        conda, debian = programs.missing_conda(_PROGRAMS), programs.missing_debian()
        return [
            *([f"from conda-forge, into build/: {', '.join(conda)}"] if conda else []),
            *([f"with apt, on this machine: {', '.join(debian)}"] if debian else []),
        ]

    def install(self) -> None:
        with ThreadPoolExecutor() as pool:
            conda = pool.submit(self.install_conda)
            machine.prepare()
            conda.result()

    def install_conda(self) -> None:
        programs.install_conda(_PROGRAMS)

    def build_images(self, targets: Sequence[str]) -> None:
        current = images.fingerprint()
        with ThreadPoolExecutor(1) as pool:  # one image is loaded while the next is built
            loads = [pool.submit(self._load_third_party)]
            for target in targets:
                stamp = IMAGES / f"{target}.fingerprint"
                if not stamp.exists() or stamp.read_text() != current:
                    stamp.unlink(missing_ok=True)
                    images.build_target(target)
                    stamp.write_text(current)
                loads.append(pool.submit(image_store.load, [images.TARGETS[target]]))
            for load in loads:
                load.result()

    def run_in_base(self, script: str, folder: Path) -> None:
        images.run_in_base(script, folder)

    def start(self, targets: Sequence[str]) -> None:
        root = cgroups.Cgroup.below_current(NAME)
        _RECORD.write_text(json.dumps([str(folder) for folder in root.folders]))
        root.create()
        (RUN / "shared").mkdir(parents=True)
        (RUN / "shared").chmod(0o1777)
        self._connect()
        with step("starting the control plane"), ThreadPoolExecutor(1) as pool:
            prepared = pool.map(Node.prepare, self.nodes.values())
            plane = self._start_control_plane(root.child("hub").create())
            list(prepared)
        for node in self.nodes.values():
            node.start(root.child(f"node-{node.name}").create())
        plane.wait_until_ready()

    def is_started(self) -> bool:
        return _RECORD.exists() and self._network.exists() and self.cgroup().exists()

    def stop(self) -> None:
        if _RECORD.exists():
            self.cgroup().destroy()
        self._network.destroy()
        _RECORD.unlink(missing_ok=True)

    def limit(self, node: str, limits: Limits) -> None:
        # On the pods alone, so that a slow node's kubelet stays responsive.
        pods = self.cgroup().only_cpu().child(f"node-{node}").child("kubepods")
        wait_until(pods.exists, f"the kubelet of {node}; its logs are in {RUN / node / 'log'}")
        pods.limit_cpu(limits.cores)
        self._network.shape(self.nodes[node].host, limits.bits_per_second)

    def cut_off(self, node: str, cut: bool) -> None:
        self._network.plug(self.nodes[node].host, not cut)

    def kill(self, node: str, container: str) -> None:
        pid, _ = self.cgroup().child(f"node-{node}").find("containerd")
        socket = f"--address=/proc/{pid}/root/run/containerd/containerd.sock"
        run("ctr", socket, *KILL, container)

    def restart_api_server(self) -> None:
        hub = self.cgroup().child("hub")
        pid, argv = hub.find("kube-apiserver")
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: pid not in hub.processes(), "the API server to die")
        spawn(hub.command(self.command(argv)), RUN / "kube-apiserver.log")

    def stall_api_server(self, seconds: float) -> None:
        pid, _ = self.cgroup().child("hub").find("kube-apiserver")
        os.kill(pid, signal.SIGSTOP)
        try:
            time.sleep(seconds)
        finally:
            os.kill(pid, signal.SIGCONT)

    def command(self, argv: Argv) -> list[str]:
        return self._network.hub.command(argv)

    def cgroup(self) -> cgroups.Cgroup:
        return cgroups.Cgroup(tuple(map(Path, json.loads(_RECORD.read_text()))))

    def _load_third_party(self) -> None:
        images.build_third_party()
        image_store.load(images.THIRD_PARTY)

    def _connect(self) -> None:
        for host in [self._network.hub, *self._network.create(len(self.nodes))]:
            for node in self.nodes.values():
                if node.host != host:
                    host.run("ip", "route", "add", node.pod_subnet, "via", node.host.address)

    def _start_control_plane(self, cgroup: cgroups.Cgroup) -> ControlPlane:
        plane = ControlPlane(RUN, HUB_ADDRESS, wrap=lambda argv: cgroup.command(self.command(argv)))
        kubelets = {name: (f"system:node:{name}", "system:nodes") for name in self.nodes}
        plane.launch({"kube-proxy": ("system:kube-proxy", "lab"), **kubelets})
        (RUN / "Corefile").write_text(_COREFILE.format(kubeconfig=json.dumps(str(KUBECONFIG))))
        plane.spawn("coredns", ["-conf", RUN / "Corefile"])
        return plane
