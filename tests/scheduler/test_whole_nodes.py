"""Scattered gangs get whole nodes, and long gangs try idle models."""

from dataclasses import replace

import pytest

from paceline_scheduler.learning.reports import RunReport, learn
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.queue.decisions import Wait, WaitReason
from tests.scheduler.build import GIGABIT, gang_of, ledger_of
from tests.scheduler.test_queue import HOUR
from tests.scheduler.test_teams import team
from tests.scheduler.world import World

NODES = {name: {"gpus": 4, "link": GIGABIT} for name in "ab"}
DELAYS = [{"saving": s, "away": a} for s in [(0,), (2,), (0, 1, 3)] for a in [(0,), (0, 2)]]


def talker(steps=HOUR, **fields):
    """A step takes about 1 s on one node, and 3 s on two."""
    workload = Workload({"V100": 4}, gradient_bytes=2e8)
    return gang_of("talker", 4, workload=workload, steps_left=steps, **fields)


def world_of(*gangs, nodes=NODES, teams=(), **delays):
    world = World(nodes, teams, **delays)
    world.now, world.gangs = 1000, {gang.name: gang for gang in gangs}
    return world


def singles(**fields):
    fields = {"left": 9 * HOUR, "resumable": True} | fields
    return [gang_of(f"s{i}", on=node, **fields) for i, node in enumerate("aaab")]


def nodes_of(world, name):
    return {booking.node for booking in world.gangs[name].bookings}


def evicted(world):
    return sorted(each.gang.name for each in world.evictions)


@pytest.mark.parametrize("delays", DELAYS, ids=str)
@pytest.mark.parametrize("running", [False, True])
def test_one_small_gang_moves_aside_so_that_a_large_one_gets_a_whole_node(running, delays):
    large = talker(on="abbb" if running else None, resumable=True)
    world = world_of(large, *singles(), **delays)
    world.settle()
    assert nodes_of(world, "talker") == {"b"} and not world.waiting
    assert evicted(world) == ["s3", "talker"][: 1 + running]


@pytest.mark.parametrize(
    "small", [{"resumable": False}, {"priority": 1}, {"protected": True}, {"namespace": "owner"}]
)
def test_a_gang_that_may_not_be_stopped_is_not_moved_aside(small):
    world = world_of(talker(), *singles(**small), teams=[team("owner", any=4)])
    world.settle()
    assert not evicted(world) and nodes_of(world, "talker") == {"a", "b"}


def test_nobody_is_moved_onto_a_node_that_it_avoids():
    world = world_of(talker(), *singles(avoided=("a",)))
    world.settle()
    assert nodes_of(world, "talker") == {"a"} and nodes_of(world, "s3") == {"b"}


def test_nobody_is_moved_for_a_gang_that_would_gain_less_than_that_costs():
    world = world_of(talker(steps=200), *singles())
    world.settle()
    assert not evicted(world) and nodes_of(world, "talker") == {"a", "b"}


@pytest.mark.parametrize(
    ("left", "resumable", "waits"),
    [(HOUR, False, True), (3 * HOUR, False, False), (HOUR, True, False), (100, True, True)],
)
def test_a_gang_waits_for_a_whole_node_only_if_it_then_ends_sooner(left, resumable, waits):
    world = world_of(talker(resumable=resumable), *singles(left=left, resumable=False))
    world.step(0)
    reasons = [each.reason for each in world.cycle.decisions if isinstance(each, Wait)]
    assert reasons == [WaitReason.WHOLE_NODES] * waits


def test_the_node_is_kept_for_it_but_it_does_not_wait_for_ever_on_a_gang_that_is_stuck():
    world = world_of(talker(), *singles(resumable=False)[:3], gang_of("stuck", on="b", left=600))
    world.step(0)
    world.submit(gang_of("late", 2, left=9 * HOUR))
    world.step(10)
    assert {gang.name for gang in world.waiting} == {"talker", "late"}
    world.step(3 * HOUR)
    assert nodes_of(world, "talker") == {"a", "b"}


def test_what_an_exchange_took_is_learned_apart_for_one_node_and_for_several():
    ledger, gang = ledger_of(NODES), gang_of(size=4)
    for nodes, seconds in (("aaaa", 0.011), ("aabb", 0.05)):
        report = RunReport(step_seconds=seconds, global_batch=1, speeds=dict.fromkeys(range(4), 25))
        gang = replace(gang, workload=learn(ledger, gang, nodes, report))
    model, (a, b) = StepPredictor(gang, ledger.survey), ledger.hosts.values()
    steps = model.predict({b: 4}).step, model.predict({a: 1, b: 3}).step
    assert steps == pytest.approx((0.011, 0.05))


def test_a_job_that_waits_for_data_on_one_node_is_not_predicted_faster_on_several():
    ledger, gang = ledger_of(NODES), gang_of(size=4, workload=Workload(gradient_bytes=1e6))
    report = RunReport(step_seconds=2, global_batch=4, speeds=dict.fromkeys(range(4), 1))
    gang = replace(gang, workload=learn(ledger, gang, "aaaa", report))
    spread = dict.fromkeys(ledger.hosts.values(), 2)
    assert StepPredictor(gang, ledger.survey).predict(spread).step == pytest.approx(2)


def on_trial(model="P100", left=9 * HOUR, memory=16e9, others=()):
    nodes = {"v": {"gpus": 1, "gpu_memory": 16e9}}
    nodes["p"] = {"gpus": 1, "model": model, "gpu_memory": memory}
    gang = gang_of(on="v", left=left, resumable=True)
    world = world_of(gang, *others, nodes=nodes, saving=(1,), away=(1,))
    for _ in range(5):
        world.step(10)
    return world


@pytest.mark.parametrize(("seconds", "ends_on"), [(0.8, "p"), (1.2, "v"), (None, "v")])
def test_a_long_gang_tries_an_idle_model_once_and_stays_if_that_is_faster(seconds, ends_on):
    world = on_trial()
    assert nodes_of(world, "g") == {"p"}
    if seconds:
        learned = Workload({"V100": 1, "P100": seconds}, gradient_bytes=0)
        world.gangs["g"] = replace(world.gangs["g"], workload=learned)
    world.settle()
    assert nodes_of(world, "g") == {ends_on} and len(evicted(world)) == 1 + (ends_on == "v")


@pytest.mark.parametrize(
    "case",
    [
        {"model": "K80"},
        {"left": HOUR},
        {"memory": 12e9},
        {"others": [gang_of("waits", 2, devices={"mix": "always"}, may_preempt=False)]},
    ],
    ids=["hopeless", "short", "smaller", "wanted"],
)
def test_no_trial_is_made_where_it_would_not_pay(case):
    assert not evicted(on_trial(**case))
