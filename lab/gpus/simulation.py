"""Adds simulated GPUs to a running lab, and takes them away again."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from lab import programs
from lab.gpus.models import SIMULATED
from lab.gpus.node import GpuNode
from lab.namespaces import Namespaces
from lab.paths import NAMESPACE
from lab.shell import LabError, wait_until
from paceline_core.pods import Json

if TYPE_CHECKING:
    from lab.cluster import Lab

RESOURCE = "nvidia.com/gpu"


class Simulation:
    """The GPUs of `SIMULATED`. No node gets a label, so only the agents can tell the models."""

    def __init__(self, lab: "Lab") -> None:
        if not isinstance(lab.backend, Namespaces):
            raise LabError(
                f"the {lab.backend.name} back end cannot simulate GPUs;"
                " as root on Debian or Ubuntu, set LAB_BACKEND=namespaces"
            )
        self._lab, self._backend = lab, lab.backend

    def node(self, name: str) -> GpuNode:
        return GpuNode(self._backend.nodes[name], self._backend.cgroup().child(f"gpus-{name}"))

    def add(self) -> None:
        """Agents that already run are replaced, which is quicker than waiting until they notice."""
        missing = [name for name in SIMULATED if not self.node(name).is_installed]
        self.install(missing)
        self._replace_agents(missing)

    def install(self, names: Collection[str]) -> None:
        """Return once the kubelets offer the devices. Running agents are left to find out."""
        programs.install_compiler()
        for name in names:
            self.node(name).install(SIMULATED[name])
        for name in names:
            self._wait_for_capacity(name, len(SIMULATED[name]))

    def remove(self, names: Collection[str] = SIMULATED) -> None:
        present = [name for name in names if self.node(name).driver.folder.exists()]
        # A kubelet counts the devices of a plugin that has died for five more minutes. So each
        # plugin first reports that it has none.
        reporting = [name for name in present if self.node(name).is_installed]
        for name in reporting:
            self.node(name).driver.unload()
        for name in reporting:
            self._wait_for_capacity(name, 0)
        for name in present:
            self.node(name).uninstall()
        # An agent that has seen the devices would go on reporting them as lost.
        self._replace_agents(present)

    def are_measured(self) -> bool:
        """Prometheus has every device from the agents, whether it is healthy or not."""
        rows = self._lab.query('count by (node) (paceline_gpu_up{job="paceline-agent"})')
        counts = {labels["node"]: count for labels, count in rows}
        return counts == {name: len(models) for name, models in SIMULATED.items()}

    def agents(self, names: Collection[str]) -> list[Json]:
        """The agents' pods on these nodes."""
        selector = "--selector=app.kubernetes.io/component=agent"
        pods = self._lab.get("pods", f"--namespace={NAMESPACE}", selector)["items"]
        return [pod for pod in pods if pod["spec"].get("nodeName") in names]

    def _wait_for_capacity(self, name: str, count: int) -> None:
        wait_until(
            lambda: self._lab.get("node", name)["status"]["capacity"].get(RESOURCE) == str(count),
            f"{name} to have {count} simulated GPUs; see {self.node(name).log}",
        )

    def _replace_agents(self, names: Collection[str]) -> None:
        if not names or not (old := [pod["metadata"]["name"] for pod in self.agents(names)]):
            return
        self._lab.run("kubectl", "delete", "pods", f"--namespace={NAMESPACE}", *old)
        wait_until(
            lambda: sum(map(_is_ready, self.agents(names))) == len(names), "the new agents", every=1
        )


def _is_ready(pod: Json) -> bool:
    return any(each["ready"] for each in pod["status"].get("containerStatuses", ()))
