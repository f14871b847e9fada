"""Fits one running node of the namespace back end with a driver, a toolkit and a device plugin."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.cgroups import Cgroup
from lab.gpus import toolkit
from lab.gpus.driver import Driver
from lab.gpus.models import Model
from lab.node import Node
from lab.paths import ROOT
from lab.shell import spawn


@dataclass(frozen=True)
class GpuNode:
    """A node that has, or can be given, simulated GPUs. Its device plugin runs in `cgroup`."""

    node: Node
    cgroup: Cgroup

    @property
    def driver(self) -> Driver:
        return Driver(self.node.folder / "simulated-gpus")

    @property
    def log(self) -> Path:
        return self.node.folder / "log" / "device-plugin.log"

    @property
    def is_installed(self) -> bool:
        return self.driver.is_loaded and bool(self.cgroup.processes())

    def install(self, models: Sequence[Model]) -> None:
        self.uninstall()  # whatever an interrupted attempt left
        self.driver.install(self.node.name, models)
        self.driver.load()
        toolkit.install(self._runc, self.driver.folder)
        sockets = self.node.folder / "lib" / "kubelet" / "device-plugins"
        plugin = [sys.executable, "-m", "lab.gpus.plugin", str(self.driver.folder), str(sockets)]
        command = self.node.host.command(["env", "-C", ROOT, *plugin])
        spawn(self.cgroup.create().command(command), self.log)

    def uninstall(self) -> None:
        self.cgroup.destroy()
        self._runc.unlink(missing_ok=True)
        self.driver.uninstall()

    @property
    def _runc(self) -> Path:
        return self.node.folder / "bin" / "runc"
