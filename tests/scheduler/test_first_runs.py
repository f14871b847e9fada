"""A job that has not run is placed by its word, its script's past and its time limit."""

import json
from dataclasses import replace

import pytest

from paceline_core.contract import gang as contract
from paceline_scheduler.learning import store
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.queue import forecast
from paceline_scheduler.queue.decisions import Start
from tests.scheduler.build import gang_of
from tests.scheduler.cluster import TIME, Cluster, worker
from tests.scheduler.test_queue import FOUR, HOUR, names
from tests.scheduler.test_teams import cycle_of, decide
from tests.scheduler.world import World

MODELS = {"H100": 2, "A100": 2, "T4": 4}
NODES = {model: {"gpus": count, "model": model} for model, count in MODELS.items()}
EVEN = Workload({"H100": 1, "A100": 2}, gradient_bytes=0, said_to_balance=True)


@pytest.mark.parametrize(
    ("size", "says", "models"),
    [(6, "true", {*MODELS}), (4, "true", {"H100", "A100"}), (6, "false", {None})],
)
def test_a_job_that_says_it_balances_mixes_models_on_its_first_run(size, says, models):
    cluster = Cluster()
    for model, count in MODELS.items():
        cluster.node(model, gpus=count, model=model)
    for index in range(size):
        body = worker("job", index, size)
        body["metadata"]["annotations"] |= {contract.BALANCES: says, contract.STEP_SECONDS: "10"}
        cluster.add(body)
    cluster.cycle()
    assert set(cluster.planned("job")) == models


@pytest.mark.parametrize(("unsaved", "ends_on"), [(60, {"A100"}), (HOUR, {"A100", "H100"})])
def test_if_it_turns_out_not_to_it_is_placed_again_unless_that_loses_much(unsaved, ends_on):
    world = World(NODES | {"H100": {"gpus": 1, "model": "H100"}})
    world.gangs = {"g": gang_of(on=["H100", "A100"], workload=EVEN, unsaved_seconds=unsaved)}
    world.settle()
    assert {booking.node for booking in world.gangs["g"].bookings} == ends_on


def test_it_goes_on_mixing_if_no_one_model_could_hold_it():
    world = World(NODES)
    world.submit(gang_of(size=6, workload=EVEN))
    world.settle()
    assert world.running and not world.evictions


def test_a_scripts_speed_is_a_first_guess_for_its_other_workloads_and_outlasts_a_restart():
    before, learned = store.WorkloadStore(), store.WorkloadStore()
    first = Workload({"T4": 3}, 1e6, balanced=True, total_steps=9, too_small=frozenset("x"))
    before.remember("n", "lr-1", first, 0, "train")
    learned.load(before.dump())
    guess = learned.first_guess("n", "train", Workload())
    assert guess == Workload({"T4": 3}, 1e6, balanced=True, borrowed=True)
    for namespace, script in ("other", "train"), ("n", "other"), ("n", ""):
        assert learned.first_guess(namespace, script, Workload()) == Workload()
    for own in Workload({"A100": 1}), Workload(hinted_seconds=5):
        assert learned.first_guess("n", "train", own) == own


def test_a_script_is_forgotten_with_its_last_workload():
    learned = store.WorkloadStore()
    for number in range(store.PER_NAMESPACE + 1):
        learned.remember("n", f"w{number}", Workload({"T4": 3}), 0, f"s{number}")
    assert [learned.first_guess("n", s, Workload()).borrowed for s in ("s0", "s1")] == [False, True]


def test_the_job_with_the_shorter_time_limit_goes_first():
    long, short = gang_of("long", 4, time_limit=HOUR), gang_of("short", 4, time_limit=60)
    assert names(decide(FOUR, [], long, replace(short, queued_at=9)), Start) == ["short"]


@pytest.mark.parametrize(("limit", "starts"), [(600, ["small"]), (HOUR, []), (None, [])])
def test_time_limits_let_a_job_backfill_and_give_an_expected_start(limit, starts):
    holder = gang_of("holder", on="aaa", time_limit=2 * HOUR, service_seconds=HOUR, priority=1)
    large, small = gang_of("large", 4, priority=1), gang_of("small", 1, time_limit=limit)
    cycle = cycle_of(FOUR, [], holder, large, small)
    assert names(cycle.decide(), Start) == starts
    assert dict(forecast.expected_starts(cycle))["large"] == pytest.approx(HOUR)


def test_a_finished_run_informs_the_next_with_other_arguments():
    def submitted(name, **options):
        body = worker(name, 0, 1, **options)
        notes = {contract.WORKLOAD: name, contract.SCRIPT: "train", contract.BALANCES: "true"}
        body["metadata"]["annotations"] |= notes | {contract.WORLD_SIZE: "1"}
        return body

    cluster = Cluster()
    cluster.node("a")
    plan = {contract.PLANNED_NODE: "a", contract.PLANNED_AT: TIME}
    first = submitted("first", on="a")
    first["metadata"]["annotations"] |= plan
    cluster.add(first)
    summary = {"paceline": 1, "outcome": "finished", "step": 50, "step_seconds": 7, "world_size": 1}
    state = {"terminated": {"exitCode": 0, "message": json.dumps(summary)}}
    status = {"phase": "Succeeded", "containerStatuses": [{"name": "trainer", "state": state}]}
    cluster.add(first | {"status": status}, submitted("second"))
    cluster.cycle()
    reason = cluster.note("second-0", contract.PLACEMENT)
    assert "7 s per step" in reason and "the same script with other arguments" in reason
