"""An elastic gang on its first run, once room has come free."""

import pytest

from paceline_core.contract import gang
from paceline_core.measurements import WorkerMeasurement
from tests.scheduler.cluster import TIME, Cluster, worker


def one_of_two(**reported):
    cluster, first, spare = Cluster(), worker("g", 0, 2, on="a"), worker("g", 1, 2)
    plan = {gang.PLANNED_NODE: "a", gang.PLANNED_AT: TIME, gang.WORLD_SIZE: "1"}
    first["metadata"]["annotations"] |= plan
    for each in (first, spare):
        each["metadata"]["annotations"][gang.MIN_SIZE] = "1"
    cluster.node("a", gpus=2)
    cluster.add(first, spare)
    figures = {"step": 100, "saved_step": 95, "total_steps": 100_000, "step_seconds": 2}
    figures |= {"gradient_bytes": 12} | reported
    cluster.state.measurements.workers = {("n", "g-0"): WorkerMeasurement(**figures)}
    cluster.cycle()
    return cluster


def test_it_grows_if_the_runtime_would_resume():
    assert one_of_two(resumable=1).note("g-0", gang.EVICTED).startswith("Moved: to run on 2")


@pytest.mark.parametrize(
    ("reported", "why"),
    [
        ({}, "has not reported a checkpoint"),
        ({"resumable": 0, "resumed_step": 50}, "has not reported a checkpoint"),
        ({"resumable": 1, "saved_step": None}, "has not reported a checkpoint"),
        ({"resumable": 1, "total_steps": None}, "its length is unknown"),
        ({"resumable": 1, "total_steps": 110}, "repay the restart"),
    ],
)
def test_otherwise_it_says_why_not(reported, why):
    cluster = one_of_two(**reported)
    assert not cluster.evicted and why in cluster.note("g-0", gang.NOT_GROWING)
