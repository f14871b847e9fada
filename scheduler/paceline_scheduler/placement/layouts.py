"""The fewest nodes of each GPU model that could hold a gang, if nothing else ran."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from paceline_scheduler.model.records import Gang
from paceline_scheduler.placement.cost import Route, StepPredictor
from paceline_scheduler.placement.ledger import Host, Ledger
from paceline_scheduler.placement.sharding import holds


class Layout(NamedTuple):
    workers: Mapping[Host, int]
    """The nodes stand for any of their size. The fullest comes first."""
    route: Route


class Layouts:
    """For gangs whose workers are alike and ask for GPUs. Only the GPUs are counted."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._roomiest: dict[Hashable, dict[str, list[Host]]] = {}
        self._layouts: dict[Hashable, dict[str, Layout]] = {}

    def of(self, gang: Gang) -> Mapping[str, Layout]:
        """By model, for those that have enough GPUs, and enough memory in them."""
        key = gang.eligibility, gang.demand.gpus, gang.demand.rdma, gang.size, gang.memory_needs
        if (layouts := self._layouts.get(key)) is None:
            cost = StepPredictor(gang, self._ledger.survey)
            filled = ((model, _fill(gang, hosts)) for model, hosts in self._hosts(gang).items())
            layouts = {model: Layout(each, cost.route(each)) for model, each in filled if each}
            self._layouts[key] = layouts
        return layouts

    def _hosts(self, gang: Gang) -> dict[str, list[Host]]:
        if (key := gang.eligibility) not in self._roomiest:
            by_model = self._roomiest.setdefault(key, {})
            hosts = self._ledger.eligible(gang).values()
            for host in sorted(hosts, key=lambda h: (-_gpus(gang, h), -h.profile.link)):
                by_model.setdefault(host.model_for(gang), []).append(host)
        return self._roomiest[key]


def _gpus(gang: Gang, host: Host) -> int:
    return host.node.allocatable.get(gang.demand.gpu_resource, 0)


def _fill(gang: Gang, hosts: list[Host]) -> dict[Host, int] | None:
    workers, left = {}, gang.size
    for host in hosts:
        workers[host] = min(left, _gpus(gang, host) // gang.demand.gpus)
        if not (left := left - workers[host]):
            return workers if holds(gang, workers) else None
    return None
