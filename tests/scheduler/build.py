"""Short ways to write down a cluster and its gangs."""

from paceline_scheduler.model.accelerators.ratings import rating
from paceline_scheduler.model.accelerators.record import Accelerator
from paceline_scheduler.model.records import (
    Booking,
    Demand,
    DeviceRules,
    Footprint,
    Node,
    RunningGang,
    WaitingGang,
)
from paceline_scheduler.model.rules import PodSelector, Requirement
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.profiles import NodeProfile, Survey
from paceline_scheduler.queue.snapshot import Snapshot

GPU = "nvidia.com/gpu"
GIGABIT = 1.25e8
LAB = {
    "fast": {"cores": 0.8, "link": GIGABIT},
    "medium": {"cores": 0.4, "link": GIGABIT},
    "slow": {"cores": 0.2, "link": GIGABIT},
    "far": {"cores": 0.8, "link": GIGABIT / 10},
}


def ledger_of(nodes, running=(), **survey):
    """`nodes` maps a name to its profile's fields, `gpus`, `model` and `gpu_` + a GPU's field."""
    records, profiles = [], {}
    for name, fields in nodes.items():
        fields = {"cores": 8, "model": "V100", "measured": True} | fields
        model = fields.pop("model")
        gpu = {key[4:]: fields.pop(key) for key in list(fields) if key.startswith("gpu_")}
        gpus = {GPU: fields.pop("gpus")} if "gpus" in fields else {}
        if gpus:
            fields["gpus"] = {GPU: Accelerator(model=model, rating=rating(model), **gpu)}
        records.append(Node(name, {"cpu": 8000, "pods": 110, **gpus}))
        profiles[name] = NodeProfile(**fields)
    ledger = Ledger(records, Survey(profiles, **survey))
    ledger.book(booking for gang in running for booking in gang.bookings)
    return ledger


def snapshot_of(nodes, gangs, now=0, **more):
    ledger = ledger_of(nodes)
    running = [gang for gang in gangs if isinstance(gang, RunningGang)]
    return Snapshot(
        now=now,
        nodes=[host.node for host in ledger.hosts.values()],
        survey=ledger.survey,
        bookings=[booking for gang in running for booking in gang.bookings],
        waiting=[gang for gang in gangs if isinstance(gang, WaitingGang)],
        running=running,
        **more,
    )


def gang_of(name="g", size=2, *, gpus=1, on=None, apart=False, rdma=False, devices=None, **fields):
    """`on` lists the nodes of a gang that runs. `left` is its seconds to run on V100s."""
    anti_affinity = (PodSelector((Requirement("job", "In", (name,)),), None),) if apart else ()
    requests = {"pods": 1, **({GPU: gpus} if gpus else {"cpu": 1000})}
    footprint = Footprint(
        requests, fields.get("namespace", ""), {"job": name}, anti_affinity, threads=1
    )
    size = len(on) if on and "min_size" not in fields else size
    if (left := fields.pop("left", None)) is not None:
        workload = Workload({"V100": float(size)}, gradient_bytes=0, balanced=True)
        fields = {"workload": workload, "steps_left": left} | fields
    if on:
        fields = {
            "bookings": tuple(Booking(node, footprint) for node in on),
            "released_at": 0,
        } | fields
    demand = Demand(footprint, gpus, (), DeviceRules(**devices or {}), rdma)
    kind = RunningGang if on else WaitingGang
    return kind(name=name, demand=demand, size=size, **{"min_size": size} | fields)
