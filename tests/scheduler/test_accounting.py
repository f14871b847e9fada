"""Whose devices are held, idle and waited for."""

import asyncio
import time

import pytest
from prometheus_client import REGISTRY

from paceline_core.api.usage_record import Row, Use
from paceline_core.contract import control
from paceline_core.measurements import NodeMeasurement, WorkerMeasurement
from paceline_scheduler.cluster import accounting
from paceline_scheduler.cluster.reporter import Reporter
from tests.scheduler.cluster import Cluster

SHELL, TRAINS = WorkerMeasurement(), WorkerMeasurement(computing=0.7, loading=0)
STARVED = WorkerMeasurement(computing=0.1, loading=0.9)


@pytest.mark.parametrize(
    ("working", "pods", "expected"),
    [
        (1, [(4, SHELL)], [1]),
        (2, [(1, SHELL), (2, TRAINS)], [0, 2]),
        (1.1, [(1, SHELL), (1, STARVED)], [1, 0.1]),
        (0.55, [(1, TRAINS), (1, STARVED)], [0.5, 0.05]),
        (2, [(1, SHELL), (3, SHELL)], [0.5, 1.5]),
        (8, [(1, SHELL), (1, TRAINS)], [1, 1]),
    ],
)
def test_a_nodes_work_goes_first_to_the_pods_that_are_known_to_train(working, pods, expected):
    assert accounting.divide(working, *zip(*pods, strict=True)) == pytest.approx(expected)


def test_a_span_has_what_was_offered_held_idle_and_waited_for():
    cluster, reporter, now = Cluster(), Reporter(None), time.time()
    cluster.node("a")
    cluster.gang("runs", 1, on="a", namespace="counted")
    cluster.gang("waits", 1, namespace="counted")
    cluster.state.measurements.nodes["a"] = NodeMeasurement(at=now, gpus_idle=0.75)
    cluster.cycle()
    findings = asyncio.run(cluster.reporter._latest.get())
    for seconds in (0, 20):
        reporter._changes(findings, now + seconds)
    own = Row(namespace="counted", model="Tesla T4")
    assert dict(reporter._meter.close(now, now + 20).entries) == {
        own._replace(job="runs"): Use(held=20, unmeasured=20, idle=15),
        own._replace(job="waits"): Use(waited=20),
        Row(model="Tesla T4"): Use(capacity=20),
    }
    labels = {"namespace": "counted", "training_job": "runs"}
    assert REGISTRY.get_sample_value(control.GPU_UTILISATION, labels) == 0.25
    reporter._changes(findings, now + 1000)  # the agent has fallen silent
    assert REGISTRY.get_sample_value(control.GPU_UTILISATION, labels) is None
