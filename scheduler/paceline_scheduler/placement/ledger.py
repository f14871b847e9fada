"""What is booked on each node, and so how many more pods each could take."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from paceline_scheduler.model.accelerators.record import EITHER, Accelerator, is_named
from paceline_scheduler.model.records import Booking, Footprint, Gang, Node, RunningGang
from paceline_scheduler.model.resources import HOST_PORT, Resources
from paceline_scheduler.model.workload import CPU
from paceline_scheduler.placement.profiles import NodeProfile, Survey

_UNLIMITED = 1 << 30
_UNKNOWN = Accelerator()


@dataclass(slots=True, eq=False)
class Host:
    """A node in the ledger: what it can do, and what is booked on it."""

    node: Node
    profile: NodeProfile
    free: Resources
    tenants: list[Footprint] = field(default_factory=list)
    threads: int = 0
    """Of the workers that are booked here."""
    repelling: int = 0
    """How many tenants have anti-affinity."""

    def slots(self, footprint: Footprint) -> int:
        """How many more pods with this footprint fit."""
        count, free = _UNLIMITED, self.free
        for name, amount in footprint.requests.items():
            fit = (free[name] if name in free else name.startswith(HOST_PORT)) // amount
            if fit < count:
                if fit <= 0:
                    return 0
                count = fit
        if footprint.anti_affinity or self.repelling:
            if any(footprint.repels(other) or other.repels(footprint) for other in self.tenants):
                return 0
            if footprint.repels(footprint):
                return 1
        return count

    def shortage(self, footprint: Footprint) -> str:
        """Why no more fit, to follow a count of nodes."""
        for name, amount in footprint.requests.items():
            if self.free.get(name, name.startswith(HOST_PORT)) < amount:
                return f"short of {name}"
        return "barred by anti-affinity"

    def objection(self, gang: Gang) -> str:
        """Why the gang could not use this node even if it were empty. Empty if it could."""
        node, demand = self.node, gang.demand
        if node.name in gang.barred:
            return "that failed this job, or are under suspicion"
        for rules in demand.rules:
            if (node.taints or rules.choices) and (
                objection := rules.objection(node.name, node.labels, node.taints)
            ):
                return objection
        return self._gpu_objection(gang) if demand.gpus else ""

    def gpu_for(self, gang: Gang) -> Accelerator:
        """A running gang's node may have stopped offering what the gang holds."""
        return self.profile.gpus.get(gang.demand.gpu_resource, _UNKNOWN)

    def model_for(self, gang: Gang) -> str:
        return self.gpu_for(gang).name if gang.demand.gpus else CPU

    def _gpu_objection(self, gang: Gang) -> str:
        demand, gpus = gang.demand, self.profile.gpus
        if (gpu := gpus.get(demand.gpu_resource)) is None:
            return f"with GPUs, but no {demand.gpu_resource}" if gpus else "without GPUs"
        if (wanted := demand.devices.model) and not all(
            is_named(each, wanted) for each in gpu.name.split(EITHER)
        ):
            return "with GPUs that are unknown or not devices.model"
        if gang.only_model not in ("", gpu.name):
            return "whose GPUs go to gangs that gain more from them"
        if gang.models is not None and gpu.name not in gang.models:
            return "of whose GPU model its team's quota leaves too few"
        if gpu.lost:
            return "that still offer a GPU which the driver has lost"
        # Drivers keep a little back: an "80 GB" card reports as little as 79.2 GiB.
        if gpu.memory < demand.devices.min_memory * 0.98:
            return "whose GPU memory is unknown or below devices.minMemory"
        if gpu.capability < demand.devices.min_capability:
            return "whose GPUs are unknown or below devices.minComputeCapability"
        if (small := gang.workload.too_small) and small & {gpu.name, *gpu.name.split(EITHER)}:
            return "on whose GPU model this workload ran out of memory"
        if 0 < gpu.memory < gang.workload.least_memory:
            return "whose GPUs are too small for the units of its model"
        if EITHER in gpu.model and gang.needs_equal_gpus:
            return "with GPUs of several models, which devices.mix forbids"
        return ""


class Ledger:
    """Booking does not check for room: a reservation may overdraw a node that is still in use."""

    def __init__(
        self, nodes: Iterable[Node], survey: Survey, bookings: Iterable[Booking] = ()
    ) -> None:
        self.survey = survey
        self.hosts = {
            node.name: Host(
                node, survey.profiles.get(node.name) or NodeProfile(), dict(node.allocatable)
            )
            for node in sorted(nodes, key=lambda node: node.name)
        }
        self._eligible: dict[Hashable, dict[str, Host]] = {}
        self._suited: dict[Hashable, list[str]] = {}
        """The names of the eligible nodes, which copies share."""
        self.domain_repellers: list[Booking] = []
        """The booked pods whose anti-affinity reaches beyond their node."""
        self._vacant: dict[str, list[Host]] = {}
        self.book(bookings)

    def book(self, bookings: Iterable[Booking]) -> None:
        self._vacant.clear()
        for name, footprint in bookings:
            if host := self.hosts.get(name):
                host.tenants.append(footprint)
                self._count(host, footprint, 1)
                if footprint.domain_anti_affinity:
                    self.domain_repellers.append(Booking(name, footprint))

    def release(self, bookings: Iterable[Booking]) -> None:
        self._vacant.clear()
        for name, footprint in bookings:
            if host := self.hosts.get(name):
                host.tenants.remove(footprint)
                self._count(host, footprint, -1)
                if footprint.domain_anti_affinity:
                    self.domain_repellers.remove(Booking(name, footprint))

    @contextmanager
    def without(self, bookings: Iterable[Booking]) -> Iterator[None]:
        """As it would be if these were gone."""
        bookings = list(bookings)
        self.release(bookings)
        try:
            yield
        finally:
            self.book(bookings)

    def eligible(self, gang: Gang) -> dict[str, Host]:
        key = gang.eligibility
        if key not in self._eligible:
            if key not in self._suited:
                self._suited[key] = self._suiting(gang)
            self._eligible[key] = {name: self.hosts[name] for name in self._suited[key]}
        return self._eligible[key]

    def _suiting(self, gang: Gang) -> list[str]:
        """One node answers for all that have the same GPUs, and the labels that the gang reads."""
        demand, verdicts, names = gang.demand, dict[Hashable, str](), []
        terms = [term for rules in demand.rules for choice in rules.choices for term in choice]
        read = list({each.key for term in terms for each in term.labels})
        by_name = gang.barred or any(term.fields for term in terms)
        for name, host in self.hosts.items():
            kind: Hashable = id(host.profile.gpus.get(demand.gpu_resource))
            if read:
                kind = kind, *map(host.node.labels.get, read)
            if by_name or host.node.taints:
                objection = host.objection(gang)
            elif kind in verdicts:
                objection = verdicts[kind]
            else:
                objection = verdicts[kind] = host.objection(gang)
            if not objection:
                names.append(name)
        return names

    def vacant(self, gang: Gang) -> list[Host]:
        """The eligible nodes that may have room. In a full cluster, few have a GPU free."""
        eligible, resource = self.eligible(gang), gang.demand.gpu_resource
        if not gang.demand.gpus:
            return list(eligible.values())
        if resource not in self._vacant:
            self._vacant[resource] = [h for h in self.hosts.values() if h.free.get(resource, 0) > 0]
        if len(eligible) == len(self.hosts):
            return list(self._vacant[resource])
        return [host for host in self._vacant[resource] if host.node.name in eligible]

    def free_gpus(self, resource: str) -> Counter[str]:
        """By model."""
        free: Counter[str] = Counter()
        for host in self.hosts.values():
            if (gpu := host.profile.gpus.get(resource)) and not gpu.lost:
                free[gpu.name] += host.free.get(resource, 0)
        return free

    def usable(self, gang: Gang) -> Collection[str]:
        """The nodes that are eligible for any of the gang's roles."""
        if not gang.demands:
            return self.eligible(gang)
        return {name for role in gang.roles for name in self.eligible(role.gang)}

    def like(self, gang: RunningGang) -> dict[str, Host]:
        """The nodes that could take more workers of a gang that already has some."""
        hosts = self.eligible(gang)
        resource = gang.demand.gpu_resource
        with_gpus = (name for name, pod in gang.bookings if resource in pod.requests)
        models = {self.hosts[name].model_for(gang) for name in with_gpus if name in self.hosts}
        if gang.mixes or not models:
            return hosts
        return {name: host for name, host in hosts.items() if host.model_for(gang) in models}

    def copy(self) -> "Ledger":
        other = Ledger((), self.survey)
        other.hosts = {
            name: Host(h.node, h.profile, dict(h.free), list(h.tenants), h.threads, h.repelling)
            for name, h in self.hosts.items()
        }
        other._suited, other.domain_repellers = self._suited, list(self.domain_repellers)
        return other

    @staticmethod
    def _count(host: Host, footprint: Footprint, sign: int) -> None:
        free = host.free
        for name, amount in footprint.requests.items():
            free[name] = (
                free[name] if name in free else name.startswith(HOST_PORT)
            ) - sign * amount
        host.threads += sign * footprint.threads
        host.repelling += sign * bool(footprint.anti_affinity)
