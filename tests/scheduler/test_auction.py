"""Which gang gets the fast GPUs."""

import random
from dataclasses import replace

import pytest

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Evict, Start
from paceline_scheduler.queue.ordering import Order, Policy
from tests.scheduler.build import gang_of, snapshot_of

NODES = {"fast": {"gpus": 1, "model": "V100"}, "slow": {"gpus": 1, "model": "K80"}}


def gang(name, gain, steps=50_000, size=1, **fields):
    """A step takes 1 s on a K80, and is `gain` times faster on a V100."""
    workload = Workload({"K80": 1, "P100": gain**-0.5, "V100": 1 / gain}, gradient_bytes=0)
    fields = {"resumable": True} | fields
    return gang_of(name, size, workload=workload, steps_left=steps, **fields)


def settle(nodes, *gangs, **policy):
    """Carry out cycles until they change nothing. Returns each gang's nodes, and the evictions."""
    state, evicted = {each.name: each for each in gangs}, []
    for now in range(1000, 100_000, 1000):
        snapshot = snapshot_of(nodes, state.values(), now)
        ratings = {
            gpu.name: gpu.rating
            for p in snapshot.survey.profiles.values()
            for gpu in p.gpus.values()
        }
        snapshot = replace(snapshot, survey=replace(snapshot.survey, ratings=ratings))
        before = dict(state)
        for each in Cycle(snapshot, Policy(**policy)).decide():
            own = state[each.gang.name]
            if isinstance(each, Start):
                state[own.name] = own.running(each.placement.bookings(own), now)
            elif isinstance(each, Evict):
                state[own.name] = own.waiting()
                evicted.append(own.name)
        if state == before:
            running = [each for each in state.values() if isinstance(each, RunningGang)]
            ledger = Ledger(snapshot.nodes, snapshot.survey, snapshot.bookings)
            assert all(min(host.free.values()) >= 0 for host in ledger.hosts.values())
            return {g.name: {b.node for b in g.bookings} for g in running}, evicted
    raise AssertionError(f"gangs go back and forth: {evicted[-10:]}")


def test_the_fast_gpu_goes_to_the_gang_that_gains_most_though_another_is_first():
    placed, evicted = settle(
        NODES, gang("little", 1.2, steps=10_000), gang("much", 9, steps=99_000)
    )
    assert (placed, evicted) == ({"little": {"slow"}, "much": {"fast"}}, [])


def test_a_short_gang_that_would_gain_little_leaves_the_fast_gpu_to_a_much_longer_one():
    """On the slow GPU the short one ends 1,700 s later. The long one would lose 7,400 s there."""
    placed, _ = settle(NODES, gang("short", 1.2, steps=10_000), gang("long", 9, steps=900_000))
    assert placed == {"short": {"slow"}, "long": {"fast"}}


def test_of_two_gangs_that_gain_alike_the_shorter_gets_the_fast_gpu():
    placed, _ = settle(NODES, gang("long", 3, steps=40_000), gang("short", 3, steps=10_000))
    assert placed == {"short": {"fast"}, "long": {"slow"}}


def test_running_gangs_change_places_once():
    placed, evicted = settle(NODES, gang("little", 1.2, on=["fast"]), gang("much", 9, on=["slow"]))
    assert (placed, evicted) == ({"little": {"slow"}, "much": {"fast"}}, ["much", "little"])


@pytest.mark.parametrize(
    "holder",
    [{"namespace": "other"}, {"resumable": False}, {"protected": True}, {"priority": 1}],
    ids=str,
)
def test_only_a_gang_of_the_same_namespace_and_priority_that_can_resume_makes_way(holder):
    little = gang("little", 1.2, on=["fast"], **holder)
    assert settle(NODES, little, gang("much", 9, on=["slow"]))[1] == []


def test_under_fifo_nobody_changes_places():
    gangs = gang("little", 1.2, on=["fast"]), gang("much", 9, on=["slow"])
    assert settle(NODES, *gangs, order=Order.FIFO)[1] == []


def test_a_long_gang_that_has_waited_long_enough_is_not_outbid():
    old = gang("old", 2, steps=20_000, queued_at=-1e6)
    assert "old" in settle(NODES, old, gang("a", 2, steps=3000), gang("b", 2, steps=3000))[0]


@pytest.mark.parametrize("seed", range(100))
def test_any_set_of_gangs_comes_to_rest(seed):
    chance = random.Random(seed)
    nodes = {f"{m}-{i}": {"gpus": 2, "model": m} for m in ("V100", "P100", "K80") for i in "ab"}
    gangs = [
        gang(f"g{i}", chance.uniform(1, 9), 10 ** chance.uniform(3, 6), chance.choice([1, 1, 2, 4]))
        for i in range(chance.randint(2, 14))
    ]
    assert len(settle(nodes, *gangs)[1]) <= 3 * len(gangs)
