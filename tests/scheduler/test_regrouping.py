"""Gangs whose workers leave and join singly, from their pods to the planner's writes."""

import time
from collections import Counter

import pytest

from paceline_core.contract import gang, kueue
from paceline_core.contract.worker import Outcome, Summary
from paceline_core.measurements import WorkerMeasurement
from paceline_core.times import format_time
from paceline_scheduler.cluster.teams import read_team_quota
from tests.scheduler.cluster import TIME, Cluster, worker
from tests.scheduler.world import random_gang, random_world, seeds


class Running(Cluster):
    """The gang `g` runs on the nodes of `on`, and the test plays its controller."""

    def __init__(self, nodes, on, size=None, least=None, labels=None, **reported):
        super().__init__()
        self.size, self.labels = size or len(on), labels or {}
        self.notes = {gang.IN_PLACE: "true", gang.MIN_SIZE: str(least or self.size)}
        for name, options in nodes.items():
            self.node(name, **options)
        for index, node in enumerate(on):
            plan = {gang.PLANNED_NODE: node, gang.PLANNED_AT: TIME, gang.WORLD_SIZE: str(len(on))}
            self.add(self._pod(index, plan, on=node))
        for index in range(len(on), self.size):
            self.newcomer(index)
        figures = {"step": 100, "total_steps": 100_000, "step_seconds": 2, "gradient_bytes": 12}
        figures |= {"regroups": 1, "balanced": 1} | reported
        speeds = [24 if nodes[node].get("model") == "H100" else 8 for node in on]
        said = {("n", f"g-{i}"): WorkerMeasurement(speed=each) for i, each in enumerate(speeds)}
        said["n", "g-0"] = WorkerMeasurement(
            speed=speeds[0], global_batch=2 * sum(speeds), **figures
        )
        self.state.measurements.workers = said

    def _pod(self, index, notes, **options):
        body = worker("g", index, self.size, labels=dict(self.labels), **options)
        body["metadata"]["annotations"] |= self.notes | notes
        return body

    def newcomer(self, index, generation=1, **notes):
        body = self._pod(index, {gang.GENERATION: str(generation), **notes})
        body["metadata"] |= dict.fromkeys(("name", "uid"), f"g-{index}-{generation}")
        self.add(body)

    def end(self, name, phase="Failed"):
        self.add(self.pods[name] | {"status": {"phase": phase}})

    def bind(self, name):
        self.pods[name]["spec"]["nodeName"] = self.where(name)
        self.add(self.pods[name])

    def where(self, name):
        return self.note(name, gang.PLANNED_NODE)

    def guarantee(self, namespace, count):
        metadata = {"name": namespace, "uid": namespace, "creationTimestamp": TIME, "generation": 1}
        spec = {"namespaces": [namespace], "guaranteed": [{"count": count}]}
        self.state.team_quotas._store(
            namespace, read_team_quota({"metadata": metadata, "spec": spec})
        )


def later(monkeypatch, seconds):
    then = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: then)


THREE = {"a": {}, "b": {}, "c": {}}


def test_a_lost_workers_room_is_kept_for_its_replacement():
    cluster = Running(THREE, "abc")
    cluster.gang("other", 1)
    cluster.end("g-1")
    cluster.cycle()
    assert cluster.planned("other") == [None]
    cluster.newcomer(1)
    cluster.cycle()
    assert cluster.where("g-1-1") == "b" and cluster.note("g-1-1", gang.WORLD_SIZE) == "3"
    assert not cluster.evicted


def test_worker_0s_room_goes_to_no_other_newcomer():
    cluster = Running({"a": {}, "b": {}}, "ab", size=3, least=1)
    cluster.end("g-0")
    cluster.cycle()
    cluster.newcomer(0)
    cluster.cycle()
    assert cluster.where("g-0-1") == "a" and not cluster.where("g-2-1")


def test_a_worker_that_ran_out_of_memory_is_replaced_on_the_model_that_the_others_use():
    cluster = Running(THREE, "abc")
    summary = Summary(outcome=Outcome.FAILED, error="x", out_of_memory=True).encode()
    ended = {"name": "trainer", "state": {"terminated": {"exitCode": 1, "message": summary}}}
    cluster.add(cluster.pods["g-1"] | {"status": {"phase": "Failed", "containerStatuses": [ended]}})
    cluster.newcomer(1)
    cluster.cycle()
    assert cluster.where("g-1-1") == "b"


def test_the_queue_comes_before_a_worker_that_the_gang_can_do_without():
    cluster = Running(THREE, "abc", least=1)
    cluster.gang("other", 1)
    cluster.end("g-1")
    cluster.newcomer(1)
    cluster.cycle()
    assert cluster.planned("other") == ["b"] and not cluster.where("g-1-1")


def test_a_new_scheduler_without_prometheus_replaces_worker_0_off_a_barred_node():
    cluster = Running(THREE, "ab", least=1)
    cluster.state.measurements.workers = {}
    cluster.end("g-0")
    cluster.newcomer(0, **{gang.BARRED_NODES: f"a={format_time(time.time() + 600)}"})
    cluster.cycle()
    assert cluster.where("g-0-1") == "c"


def test_newcomers_never_start_a_gang_or_join_one_that_ends():
    for phases in (("Failed", "Failed"), ("Succeeded",)):
        cluster = Running(THREE, "ab", size=3, least=1)
        for index, phase in enumerate(phases):
            cluster.end(f"g-{index}", phase)
        cluster.cycle()
        assert not cluster.where("g-2-1") and not cluster.evicted


def test_a_newcomer_that_does_not_bind_goes_alone_and_the_next_waits(monkeypatch):
    cluster = Running(THREE, "ab", size=3, least=1)
    cluster.cycle()
    cluster.cycle()
    later(monkeypatch, 61)
    cluster.cycle()
    assert cluster.evicted == ["g-2-1"] and cluster.note("g-2-1", gang.EVICTED_ALONE)
    cluster.remove("g-2-1")
    cluster.newcomer(2, 2)
    cluster.cycle()
    assert not cluster.where("g-2-2") and len(cluster.evicted) == 1


@pytest.mark.parametrize(
    ("reported", "grows"),
    [
        ({}, True),
        ({"total_steps": None}, True),
        ({"total_steps": 120, "regroup_seconds": 0.2}, True),
        ({"total_steps": 120, "regroup_seconds": 20}, False),
        ({"regroups": 0}, False),
    ],
)
def test_idle_gpus_are_taken_at_once_if_that_repays_the_measured_stall(reported, grows):
    cluster = Running(THREE, "a", size=4, least=1, **reported)
    cluster.cycle()
    joined = {cluster.where(f"g-{index}-1") for index in (1, 2)}
    assert joined == ({"b", "c"} if grows else {None})
    assert not cluster.where("g-3-1") and not cluster.evicted


def test_a_reclaim_takes_the_highest_workers_and_the_room_is_not_taken_again():
    cluster = Running({"a": {"gpus": 4}}, "aaaa", least=1)
    cluster.guarantee("owner", 2)
    cluster.gang("theirs", 2, namespace="owner")
    cluster.cycle()
    assert sorted(cluster.evicted) == ["g-2", "g-3"] and not cluster.note("g-3", gang.EVICTED)
    assert cluster.note("g-3", gang.EVICTED_ALONE).startswith("Reclaimed")
    for index in (2, 3):
        cluster.newcomer(index)
        cluster.remove(f"g-{index}")
        cluster.cycle()
    assert cluster.planned("theirs") == ["a", "a"] and len(cluster.evicted) == 2
    assert not cluster.where("g-2-1")
    cluster.remove("theirs-0", "theirs-1")
    cluster.cycle()
    assert cluster.where("g-2-1") == cluster.where("g-3-1") == "a"


def test_workers_that_were_just_evicted_are_not_evicted_again_while_the_watch_lags():
    cluster = Running({"a": {"gpus": 4}}, "aaaa", least=1)
    cluster.guarantee("owner", 1)
    cluster.gang("theirs", 1, namespace="owner")

    async def unseen(path, body):
        cluster.evicted.append(body["metadata"]["name"])

    cluster.create = unseen
    for _ in range(3):
        cluster.cycle()
    assert cluster.evicted == ["g-3"]


@pytest.mark.parametrize("options", [{"least": 4}, {"least": 1, "regroups": 0}])
def test_a_borrower_that_cannot_shrink_in_place_goes_whole(options):
    cluster = Running({"a": {"gpus": 4}}, "aaaa", **options)
    cluster.guarantee("owner", 1)
    cluster.gang("theirs", 1, namespace="owner")
    cluster.cycle()
    assert len(cluster.evicted) == 4 and cluster.note("g-0", gang.EVICTED)


@pytest.mark.parametrize(("wanted", "evicted"), [(2, "23"), (3, "0123")])
def test_a_higher_priority_takes_only_spare_workers_if_those_suffice(wanted, evicted):
    cluster = Running({"a": {"gpus": 4}}, "aaaa", least=2)
    cluster.gang("urgent", wanted, priority=1)
    cluster.cycle()
    cluster.cycle()
    assert sorted(cluster.evicted) == [f"g-{index}" for index in evicted]


FASTER = {"a": {"model": "H100"}, "b": {}, "c": {"model": "H100"}}


def test_a_move_asks_for_a_successor_and_keeps_its_room():
    cluster = Running(FASTER, "ab", saved_step=95, resumable=1)
    cluster.cycle()
    assert cluster.note("g-1", gang.MOVE_TO).startswith("c=")
    assert not cluster.note("g-0", gang.MOVE_TO)
    cluster.gang("other", 1)
    cluster.cycle()
    cluster.newcomer(1)
    cluster.cycle()
    assert cluster.where("g-1-1") == "c" and cluster.planned("other") == [None]
    cluster.bind("g-1-1")
    cluster.end("g-1")
    cluster.cycle()
    assert cluster.planned("other") == ["b"] and not cluster.evicted


def test_a_gang_that_gets_no_successor_moves_by_a_restart(monkeypatch):
    cluster = Running(FASTER, "ab", saved_step=95, resumable=1)
    cluster.cycle()
    later(monkeypatch, 62)
    cluster.cycle()
    assert len(cluster.evicted) == 2


def test_under_kueue_a_move_is_a_restart():
    labels = {kueue.MANAGED: "true"}
    cluster = Running(FASTER, "ab", labels=labels, saved_step=95, resumable=1)
    cluster.cycle()
    assert len(cluster.evicted) == 2 and not cluster.note("g-1", gang.MOVE_TO)


def check(world):
    ledger = world.cycle.ledger
    assert all(min(host.free.values()) >= 0 for host in ledger.hosts.values())
    for each in world.running:
        assert each.min_size <= len(each.bookings) <= world.sizes[each.name]


@pytest.mark.parametrize("batch", seeds(quick=80, long=2000), ids=str)
def test_gangs_that_regroup_come_to_rest_without_overbooking_or_using_up_allowances(batch):
    changes, pinned = Counter(), set()
    for seed in batch:
        world = random_world(seed)
        for number in range(14):
            if len(world.gangs) > 2 and world.chance.random() < 0.6:
                world.end(world.chance.choice(list(world.gangs)))
            else:
                world.submit(random_gang(world, f"g{number}"), regroups=world.chance.random() < 0.7)
            world.settle()
            check(world)
            pinned |= {seed for each in world.running if world.cooldowns.is_pinned(each)}
        changes += world.in_place
    assert len(pinned) <= len(batch) // 250, pinned
    assert changes.keys() == {"joined", "shrunk", "moved"}
