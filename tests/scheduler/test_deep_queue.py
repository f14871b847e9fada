import asyncio
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_core.contract import gang
from paceline_scheduler.cluster.extender import Extender
from paceline_scheduler.model.records import Booking, Demand, Footprint, WaitingGang
from paceline_scheduler.model.rules import PodSelector, Requirement
from paceline_scheduler.placement.ledger import Host
from paceline_scheduler.placement.room import Room
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.shapes import Shapes
from tests.scheduler.build import GPU, ledger_of
from tests.scheduler.cluster import HOSTNAME, Cluster, pod, required


def full_cluster(waiting, size=2):
    """Twenty full nodes, and jobs of four namespaces that each want one worker a node."""
    cluster = Cluster()
    for index in range(20):
        cluster.node(f"n{index}", gpus=2)
        cluster.gang(f"r{index}", 2, on=f"n{index}", namespace=f"team{index % 4}")
    for index in range(waiting):
        apart = required("podAntiAffinity", HOSTNAME, **{gang.GANG: f"w{index}"})
        cluster.gang(f"w{index}", size, namespace=f"team{index % 4}", affinity=apart)
    return cluster


@pytest.fixture
def settle(monkeypatch):
    """Runs cycles, ten seconds apart, until they write nothing. Returns the pods written to."""
    clock = [time.time()]
    monkeypatch.setattr(time, "time", lambda: clock[0])

    def run(cluster):
        cluster.writes.clear()
        quiet = 0
        while quiet < 2:
            before = len(cluster.writes)
            clock[0] += 10
            cluster.cycle()
            quiet = quiet + 1 if len(cluster.writes) == before else 0
        return list(cluster.writes)

    return run


def test_a_longer_queue_looks_at_no_more_nodes(monkeypatch):
    looks, slots = [], Host.slots

    def counted(host, footprint):
        looks[-1] += 1
        return slots(host, footprint)

    monkeypatch.setattr(Host, "slots", counted)
    for waiting in (40, 400):
        cluster = full_cluster(waiting)
        cluster.remove("r0-0", "r0-1")
        looks.append(0)
        cluster.cycle()
    assert 0 < looks[0] == looks[1]


def test_the_extender_answers_while_a_cycle_runs(monkeypatch):
    cluster, decide = full_cluster(1), Cycle.decide
    deciding, answered = threading.Event(), threading.Event()

    def until_answered(cycle, **options):
        deciding.set()
        assert answered.wait(20)
        return decide(cycle, **options)

    async def ask():
        await asyncio.to_thread(deciding.wait, 20)
        scores = await Extender(cluster.state).prioritize(pod("single"), ["n0"])
        answered.set()
        return scores

    async def both():
        return await asyncio.gather(ask(), cluster.run_cycle())

    monkeypatch.setattr(Cycle, "decide", until_answered)
    assert asyncio.run(both())[0] == [{"Host": "n0", "Score": 10}]


@pytest.mark.parametrize("size", [2, 21], ids=["in the queue", "too large"])
def test_only_the_head_is_rewritten_when_a_node_comes_or_a_job_ends(settle, size):
    cluster = full_cluster(120, size)
    assert sorted(settle(cluster)) == sorted(f"w{index}-0" for index in range(120))
    cluster.node("no-gpus", gpus=0)
    assert len(settle(cluster)) == 5
    cluster.remove("r3-0", "r3-1")  # which also puts another namespace in front
    assert len(settle(cluster)) <= 10
    assert not settle(cluster)


def test_a_gang_far_back_is_told_what_stays_true(settle):
    cluster = full_cluster(12)
    for index in range(6):
        cluster.gang(f"huge{index}", 1, requests={GPU: "1", "cpu": "9"})
    settle(cluster)
    assert "20 short of nvidia.com/gpu. Place in the queue: 1." in cluster.message("w0")
    assert cluster.message("w9").endswith("Place in the queue: beyond 5.")
    assert "20 short of cpu. It would not fit" in cluster.message("huge5")
    assert "Some nodes are short of cpu. It would not fit" in cluster.message("huge0")


labels = st.dictionaries(st.sampled_from(["job", "app"]), st.sampled_from("xyz"))
selectors = st.builds(
    lambda key, operator, value, spaces: PodSelector(
        (Requirement(key, operator, (value,)),), spaces
    ),
    st.sampled_from(["job", "app"]),
    st.sampled_from(["In", "In", "NotIn", "Exists"]),
    st.sampled_from("xyz"),
    st.sampled_from([None, frozenset("m")]),
)
footprints = st.builds(
    Footprint,
    st.just({GPU: 1}),
    st.sampled_from("mn"),
    labels,
    st.lists(selectors, max_size=1).map(tuple),
)


@given(
    st.lists(st.builds(Booking, st.sampled_from("abc"), footprints), max_size=3),
    st.lists(footprints, min_size=8, max_size=8),
)
def test_gangs_of_one_shape_have_the_same_room(bookings, pods):
    ledger, shapes, rooms = ledger_of({name: {"gpus": 4} for name in "abc"}), Shapes(bookings), {}
    ledger.book(bookings)
    for each in pods:
        waiter = WaitingGang(name="g", demand=Demand(each, 1), size=2, min_size=2)
        room = Room(ledger, waiter).workers
        assert rooms.setdefault(shapes.of(waiter), room) == room
