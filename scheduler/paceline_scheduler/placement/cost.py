"""Predicts a step's time on a set of nodes: compute, then the gradient exchange."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from paceline_scheduler.model.records import Gang
from paceline_scheduler.model.workload import CPU, RouteKind
from paceline_scheduler.placement import cores
from paceline_scheduler.placement.estimates import Prediction, estimates_of
from paceline_scheduler.placement.ledger import Host
from paceline_scheduler.placement.profiles import Survey

BACKWARD = 2 / 3
"""Of a step's compute. Only this part can hide an exchange."""
_BETWEEN_PROCESSES = 2e9
_INSIDE = "the links inside the node"
# A node whose memory is spoken for beyond what its pods requested will swap, or kill something.
_SHORT_OF_MEMORY = 0.5
# A GPU with memory errors is as fast as any, but work on it is likely to be lost.
_MEMORY_ERRORS = 0.5
# Links within a quarter of each other count as alike.
PER_LINK_GRADE = 1 / math.log(1.25)


class Route(NamedTuple):
    """The way that gradients take between the workers of one placement."""

    per_byte: float
    delay: float
    narrowest: str
    spans_nodes: bool

    def kind(self, models: frozenset[str] = frozenset()) -> RouteKind:
        return RouteKind(self.spans_nodes, round(math.log(self.per_byte) * PER_LINK_GRADE), models)


class StepPredictor:
    """For one gang. Hosts must not have the gang's own pods booked."""

    def __init__(self, gang: Gang, survey: Survey) -> None:
        self.gang, self.survey = gang, survey
        self._memory = gang.demand.footprint.requests.get("memory", 0)
        self._slowed = gang.workload.slowed_on
        estimates = estimates_of(gang, survey)
        self._seconds, self._work = estimates.seconds, estimates.work

    def seconds_on(self, model: str) -> float:
        if model not in self._seconds:
            threads = max(1, self.gang.demand.footprint.threads)
            typical = threads if model == CPU else self.survey.typical_gpu
            self._seconds[model] = self.gang.workload.seconds_on(model, typical, self.survey.rating)
        return self._seconds[model]

    def devices(self, host: Host, workers: int = 1) -> float:
        """How many healthy GPUs, or median cores, each of so many workers gets on the node."""
        profile, demand = host.profile, self.gang.demand
        if demand.gpus:
            gpu = host.gpu_for(self.gang)
            # Nodes with the same model can be rated apart, by profiles under different drivers.
            return demand.gpus * gpu.health * gpu.rating / self.survey.rating(gpu.name)
        return cores.granted(host, demand.footprint, workers) * profile.core_speed / workers

    def rate(self, host: Host, workers: int = 1) -> float:
        """Global batches a second that each of so many workers would compute on the node."""
        demand, profile = self.gang.demand, host.profile
        if demand.gpus:  # spelled out, as this runs for every node
            gpu = profile.gpus.get(demand.gpu_resource) or host.gpu_for(self.gang)
            work = self._work.get(gpu.name) or self._work_on(gpu.name)
            rate = demand.gpus * gpu.health * gpu.rating / work
            if gpu.memory_errors:
                rate *= _MEMORY_ERRORS
        else:
            rate = self.devices(host, workers) / self.seconds_on(CPU)
        if self._slowed:
            rate *= self._slowed.get(host.node.name, 1)
        if not host.threads and (profile.memory_free or math.inf) < self._memory:
            return rate * _SHORT_OF_MEMORY
        return rate

    def link(self, host: Host) -> float:
        """The node's link, if the gang stays within one fabric."""
        profile = host.profile
        return (self.gang.demand.rdma and profile.fabric and profile.rdma) or profile.link

    def predict(self, workers: Mapping[Host, int]) -> Prediction:
        total, lowest, slowest = 0.0, float("inf"), ""
        for host, count in workers.items():
            rate = self.rate(host, count)
            total += rate * count
            if rate < lowest:
                lowest, slowest = rate, host.node.name
        speed = total if self.gang.workload.balanced else lowest * sum(workers.values())
        route = self.route(workers)
        return Prediction(
            1 / speed, self.shown(route, workers, 1 / speed), slowest, route.narrowest
        )

    def route(self, workers: Mapping[Host, int]) -> Route:
        ring = self._over_nccl if self.gang.demand.gpus else self._between_cpus
        per_byte, narrowest = ring(workers)
        delay = (len(workers) - 1) * max(host.profile.round_trip for host in workers)
        return Route(per_byte, delay, narrowest, len(workers) > 1)

    def exchange(self, route: Route) -> float:
        """Without the workload's own factor."""
        return self.gang.workload.exchanged_bytes * route.per_byte + route.delay

    def shown(self, route: Route, hosts: Iterable[Host], compute: float) -> float:
        """The seconds that the exchange adds to a step."""
        known, least = self.gang.workload, 0.0
        if known.exchanges and route.per_byte:
            for kind in (route.kind(self.models(hosts)), route.kind()):
                if kind in known.exchanges:
                    return known.exchanges[kind]
            # Whatever it was that showed on a faster route, loading data say, shows here too.
            faster = (k for k in known.exchanges if not k.models and k.slowness <= kind.slowness)
            least = max(map(known.exchanges.__getitem__, faster), default=0)
        exchange = self.exchange(route)
        # An exchange that was hidden on a fast link does not stay hidden on any slower one.
        return max(least, exchange * known.exchange_factor, exchange - BACKWARD * compute)

    def models(self, hosts: Iterable[Host]) -> frozenset[str]:
        return frozenset(host.model_for(self.gang) for host in hosts)

    def _between_cpus(self, workers: Mapping[Host, int]) -> tuple[float, str]:
        """A ring within each node, and one between nodes."""
        inside = _ring(max(workers.values())) / _BETWEEN_PROCESSES
        if len(workers) == 1:
            return inside, _INSIDE
        bandwidth, narrowest = self._between(list(workers))
        return inside + _ring(len(workers)) / bandwidth, narrowest

    def _over_nccl(self, workers: Mapping[Host, int]) -> tuple[float, str]:
        """A ring within each pod, and one between pods. NCCL tells hosts apart by their names, so
        pods on one node use the network stack as any others do, and never NVLink."""
        gang, pods = self.gang, sum(workers.values())
        inside = _ring(gang.demand.gpus) / min(host.gpu_for(gang).link for host in workers)
        if pods == 1:
            return inside, _INSIDE
        limits = [
            # With no wire in the way, that is at least as fast as the node's link.
            (max(_BETWEEN_PROCESSES, self.link(host)), f"sockets between pods on {host.node.name}")
            for host, count in workers.items()
            if count > 1
        ]
        if len(workers) > 1:
            limits.insert(0, self._between(list(workers)))
        bandwidth, narrowest = min(limits, key=lambda limit: limit[0])
        return inside + _ring(pods) / bandwidth, narrowest

    def _work_on(self, model: str) -> float:
        """The seconds that it would take on a GPU of this model, if that were rated 1."""
        self._work[model] = self.seconds_on(model) * self.survey.rating(model)
        return self._work[model]

    def _between(self, hosts: list[Host]) -> tuple[float, str]:
        profiles, first = [host.profile for host in hosts], hosts[0].profile
        if self.gang.demand.rdma and all(
            p.rdma and p.fabric == first.fabric != "" for p in profiles
        ):
            return min(profile.rdma for profile in profiles), f"RDMA in {first.fabric}"
        weakest = min(hosts, key=lambda host: host.profile.link)
        limits = [(weakest.profile.link, f"the link of {weakest.node.name}")]
        if any(profile.zone != first.zone for profile in profiles):
            limits.append((self.survey.across_zones, "the links between zones"))
        elif any(profile.rack != first.rack for profile in profiles):
            limits.append((self.survey.across_racks, "the links between racks"))
        return min(limits)


def _ring(members: int) -> float:
    """How many times a ring allreduce pushes the buffer through each link."""
    return 2 * (members - 1) / members
