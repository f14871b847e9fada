"""One node of the namespace back end: containerd, a kubelet and kube-proxy, with their settings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import cgroups, image_store, images
from lab.control_plane import SERVICE_RANGE
from lab.network import HUB_ADDRESS, Host
from lab.paths import BIN, RUN
from lab.shape import SYSTEM, SYSTEM_TAINT
from lab.shell import spawn

POD_RANGE = "10.203.0.0/16"


@dataclass(frozen=True)
class Node:
    name: str
    host: Host

    @property
    def pod_subnet(self) -> str:
        return f"10.203.{self.host.number}.0/24"

    @property
    def folder(self) -> Path:
        return RUN / self.name

    def prepare(self) -> None:
        for name in ("bin", "lib", "log", "cni"):
            (self.folder / name).mkdir(parents=True)
        image_store.clone(self.folder / "lib" / "containerd")
        (self.folder / "containerd.toml").write_text(self._containerd())
        for name, settings in {
            "cni/lab.conflist": self._cni(),
            "kubelet.json": self._kubelet(),
            "kube-proxy.json": self._proxy(),
        }.items():
            (self.folder / name).write_text(json.dumps(settings, indent=2))
        self.host.sysctl("ipv4.ip_forward", 1)
        self.host.sysctl("bridge.bridge-nf-call-iptables", 1)
        # There is no default route, and a packet needs some route before kube-proxy rewrites it.
        self.host.run("ip", "route", "add", SERVICE_RANGE, "dev", "eth0")

    def start(self, cgroup: cgroups.Cgroup) -> None:
        isolate = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--cgroup"]
        script = Path(__file__).with_suffix(".sh")
        arguments = [self.name, self.host.address, *map(str, (self.folder, RUN / "shared", BIN))]
        command: list[str | Path] = [
            *isolate,
            "--fork",
            "--mount-proc",
            "--kill-child",
            script,
            *arguments,
        ]
        command += cgroups.hierarchies()
        spawn(cgroup.command(self.host.command(command)), self.folder / "log" / "node.log")

    def _containerd(self) -> str:
        return f"""\
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
# Without CAP_SYS_RESOURCE, every pod would fail with a misleading "pipe: EOF".
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = {json.dumps(str(self.folder / "cni"))}
"""

    def _cni(self) -> dict[str, Any]:
        bridge = {
            "type": "bridge",
            "bridge": "cni0",
            "isDefaultGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": self.pod_subnet},
        }
        return {"cniVersion": "0.4.0", "name": "lab", "plugins": [bridge]}

    def _kubelet(self) -> dict[str, Any]:
        taints = [{"key": SYSTEM_TAINT, "effect": "NoSchedule"}] if self.name == SYSTEM else []
        return {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": str(RUN / "ca.crt")}},
            "registerWithTaints": taints,
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "clusterDNS": [HUB_ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "volumePluginDir": "/var/lib/volume-plugins",
            "nodeStatusUpdateFrequency": "2s",
            # The machine is not the kubelet's to tune, nor its disk to clean.
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "maxOpenFiles": 20000,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
            # Or five kubelets would keep walking the same large image store.
            "localStorageCapacityIsolation": False,
        }

    def _proxy(self) -> dict[str, Any]:
        return {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": str(RUN / "kube-proxy.kubeconfig")},
            "mode": "iptables",
            "clusterCIDR": POD_RANGE,
            "oomScoreAdj": 0,
            # Zeros leave the machine's connection tracking alone.
            "conntrack": {
                "maxPerCore": 0,
                "tcpEstablishedTimeout": "0s",
                "tcpCloseWaitTimeout": "0s",
            },
        }
