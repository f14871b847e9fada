"""Nodes that a gang's own failures, or everyone's, speak against."""

import asyncio
import time

import pytest

from paceline_core.api.suspects import NodeRecord, Suspects, Suspicion
from paceline_core.contract import gang
from paceline_core.times import format_time
from paceline_scheduler.cluster.extender import Extender
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Evict
from paceline_scheduler.queue.ordering import Policy
from tests.scheduler.build import gang_of, snapshot_of
from tests.scheduler.cluster import Cluster, worker

BARRING = [gang.BARRED_NODES, "jobs"]
AVOIDING = [gang.AVOIDED_NODES, "agent"]


def cluster_against(how, size=1, lasting=600, attempt=0):
    """`bad` is the faster of two nodes. `how` is an annotation, or a suspicion's evidence."""
    cluster, until = Cluster(), int(time.time()) + lasting
    cluster.node("bad", model="NVIDIA-H100-80GB-HBM3")
    cluster.node("good")
    pods = [worker("g", index, size, labels={gang.ATTEMPT: str(attempt)}) for index in range(size)]
    for pod in pods:
        pod["metadata"]["annotations"][gang.MIX_DEVICES] = "always"
        if how.startswith("paceline.dev/"):
            pod["metadata"]["annotations"][how] = f"bad={format_time(until)}"
    if how in ("jobs", "agent"):
        record = NodeRecord(suspicion=Suspicion(evidence=how, message="", until=until))
        cluster.state.suspects._store("uid", Suspects(nodes={"bad": record}))
    cluster.add(*pods)
    return cluster


@pytest.mark.parametrize("how", BARRING + AVOIDING)
@pytest.mark.parametrize(("lasting", "node"), [(600, "good"), (-600, "bad")])
def test_a_gang_takes_a_slower_node_for_as_long_as_that_lasts(how, lasting, node):
    cluster = cluster_against(how, lasting=lasting)
    cluster.cycle()
    assert cluster.planned("g") == [node]
    assert ("It avoids bad" in cluster.note("g-0", gang.PLACEMENT)) == (node == "good")


@pytest.mark.parametrize("how", BARRING + AVOIDING)
def test_only_a_barred_node_is_worth_waiting_for_another(how):
    cluster = cluster_against(how)
    cluster.gang("other", 1, on="good")
    cluster.cycle()
    assert cluster.planned("g") == [None if how in BARRING else "bad"]
    assert how in AVOIDING or "1 that failed this job, or are under" in cluster.message("g")


@pytest.mark.parametrize("how", BARRING + AVOIDING)
def test_a_gang_that_needs_the_node_puts_another_worker_on_it_each_time(how):
    on_bad = []
    for attempt, against in enumerate(["nothing", how, how]):
        cluster = cluster_against(against, size=2, attempt=attempt)
        cluster.cycle()
        on_bad.append(cluster.planned("g").index("bad"))
    assert on_bad[0] != on_bad[1] != on_bad[2]


def test_the_extender_swaps_to_no_barred_node():
    cluster = cluster_against(gang.BARRED_NODES)
    cluster.cycle()
    answer = asyncio.run(Extender(cluster.state).filter(cluster.pods["g-0"], ["bad"]))
    assert answer["NodeNames"] == []


@pytest.mark.parametrize("avoided", [(), ("bad",)])
def test_a_running_gang_does_not_move_back_to_a_node_that_it_left(avoided):
    nodes = {"bad": {"gpus": 1, "model": "H100"}, "good": {"gpus": 1}}
    running = gang_of(on=["good"], left=36000, resumable=True, avoided=avoided)
    decisions = Cycle(snapshot_of(nodes, [running], now=3600), Policy()).decide()
    assert any(isinstance(each, Evict) for each in decisions) == (not avoided)


def test_an_annotation_without_times_is_explained():
    cluster, pod = Cluster(), worker("g", 0, 1)
    pod["metadata"]["annotations"][gang.AVOIDED_NODES] = "a,b"
    cluster.add(pod)
    cluster.cycle()
    assert "avoided-nodes is wrong" in cluster.message("g") and "NODE=TIME" in cluster.message("g")
