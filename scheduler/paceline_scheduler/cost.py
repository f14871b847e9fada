"""Predicts a step's time on a set of nodes: compute, then the gradient exchange."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from paceline_scheduler.ledger import Host
from paceline_scheduler.profile import Survey
from paceline_scheduler.ratings import CPU
from paceline_scheduler.records import Gang

BACKWARD = 2 / 3
"""Of a step's compute. Only this part can hide an exchange."""
_BETWEEN_PROCESSES = 2e9
# A node whose memory is spoken for beyond what its pods requested will swap, or kill something.
_SHORT_OF_MEMORY = 0.5


class Prediction(NamedTuple):
    compute: float
    exchange: float
    slowest: str
    """The node whose workers compute slowest."""
    narrowest: str
    """The link that bounds the exchange, in words."""

    @property
    def step(self) -> float:
        return self.compute + self.exchange


class CostModel:
    """For one gang. Hosts must not have the gang's own claims booked."""

    def __init__(self, gang: Gang, survey: Survey) -> None:
        self.gang, self.survey = gang, survey
        self._memory = gang.demand.footprint.requests.get("memory", 0)
        self._seconds: dict[str, float] = {}

    def seconds_on(self, model: str) -> float:
        if model not in self._seconds:
            threads = max(1, self.gang.demand.footprint.threads)
            typical = threads if model == CPU else self.survey.typical_gpu
            self._seconds[model] = self.gang.workload.seconds_on(model, typical)
        return self._seconds[model]

    def devices(self, host: Host, workers: int = 1) -> float:
        """How many healthy GPUs, or median cores, each of so many workers gets on the node."""
        profile, demand = host.profile, self.gang.demand
        if demand.gpus:
            return demand.gpus * profile.gpu_health
        wanted = workers * max(1, demand.footprint.threads)
        idle = profile.cores - profile.busy_cores - host.threads
        if idle < wanted:
            # With no idle core left, the kernel shares what there is among the running threads.
            rivals = host.threads + profile.busy_cores / min(1, profile.cores)
            wanted_or_fair = min(wanted, profile.cores * wanted / (wanted + rivals))
            return max(idle, wanted_or_fair) * profile.core_speed / workers
        return wanted * profile.core_speed / workers

    def rate(self, host: Host, workers: int = 1) -> float:
        """Global batches a second that each of so many workers would compute on the node."""
        demand, profile = self.gang.demand, host.profile
        if demand.gpus:  # spelled out, as this runs for every node
            seconds = self._seconds.get(profile.model) or self.seconds_on(profile.model)
            rate = demand.gpus * profile.gpu_health / seconds
        else:
            rate = self.devices(host, workers) / self.seconds_on(CPU)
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
        exchange, narrowest = self.exchange(workers)
        # An exchange that was hidden on a fast link does not stay hidden on any slower one.
        shown = max(exchange * self.gang.workload.exchange_factor, exchange - BACKWARD / speed)
        return Prediction(1 / speed, shown, slowest, narrowest)

    def exchange(self, workers: Mapping[Host, int]) -> tuple[float, str]:
        """A ring within each node, and one between nodes. Without the workload's own factor."""
        size, gpus = self.gang.workload.exchanged_bytes, self.gang.demand.gpus
        inside = max(
            _ring(count * (gpus or 1)) / (host.profile.gpu_link if gpus else _BETWEEN_PROCESSES)
            for host, count in workers.items()
        )
        if len(workers) == 1:
            return size * inside, "the links inside the node"
        bandwidth, narrowest = self._between(list(workers))
        delay = (len(workers) - 1) * max(host.profile.round_trip for host in workers)
        return size * (inside + _ring(len(workers)) / bandwidth) + delay, narrowest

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
