"""Whether a sharded workload's state fits.

Equal shards must each fit the smallest device. State that is divided by memory must fit the devices
together, so it is checked for each set of nodes.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from paceline_scheduler.model.records import AnyGang, Demand, Gang, RunningGang
from paceline_scheduler.placement.ledger import Host, Ledger

_FOR_SHARD = 0.5
"""Of a device's memory. The rest is for activations, and for the layers that are gathered."""


def with_room_for_state(ledger: Ledger, gang: AnyGang) -> AnyGang:
    """The gang without the sizes at which its state cannot fit. Its full size is its own."""
    if not (state := gang.workload.sharded_bytes):
        return gang
    if gang.workload.divided_bytes:
        # The queue may forgive its failures, so they must not raise its least size.
        best = replace(gang.unbarred(), workload=replace(gang.workload, failed_fill=None))
        hosts = ledger.eligible(best).values()
        largest = max(hosts, key=lambda host: _memories(host, gang.demand), default=None)
        each: float = room_on(largest, best) if largest else 0
        if largest and not any(_memories(largest, gang.demand)):  # Only the run can tell.
            gang = with_state(gang, 0)
    elif gang.min_size < gang.size:
        memories = (sum(_memories(host, gang.demand)) for host in ledger.eligible(gang).values())
        each = _FOR_SHARD * min(memories, default=0)
    else:
        return gang
    needed = min(math.ceil(state / each), gang.size) if each > 0 else gang.size
    return replace(gang, min_size=needed) if needed > gang.min_size else gang


def with_state(gang: AnyGang, nbytes: float) -> AnyGang:
    """The gang, if it had only so much state to divide by memory."""
    if not gang.workload.divided_bytes:
        return gang
    return replace(gang, workload=replace(gang.workload, sharded_bytes=max(nbytes, 0)))


def lacking(ledger: Ledger, gang: RunningGang) -> RunningGang:
    """Its workers that have no node, with the state that the others leave to them."""
    hosts = (ledger.hosts[node] for node, _ in gang.bookings if node in ledger.hosts)
    left = gang.workload.divided_bytes - sum(room_on(host, gang) for host in hosts)
    return with_state(gang.first(gang.unplanned), left)


def room_on(host: Host, gang: Gang) -> int:
    """The state that one worker could hold there."""
    return sum(map(gang.workload.room_in, _memories(host, gang.demand)))


def holds(gang: Gang, workers: Mapping[Host, int]) -> bool:
    """For workers that are alike, whether so many on each node hold the state."""
    state = gang.workload.divided_bytes
    return not state or sum(count * room_on(h, gang) for h, count in workers.items()) >= state


def holds_on(ledger: Ledger, gang: Gang, nodes: Iterable[str]) -> bool:
    """The same for any workers, with one node for each."""
    state = gang.workload.divided_bytes
    return not state or sum(map(gang.workload.room_in, memories_on(ledger, gang, nodes))) >= state


def memories_on(ledger: Ledger, gang: Gang, nodes: Iterable[str]) -> list[float]:
    """Each rank's. Beside workers with GPUs, one without holds nothing."""
    return [
        memory
        for worker, node in enumerate(nodes)
        if node in ledger.hosts and (gang.demand_of(worker).gpus or not gang.demand.gpus)
        for memory in _memories(ledger.hosts[node], gang.demand_of(worker))
    ]


def _memories(host: Host, demand: Demand) -> list[float]:
    """Of each of a worker's GPUs, or else its request. 0 if unknown."""
    if not demand.gpus:
        return [demand.footprint.requests.get("memory", 0)]
    gpu = host.profile.gpus.get(demand.gpu_resource)
    return [gpu.memory if gpu else 0] * demand.gpus
