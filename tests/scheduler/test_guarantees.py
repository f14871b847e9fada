"""A guarantee holds against whatever is in its way, and a waiting gang says what that is."""

from dataclasses import replace

import pytest

from paceline_scheduler.model.records import Booking, Footprint, OrdinaryPod
from paceline_scheduler.queue import explain
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Evict, Preempt, Wait
from paceline_scheduler.queue.ordering import Policy
from tests.scheduler.build import GPU, snapshot_of
from tests.scheduler.cluster import TIME, Cluster, pod
from tests.scheduler.test_queue import FOUR, NOW, names
from tests.scheduler.test_teams import of, team
from tests.scheduler.world import World, random_gang, random_world, seeds

OWNERS = [team("a", any=4)]


def owner(size=4):
    gang = of("a", "owner", size)
    needs = replace(gang.demand.footprint, requests={GPU: 1, "cpu": 1000})
    return replace(gang, demand=replace(gang.demand, footprint=needs))


def notebook(namespace="b", requests=None, **fields):
    booking = Booking("a", Footprint(requests or {GPU: 1}, namespace))
    return OrdinaryPod(uid="u", name="notebook", priority=5, bookings=(booking,), **fields)


def decided(teams, *gangs, pods=()):
    plain = snapshot_of(FOUR, gangs, NOW, teams=teams, ordinary=pods)
    bookings = [*plain.bookings, *(each.bookings[0] for each in pods)]
    cycle = Cycle(replace(plain, bookings=bookings), Policy())
    decisions = cycle.decide()
    (message,) = explain.waiting(cycle, [d for d in decisions if isinstance(d, Wait)]).values()
    return decisions, message


def test_a_gang_that_holds_only_cores_makes_way_and_one_that_is_no_obstacle_stays():
    guests = of("b", "large", gpus=0, on="a" * 6, priority=9), of("b", "small", gpus=0, on="a")
    decisions, _ = decided(OWNERS, owner(), *guests)
    assert names(decisions, Evict) == ["large"]


@pytest.mark.parametrize("requests", [{GPU: 1}, {"cpu": 7000}])
def test_an_ordinary_pod_makes_way_whatever_its_priority(requests):
    decisions, message = decided(OWNERS, owner(), pods=[notebook(requests=requests)])
    assert [each.pod.name for each in decisions if isinstance(each, Preempt)] == ["notebook"]
    assert "being taken back" in message


def test_a_gang_goes_before_a_pod():
    decisions, _ = decided(OWNERS, owner(3), of("b", "guest", on="a"), pods=[notebook()])
    assert names(decisions, Evict) == ["guest"] and not names(decisions, Preempt)


@pytest.mark.parametrize(
    ("teams", "stays", "told"),
    [
        ([replace(team("b"), exempt_pods=True)], notebook(), "1 pod of other namespaces"),
        ([], notebook(critical=True), "1 pod of other namespaces"),
        ([team("b", any=1)], notebook(), "1 pod of other namespaces"),
        ([], notebook("a", {"cpu": 7000}), "the pod notebook"),
    ],
    ids=["exempt", "critical", "guaranteed", "own"],
)
def test_some_pods_stay_and_only_those_of_its_own_namespace_are_named(teams, stays, told):
    decisions, message = decided([*OWNERS, *teams], owner(), pods=[stays])
    assert not names(decisions, Preempt) and message.endswith(f"In its way: {told}.")


def test_the_first_gang_is_told_whose_room_it_waits_for():
    _, message = decided([], owner(), of("a", "mine", on="a"), of("b", "secret", on="aa"))
    assert message.endswith("In its way: the job mine, and 1 job of other namespaces.")


@pytest.mark.parametrize(("namespace", "goes"), [("guests", True), ("kube-system", False)])
def test_the_planner_evicts_a_notebook_for_an_owner(namespace, goes):
    cluster = Cluster()
    cluster.node("gpu")
    metadata = {"name": "n", "uid": "n", "creationTimestamp": TIME, "generation": 1}
    spec = {"namespaces": ["n"], "guaranteed": [{"count": 1}]}
    cluster.put(cluster.state.team_quotas, {"metadata": metadata, "spec": spec})
    cluster.add(pod("notebook", namespace=namespace, nodeName="gpu"))
    cluster.gang("owner", 1)
    cluster.cycle()
    assert cluster.evicted == ["notebook"] * goes


@pytest.mark.parametrize("batch", seeds(quick=100, long=3000), ids=str)
def test_a_gang_within_its_guarantee_starts_although_no_other_gang_ever_ends(batch):
    for seed in batch:
        world = random_world(seed)
        model = world.chance.choice([node["model"] for node in world.nodes.values()])
        there = sum(node["gpus"] for node in world.nodes.values() if node["model"] == model)
        size = world.chance.randint(1, there)
        world = World(world.nodes, [team("a", **{model: size})], saving=(0, 2), away=(0, 2))
        world.chance.seed(seed)
        world.namespaces, world.priorities = "bc", [0, 9]
        for number in range(6):
            world.submit(random_gang(world, f"g{number}"))
            world.submit(of("b", f"cores{number}", world.chance.randint(1, 8), gpus=0))
        world.settle()
        world.submit(owner(size))
        world.settle()
        assert "owner" in [gang.name for gang in world.running], seed
