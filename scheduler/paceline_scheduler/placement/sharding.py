"""The least size at which a sharded workload's state fits."""

import math
from dataclasses import replace

from paceline_scheduler.model.records import AnyGang
from paceline_scheduler.placement.ledger import Ledger

_FOR_STATE = 0.5
"""Of a device's memory. The rest is for activations, and for the layers that are gathered."""


def with_room_for_state(ledger: Ledger, gang: AnyGang) -> AnyGang:
    """Shards are even, so the smallest device that it may get decides. Its full size is its own."""
    if not gang.workload.sharded_bytes or gang.min_size >= gang.size:
        return gang
    if gpus := gang.demand.gpus:
        memories = (host.gpu_for(gang).memory for host in ledger.eligible(gang).values())
        each = gpus * min(memories, default=0)
    else:
        each = gang.demand.footprint.requests.get("memory", 0)
    needed = math.ceil(gang.workload.sharded_bytes / (_FOR_STATE * each)) if each else gang.size
    return replace(gang, min_size=min(max(gang.min_size, needed), gang.size))
