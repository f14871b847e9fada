"""The back end for machines that run Docker: each node is a kind container."""

import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab import images, machine, programs
from lab.backend import KILL
from lab.cgroups import PERIOD_US
from lab.network import token_bucket
from lab.paths import BIN, KUBECONFIG, NAME, ROOT, RUN
from lab.shape import STANDARD, SYSTEM, Limits
from lab.shell import Argv, LabError, run, step, succeeds, tail

_PROGRAMS = [*programs.CLIENTS, "kubernetes-kind"]
# The image that this release of kind was built for.
_NODE_IMAGE = (
    "kindest/node:v1.34.3@sha256:08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48"
)
_BASE = "python:3.11-slim"
_SHAPE_OUT = 'tc qdisc replace dev eth0 root "$@"'
# A queue can only shape what leaves, and the link's other end belongs to the machine. So what
# arrives is passed through a second device inside the node, and shaped as it leaves that.
_SHAPE_IN = """
ip link show ifb0 > /dev/null 2>&1 || ip link add ifb0 up type ifb
tc qdisc replace dev ifb0 root "$@"
if ! tc filter show dev eth0 ingress | grep -q mirred; then
    tc qdisc replace dev eth0 ingress
    tc filter add dev eth0 ingress u32 match u32 0 0 action mirred egress redirect dev ifb0
fi
"""
# What follows if each fails: on a kernel without tbf, and on one without ifb, u32 or mirred.
_UNSHAPED = (
    "the nodes' links cannot be limited, so the lab goes on with even links",
    "what arrives at a node cannot be limited, so the lab limits only what leaves",
)


def cluster_config() -> dict[str, Any]:
    """`system` is the control plane node, which kubeadm taints."""
    nodes = []
    for name in STANDARD:
        first = name == SYSTEM
        patch = {
            "kind": "InitConfiguration" if first else "JoinConfiguration",
            "nodeRegistration": {"name": name},
        }
        nodes.append(
            {
                "role": "control-plane" if first else "worker",
                "image": _NODE_IMAGE,
                "kubeadmConfigPatches": [json.dumps(patch)],
                "extraMounts": [
                    {"hostPath": str(RUN / "shared"), "containerPath": "/var/lib/shared"}
                ],
            }
        )
    return {"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": nodes}


def shape_link(bits_per_second: float | None) -> list[list[str]]:
    """The commands that limit `eth0` from inside a node: what leaves, then what arrives."""
    discipline = token_bucket(bits_per_second) if bits_per_second else ["pfifo"]
    return [["sh", "-ec", script, "-", *discipline] for script in (_SHAPE_OUT, _SHAPE_IN)]


class Kind:
    name = "kind"

    def __init__(self) -> None:
        self.chart_values: dict[str, str] = {}
        self._said: set[str] = set()

    def obstacle(self) -> str | None:
        return machine.docker_obstacle()

    def will_install(self) -> list[str]:
        conda = programs.missing_conda(_PROGRAMS)
        return [
            *([f"from conda-forge, into build/: {', '.join(conda)}"] if conda else []),
            "into Docker: kind's node image and Paceline's two images",
        ]

    def install(self) -> None:
        programs.install_conda(_PROGRAMS)

    def build_images(self, targets: Sequence[str]) -> None:
        # The lab has no GPUs, and CUDA's build of torch would be copied to five nodes.
        flags = ["--build-arg=TORCH_FLAVOUR=cpu", "--build-arg=PIP_EXTRA_INDEX_URL"]
        for target in targets:
            with step(f"building the {target} image"):
                naming = [f"--target={target}", f"--tag={images.TARGETS[target]}"]
                run("docker", "build", *naming, *flags, ROOT)

    def run_in_base(self, script: str, folder: Path) -> None:
        # Under rootless Docker a container's root is this user, and any other id is a stranger.
        user = [] if machine.docker_is_rootless() else [f"--user={os.getuid()}"]
        flags = [*user, f"--volume={folder}:/out", "--env=PIP_EXTRA_INDEX_URL"]
        run("docker", "run", "--rm", *flags, _BASE, "sh", "-ec", script)

    def start(self, targets: Sequence[str]) -> None:
        if remedies := machine.inotify_remedies():
            self._warn(
                f"this machine's inotify limits may be too low for {len(STANDARD)} nodes. If they "
                "do not come up, run this and start again",
                *remedies,
            )
        (RUN / "shared").mkdir(parents=True)
        (RUN / "shared").chmod(0o1777)
        with step("starting kind"):
            create = [str(BIN / "kind"), "create", "cluster", f"--name={NAME}", "--config=-"]
            run(*create, f"--kubeconfig={KUBECONFIG}", stdin=json.dumps(cluster_config()))
        with step("loading the images"):
            names = [images.TARGETS[target] for target in targets]
            run(BIN / "kind", "load", "docker-image", f"--name={NAME}", *names)

    def is_started(self) -> bool:
        return (BIN / "kind").exists() and NAME in run(BIN / "kind", "get", "clusters").split()

    def stop(self) -> None:
        if self.is_started():
            # What pods wrote there belongs to their users, and only a node may delete it.
            empty = ["find", "/var/lib/shared", "-mindepth", "1", "-delete"]
            succeeds("docker", "exec", f"{NAME}-control-plane", *empty, timeout=120)
            run(BIN / "kind", "delete", "cluster", f"--name={NAME}", f"--kubeconfig={KUBECONFIG}")

    def limit(self, node: str, limits: Limits) -> None:
        inside = _inside(node)
        quota = f"{limits.cores:.0%}" if limits.cores else ""
        run(
            *[*inside, "systemctl", "set-property", "--runtime", "kubelet-kubepods.slice"],
            *[f"CPUQuota={quota}", f"CPUQuotaPeriodSec={PERIOD_US}us"],
        )
        for command, outcome in zip(shape_link(limits.bits_per_second), _UNSHAPED, strict=True):
            try:
                run(*inside, *command)
            except LabError as error:
                if limits.bits_per_second:
                    self._warn(outcome, *tail(str(error), 2).splitlines())
                return

    def cut_off(self, node: str, cut: bool) -> None:
        for chain, side in (("PREROUTING", "-i"), ("POSTROUTING", "-o")):
            rule = ["-I" if cut else "-D", chain, side, "eth0", "-j", "DROP"]
            run(*_inside(node), "iptables", "-t", "mangle", *rule)

    def kill(self, node: str, container: str) -> None:
        run(*_inside(node), "ctr", *KILL, container)

    def restart_api_server(self) -> None:
        self.kill(SYSTEM, _api_server())

    def stall_api_server(self, seconds: float) -> None:
        tasks, container = [*_inside(SYSTEM), "ctr", "--namespace=k8s.io", "tasks"], _api_server()
        run(*tasks, "pause", container)
        try:
            time.sleep(seconds)
        finally:
            run(*tasks, "resume", container)

    def command(self, argv: Argv) -> list[str]:
        return [str(word) for word in argv]

    def _warn(self, warning: str, *details: str) -> None:
        """Once, though every node may give cause."""
        if warning not in self._said:
            self._said.add(warning)
            print(f"warning: {warning}:", *details, sep="\n    ", file=sys.stderr)


def _api_server() -> str:
    return run(*_inside(SYSTEM), "crictl", "ps", "-q", "--name=apiserver").strip()


def _inside(node: str) -> list[str]:
    # kind ends a node's provider id with the name of its container.
    query = ["get", "node", node, "--output=jsonpath={.spec.providerID}"]
    container = run(BIN / "kubectl", f"--kubeconfig={KUBECONFIG}", *query).rpartition("/")[2]
    return ["docker", "exec", container]
