"""A workload that is sharded pays for its gathers, and is not shrunk until it cannot fit."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

from paceline_core.contract import gang as contract
from paceline_core.contract.worker import Outcome, Summary
from paceline_scheduler.learning.reports import RunReport, learn
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.gangs import place_gang
from paceline_scheduler.placement.room import Room
from paceline_scheduler.placement.search import place
from paceline_scheduler.queue import explain
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Evict, Start
from paceline_scheduler.queue.ordering import Policy
from tests.scheduler.build import GIGABIT, LAB, gang_of, ledger_of, snapshot_of
from tests.scheduler.cluster import GPU, Cluster, worker
from tests.scheduler.test_queue import HOUR
from tests.scheduler.test_teams import cycle_of, decide, of, team
from tests.scheduler.world import World, random_gang, random_world, seeds

GIB = 2**30


def learned(known=None, **report):
    gang = gang_of(gpus=0, workload=known or Workload())
    store = WorkloadStore()
    store.remember("team", "w", learn(ledger_of(LAB), gang, [], RunReport(**report)), 0)
    (again := WorkloadStore()).load(store.dump())
    return again.recall("team", "w", Workload(), 0)


def exchange(workload):
    nodes = {name: LAB[name] for name in ("fast", "medium")}
    return place(
        ledger_of(nodes), gang_of(gpus=0, apart=True, workload=workload)
    ).prediction.exchange


def test_gathers_are_priced_also_for_parameters_that_are_frozen():
    replicated = exchange(learned(gradient_bytes=GIGABIT))
    sharded = learned(gradient_bytes=GIGABIT, gathered_bytes=2 * GIGABIT, sharded_bytes=GIB)
    adapter = learned(gradient_bytes=0, gathered_bytes=2 * GIGABIT)
    assert exchange(sharded) == pytest.approx(1.5 * replicated, rel=0.01)
    assert exchange(adapter) == pytest.approx(replicated, rel=0.01)
    assert sharded.sharded_bytes == learned(sharded, step=1).sharded_bytes == GIB
    assert learned(sharded, gradient_bytes=GIGABIT) == learned(gradient_bytes=GIGABIT)


@pytest.mark.parametrize(
    ("state", "free", "started"), [(0, 2, 2), (16, 2, 2), (30, 3, None), (30, 4, 4), (999, 8, 8)]
)
def test_an_elastic_gang_waits_rather_than_start_where_its_state_cannot_fit(state, free, started):
    workload = Workload({"V100": 10.0}, gradient_bytes=0, sharded_bytes=state * GIB)
    gang = gang_of(size=8, min_size=1, workload=workload)
    other = [gang_of("other", on=["node"] * (8 - free))] if free < 8 else []
    snapshot = snapshot_of({"node": {"gpus": 8, "gpu_memory": 16 * GIB}}, [gang, *other])
    (decision,) = Cycle(snapshot, Policy()).decide()
    assert (len(decision.placement.nodes) if isinstance(decision, Start) else None) == started


MEMORY = {"T4": 16, "V100": 32, "H100": 80}


def gpus(model, count=1, memory=None):
    return {"gpus": count, "model": model, "gpu_memory": (memory or MEMORY[model]) * GIB}


def divided(state, unit=1, **fields):
    """The T4 is its fastest model, so speed alone would choose too little memory."""
    seconds = {"T4": 1.0, "V100": 2.0, "H100": 4.0}
    return Workload(seconds, 0, sharded_bytes=state * GIB, unit_bytes=unit * GIB, **fields)


def outcome(nodes, gang, *others):
    """The nodes on which it starts, or None, and what it is told."""
    cycle = cycle_of(nodes, [], gang, *others)
    (own,) = (each for each in cycle.decide() if each.gang.name == gang.name)
    if isinstance(own, Start):
        return sorted(own.placement.nodes), explain.placed(cycle.ledger, own.gang, own.placement)
    return None, explain.waiting(cycle, [own])[own]


def test_a_large_and_a_small_gpu_hold_what_equal_shards_could_not():
    nodes = {"large": gpus("H100"), "small": gpus("T4", 4, memory=24)}
    on, reason = outcome(nodes, gang_of(workload=divided(70)))
    assert on == ["large", "small"]
    assert "Its 70 GiB of state is divided over devices that have 104 GiB together." in reason


@pytest.mark.parametrize(("state", "large"), [(44, 0), (45, 1), (92, 1), (93, 2), (236, 4)])
def test_it_takes_only_as_many_slow_and_large_gpus_as_its_state_needs(state, large):
    nodes = {"large": gpus("H100", 4), "small": gpus("T4", 4)}
    on, _ = outcome(nodes, gang_of(size=4, workload=divided(state, balanced=True)))
    assert on.count("large") == large


@pytest.mark.parametrize(("busy", "started"), [(0, 4), (2, 2), (3, None)])
def test_an_elastic_gangs_least_size_follows_the_sum(busy, started):
    nodes = {"large": gpus("H100"), "small": gpus("T4", 3)}
    other = [gang_of("other", on=["small"] * busy)] if busy else []
    gang = gang_of(size=4, min_size=1, workload=divided(70, balanced=True))
    on, reason = outcome(nodes, gang, *other)
    assert (on and len(on)) == started
    assert on or "14.7 GiB of memory is missing" in reason


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"workload": divided(100)}, "40 GiB of memory is missing: the devices that it could get"),
        ({"workload": divided(100), "size": 8, "min_size": 1}, "25.3 GiB of memory is missing"),
        ({"workload": divided(70), "devices": {"mix": "never"}}, "on one GPU model cannot hold"),
        ({"workload": divided(20, unit=13)}, "1 whose GPUs are too small for the units"),
    ],
)
def test_a_gang_that_nothing_could_hold_is_told_what_is_missing(fields, says):
    on, reason = outcome({"large": gpus("H100"), "small": gpus("T4", 2)}, gang_of(**fields))
    assert on is None and says in reason and "even if every other gang ended" in reason


def test_a_gang_that_does_not_fit_holds_up_no_smaller_one_of_its_shape():
    huge, fits = gang_of("huge", workload=divided(99)), gang_of(workload=divided(9), queued_at=1)
    assert outcome({"n": gpus("T4", 2)}, fits, huge)[0] == ["n", "n"]


def test_where_no_memory_is_known_it_starts_at_its_full_size():
    gang = gang_of(size=4, min_size=1, workload=divided(999))
    on, reason = outcome({"n": {"gpus": 4}}, gang)
    assert len(on) == 4 and "of state" not in reason


def test_it_preempts_for_memory_though_enough_gpus_are_free():
    world = World({"large": gpus("H100"), "small": gpus("T4", 3)})
    world.gangs = {"low": gang_of("low", on=["large"]), "idle": gang_of("idle", on=["small"])}
    world.submit(gang_of(workload=divided(70), priority=1))
    world.settle()
    assert [each.gang.name for each in world.evictions] == ["low"]
    assert {node for node, _ in world.gangs["g"].bookings} == {"large", "small"}


@pytest.mark.parametrize(("state", "ends_on"), [(20, "small"), (30, "large")])
def test_it_moves_to_faster_gpus_only_if_they_hold_it(state, ends_on):
    world = World({"large": gpus("H100"), "small": gpus("T4", 1, memory=32)})
    fields = {"workload": divided(state), "steps_left": 100 * HOUR, "resumable": True}
    world.gangs = {"g": gang_of(on=["large"], **fields)}
    world.settle()
    assert [node for node, _ in world.gangs["g"].bookings] == [ends_on]


@pytest.mark.parametrize(
    ("model", "kept"), [("T4", ["large", "small", "small"]), ("H100", [])], ids=["small", "large"]
)
def test_a_borrower_is_shrunk_only_to_workers_that_hold_its_state(model, kept):
    nodes = {"large": gpus("H100"), "small": gpus("T4", 3)}
    guest = of("b", "guest", 4, min_size=1, on=["large", *["small"] * 3], workload=divided(70))
    decisions = decide(nodes, [team("a", **{model: 1})], guest, of("a", "owner"))
    (eviction,) = (each for each in decisions if isinstance(each, Evict))
    assert [node for node, _ in eviction.kept] == kept


def test_a_replaced_worker_holds_only_what_the_others_leave():
    nodes = {"large": gpus("H100"), "small": gpus("T4"), "medium": gpus("V100")}
    for state, node in (70, "small"), (71, "medium"):
        gang = gang_of(size=2, min_size=2, on=["large"], unplanned=1, workload=divided(state))
        assert outcome(nodes, gang)[0] == [node]


def submit(cluster, name, size, notes=(), requests=lambda index: None):
    for index in range(size):
        body = worker(name, index, size, requests=requests(index))
        body["metadata"]["annotations"] |= {contract.WORKLOAD: "model", **dict(notes)}
        cluster.add(body)
    cluster.cycle()
    return sorted(filter(None, cluster.planned(name)))


def fail(cluster, name, *summaries):
    for index, summary in enumerate(summaries):
        body = cluster.pods[f"{name}-{index}"]
        body["spec"]["nodeName"] = cluster.note(f"{name}-{index}", contract.PLANNED_NODE)
        cluster.add(body)
        ended = {"terminated": {"exitCode": 1, "message": summary.encode()}}
        status = {"phase": "Failed", "containerStatuses": [{"name": "trainer", "state": ended}]}
        cluster.add(body | {"status": status})
    cluster.cycle()
    cluster.remove(*(f"{name}-{index}" for index in range(len(summaries))))


@pytest.fixture
def cluster():
    cluster = Cluster()
    cluster.node("small", gpus=2, **{"nvidia.com/gpu.memory": "16384"})
    cluster.node("large", model="NVIDIA-H100-80GB-HBM3", **{"nvidia.com/gpu.memory": "81920"})
    return cluster


def test_the_attempt_after_a_refusal_is_placed_where_it_fits(cluster):
    assert submit(cluster, "first", 2) == ["small", "small"]
    refused = Summary(
        outcome=Outcome.FAILED, out_of_memory=True, sharded_bytes=60 * GIB, unit_bytes=GIB
    )
    fail(cluster, "first", Summary(outcome=Outcome.FAILED, lost_peer=True), refused)
    assert submit(cluster, "second", 2) == ["large", "small"]
    assert "96 GiB together" in cluster.note("second-0", contract.PLACEMENT)


def test_a_hint_places_the_first_run_and_is_not_kept_as_if_measured(cluster):
    assert submit(cluster, "first", 2, {contract.STATE_SIZE: "60Gi"}) == ["large", "small"]
    fail(cluster, "first", *[Summary(outcome=Outcome.FAILED, out_of_memory=True)] * 2)
    assert submit(cluster, "second", 2, {contract.STATE_SIZE: "90Gi"}) == []
    assert "24 GiB of memory is missing" in cluster.message("second")


@pytest.mark.parametrize(("state", "starts"), [("60Gi", ["large", "small"]), ("90Gi", [])])
def test_pods_that_differ_hold_the_state_together(cluster, state, starts):
    def requests(index):
        return {GPU: "1", "cpu": str(index + 1)}

    assert submit(cluster, "job", 2, {contract.STATE_SIZE: state}, requests) == starts


@pytest.mark.parametrize(("state", "started"), [("6Gi", 2), ("7Gi", 0)])
def test_without_gpus_the_pods_requests_count(state, started):
    cluster = Cluster()
    room = {"cpu": "8", "pods": "110", "memory": "64Gi"}
    node = {"metadata": {"name": "n", "uid": "n"}, "status": {"allocatable": room}}
    cluster.put(cluster.state.nodes, node)
    on = submit(cluster, "job", 2, {contract.STATE_SIZE: state}, lambda _: {"memory": "4Gi"})
    assert len(on) == started
    assert on or "1.3 GiB of memory is missing: the pods" in cluster.message("job")


def after_a_run(nodes, on, known, **report):
    store, gang = WorkloadStore(), gang_of(size=len(on), workload=known)
    store.remember("n", "w", learn(ledger_of(nodes), gang, on, RunReport(**report)), 0)
    (again := WorkloadStore()).load(store.dump())
    return again.recall("n", "w", Workload(), 0)


def test_after_running_out_of_memory_it_takes_more_if_there_is_more():
    nodes = {"small": gpus("T4", 2), "medium": gpus("V100")}
    known = after_a_run(nodes, ["small"] * 2, divided(20), out_of_memory_on="small")
    assert not known.too_small
    gang = gang_of(size=3, min_size=1, workload=known)
    assert outcome(nodes, gang.first(2))[0] == ["medium", "small"]
    assert outcome({"small": nodes["small"]}, gang)[0] == ["small", "small"]
    assert after_a_run(nodes, ["small"] * 2, known, step=5).failed_fill is None


@pytest.mark.parametrize(("step", "again"), [(0, None), (5, ["small", "small"])])
def test_it_may_return_to_devices_on_which_it_has_trained_however_full(step, again):
    nodes, sizes = {"small": gpus("T4", 2)}, {"sharded_bytes": 28 * GIB, "unit_bytes": GIB}
    known = after_a_run(nodes, ["small"] * 2, Workload(), step=step, **sizes)
    assert outcome(nodes, gang_of(workload=known))[0] == again


def test_a_script_that_goes_back_to_equal_shards_is_placed_as_such():
    known = learned(sharded_bytes=GIB, unit_bytes=0)
    assert known.divided_bytes == learned(known, step=1).divided_bytes == GIB
    assert learned(known, gradient_bytes=1, sharded_bytes=GIB).unit_bytes is None


def suffice(nodes, gang, on):
    """The rule, written out again."""
    known = gang.workload
    rooms = [0.75 * nodes[node]["gpu_memory"] - known.unit_bytes for node in on]
    return min(rooms) >= 0 and gang.demand.gpus * sum(rooms) >= known.sharded_bytes


@pytest.mark.parametrize("batch", seeds(quick=400, long=4000), ids=str)
def test_it_is_placed_exactly_if_some_choice_of_gpus_would_hold_it(batch):
    placed = 0
    for chance in map(random.Random, batch):
        nodes = {
            f"n{index}": gpus(chance.choice([*MEMORY]), chance.randint(1, 3))
            | {"link": chance.choice([1e8, 1e10]), "zone": chance.choice("ab")}
            for index in range(chance.randint(1, 4))
        }
        size, each = chance.randint(1, 10), chance.choice([1, 1, 2])
        least, mix = chance.randint(1, min(size, 3)), chance.choice(["auto", "auto", "never"])
        known = divided(chance.randint(1, 200), chance.choice([0, 2, 13]), balanced=size % 2 > 0)
        gang = gang_of(size=size, min_size=least, gpus=each, devices={"mix": mix}, workload=known)
        slots = [name for name, node in nodes.items() for _ in range(node["gpus"] // each)]
        possible = any(
            suffice(nodes, gang, on) and (mix == "auto" or len({nodes[n]["model"] for n in on}) < 2)
            for count in range(least, size + 1)
            for on in combinations(slots, count)
        )
        found = place_gang(ledger := ledger_of(nodes), gang)
        assert bool(found) == Room(ledger, gang).enough == possible
        assert bool(outcome(nodes, gang)[0]) == possible
        assert not found or suffice(nodes, gang, found.nodes)
        placed += possible
    assert len(batch) / 5 < placed < len(batch) * 4 / 5


@pytest.mark.parametrize("batch", seeds(quick=60, long=2000), ids=str)
def test_evictions_settle_with_every_such_gang_where_it_fits(batch):
    checked = 0
    for seed in batch:
        plain = random_world(seed)
        nodes = {name: gpus(node["model"], node["gpus"]) for name, node in plain.nodes.items()}
        world = World(nodes, plain.teams, plain.policy, saving=(0, 1), away=(0, 1), seed=seed)
        for number in range(8):
            gang = random_gang(plain, f"g{number}")
            if gang.demand.gpus and plain.chance.random() < 0.6:
                state = gang.gpus(gang.size) * plain.chance.randint(1, 30) * GIB
                known = replace(gang.workload, sharded_bytes=state, unit_bytes=GIB)
                gang = replace(gang, workload=known)
            world.submit(gang)
            world.evictions.clear()
            world.settle(most_evictions=20)
            held = [(g, g.bookings) for g in world.running]
            held += [(each.gang, each.kept) for each in world.evictions if each.kept]
            for each, bookings in held:
                if each.workload.divided_bytes:
                    assert suffice(nodes, each, [node for node, _ in bookings]), seed
                    checked += 1
    assert checked > len(batch)
