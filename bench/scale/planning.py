"""How long one decision takes on a large, half-full cluster."""

import random
import time

from bench.scale import fleet
from paceline_core.contract.gang import GPU_RESOURCE
from paceline_core.service import collect_garbage_seldom
from paceline_scheduler.model.records import Booking, Demand, Footprint, Node, WaitingGang
from paceline_scheduler.model.rules import NodeRules
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.profiles import survey
from paceline_scheduler.queue import explain
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Start
from paceline_scheduler.queue.ordering import Policy
from paceline_scheduler.queue.snapshot import Snapshot

NODES, GANG, SAMPLES = 5000, 64, 200


def sample() -> dict[str, list[float]]:
    """Milliseconds to plan and explain one gang, and to make the ledger that a cycle shares."""
    room = {"cpu": 64_000, "memory": 512 << 30, "pods": 110, GPU_RESOURCE: fleet.GPUS}
    nodes = [Node(fleet.name(i), room, fleet.labels(i)) for i in range(NODES)]
    surveyed = survey(nodes, {fleet.name(i): fleet.measured(i, NODES) for i in range(NODES)}, {})
    footprint = Footprint({"cpu": 2000, "memory": 4 << 30, "pods": 1, GPU_RESOURCE: 1}, threads=2)
    chance = random.Random(0)
    tenants = [
        Booking(n.name, footprint) for n in nodes for _ in range(chance.randint(0, fleet.GPUS))
    ]
    samples: dict[str, list[float]] = {"plan_ms": [], "ledger_ms": []}
    collect_garbage_seldom()
    for index in range(SAMPLES):
        workload = Workload(gradient_bytes=10 ** chance.uniform(7, 10), balanced=bool(index % 2))
        demand = Demand(footprint, 1, (NodeRules(),))
        gang = WaitingGang(name="gang", demand=demand, size=GANG, min_size=GANG, workload=workload)
        snapshot = Snapshot(now=0, nodes=nodes, survey=surveyed, bookings=tenants, waiting=[gang])
        began = time.perf_counter()
        cycle = Cycle(snapshot, Policy())  # afresh, so that no sample gains from the one before
        booked = time.perf_counter()
        (start,) = cycle.decide()
        assert isinstance(start, Start)
        explain.placed(cycle.ledger, gang, start.placement)
        samples["plan_ms"].append(1000 * (time.perf_counter() - booked))
        samples["ledger_ms"].append(1000 * (booked - began))
        del cycle
    return samples
