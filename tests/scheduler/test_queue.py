from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Evict, Start, Wait
from paceline_scheduler.queue.ordering import Order, Policy
from tests.scheduler.build import GPU, gang_of, snapshot_of

NOW = 10_000
FOUR = {"a": {"gpus": 4}}
HOUR = 3600


def decide(nodes, *gangs, now=NOW, **policy):
    return Cycle(snapshot_of(nodes, gangs, now), Policy(**policy)).decide()


def names(decisions, kind):
    return [each.gang.name for each in decisions if isinstance(each, kind)]


def test_priority_comes_first_then_the_shortest_with_the_unknown_in_front():
    gangs = [
        gang_of("long", 1, left=HOUR),
        gang_of("short", 1, left=60),
        gang_of("unknown", 1),
        gang_of("urgent", 1, left=9 * HOUR, priority=1),
    ]
    assert names(decide(FOUR, *gangs), Start) == ["urgent", "unknown", "short", "long"]


def test_fifo_is_a_setting_and_age_wins_in_the_end():
    old, new = gang_of("old", 4, left=HOUR), gang_of("new", 4, left=60, queued_at=100)
    assert names(decide(FOUR, old, new), Start) == ["new"]
    assert names(decide(FOUR, old, new, order=Order.FIFO), Start) == ["old"]
    assert names(decide(FOUR, old, replace(new, queued_at=24 * HOUR)), Start) == ["old"]


def test_namespaces_share_fairly_however_many_gangs_each_submits():
    gangs = [gang_of(f"sweep{i}", 1, namespace="many", left=60) for i in range(9)]
    gangs += [gang_of(f"job{i}", 1, namespace="few", left=HOUR) for i in range(3)]
    started = [d.gang.namespace for d in decide(FOUR, *gangs) if isinstance(d, Start)]
    assert Counter(started) == {"many": 2, "few": 2}


def test_only_what_ends_in_time_is_backfilled_around_a_large_gang():
    holder = gang_of("holder", on="aa", left=HOUR)
    large = gang_of("large", 4, priority=1, may_preempt=False)
    small = [
        gang_of("unknown", 1),
        gang_of("long", 1, left=2 * HOUR),
        gang_of("quick", 1, left=600),
    ]
    decisions = decide(FOUR, holder, large, *small)
    assert names(decisions, Start) == ["quick"] and decisions[0].reserved


def test_a_gang_that_fits_nowhere_blocks_nobody():
    decisions = decide(FOUR, gang_of("huge", 5, priority=1), gang_of("small", 1))
    assert decisions[0].fits_nowhere and names(decisions, Start) == ["small"]


def test_preemption_counts_free_room_and_evicts_as_few_as_will_do():
    nodes = {"a": {"gpus": 4}, "b": {"gpus": 2}}
    running = [
        gang_of("x", on="a"),
        gang_of("y", on="a"),
        gang_of("pair", on="aa", unsaved_seconds=600),
    ]
    assert names(decide(nodes, *running, gang_of("urgent", 4, priority=1)), Evict) == ["pair"]


def test_the_least_unsaved_work_is_evicted():
    running = [
        gang_of(name, on="aa", unsaved_seconds=lost) for name, lost in [("x", HOUR), ("y", 5)]
    ]
    assert names(decide(FOUR, *running, gang_of("urgent", priority=1)), Evict) == ["y"]


@pytest.mark.parametrize("spared", [{"priority": 1}, {"protected": True}])
def test_nothing_is_evicted_unless_the_whole_gang_then_fits(spared):
    running = [gang_of("x", on="aa"), gang_of("y", on="aa", **spared)]
    assert not names(decide(FOUR, *running, gang_of("urgent", 3, priority=1)), Evict)


def test_room_that_is_being_cleared_is_kept_and_not_cleared_twice():
    running = [gang_of("x", on="aa", leaving=True), gang_of("y", on="a")]
    decisions = decide(FOUR, *running, gang_of("urgent", 3, priority=1), gang_of("other", 1))
    assert names(decisions, Wait) == ["urgent", "other"] and len(decisions) == 2


@pytest.mark.parametrize(
    ("fields", "yields"),
    [
        ({}, True),
        ({"resumable": False}, False),
        ({"namespace": "another"}, False),
        ({"released_at": NOW - 10}, False),
        ({"left": 1000}, False),
    ],
)
def test_only_a_much_longer_gang_that_resumes_yields(fields, yields):
    long = gang_of("long", on="aaaa", **{"left": 10 * HOUR, "resumable": True} | fields)
    assert bool(names(decide(FOUR, long, gang_of("short", left=600)), Evict)) == yields


@pytest.mark.parametrize(
    ("health", "fields", "moves"),
    [
        (0.5, {}, True),
        (0.9, {}, False),
        (0.5, {"resumable": False}, False),
        (0.5, {"left": 100}, False),
        (0.5, {"released_at": NOW - 100}, False),
        (1, {"size": 4, "min_size": 2}, True),
    ],
)
def test_a_gang_moves_or_grows_only_when_the_gain_clearly_beats_the_restart(health, fields, moves):
    nodes = {"a": {"gpus": 2, "gpu_health": health}, "b": {"gpus": 2}}
    gang = gang_of(on="aa", **{"left": HOUR, "resumable": True} | fields)
    assert bool(names(decide(nodes, gang), Evict)) == moves


def test_running_out_of_memory_on_the_only_model_is_no_reason_to_wait_for_ever():
    gang = gang_of(workload=Workload(too_small=frozenset({"V100"})))
    assert names(decide(FOUR, gang), Start) == ["g"]
    busy = [gang_of("holder", on="bb"), gang]
    assert names(decide(FOUR | {"b": {"gpus": 2, "model": "A100"}}, *busy), Wait) == ["g"]


def test_part_of_a_gang_is_completed_or_evicted():
    part = gang_of(on="aaa", unplanned=1, unbound_since=NOW - 100)
    assert decide(FOUR, part)[0].placement.nodes == ("a",)
    assert names(decide({"a": {"gpus": 3}}, part), Evict) == ["g"]


def test_deciding_leaves_the_snapshot_as_it_was():
    gangs = [gang_of("x", on="aa"), gang_of("fits", 1), gang_of("urgent", 4, priority=1)]
    snapshot = snapshot_of(FOUR, gangs, NOW)
    before = repr(snapshot)
    assert Cycle(snapshot, Policy()).decide() == Cycle(snapshot, Policy()).decide()
    assert repr(snapshot) == before


submissions = st.lists(
    st.fixed_dictionaries(
        {
            "size": st.integers(1, 7),
            "priority": st.integers(0, 1),
            "namespace": st.sampled_from("xy"),
            "left": st.sampled_from([None, 100, 10_000]),
            "resumable": st.booleans(),
            "apart": st.sampled_from([False, False, True]),
        }
    ),
    max_size=12,
)
UNEVEN = {"a": {"gpus": 4}, "b": {"gpus": 2}, "c": {"gpus": 2, "model": "A100"}}


def held(gang):
    return gang.bookings if isinstance(gang, RunningGang) else ()


def replay(arrivals, rounds):
    """Each round is 100 s. Yields the gangs after each cycle. A gang runs for four rounds."""
    gangs, ran = {}, Counter()
    for turn in range(rounds):
        now = turn * 100
        gangs |= {g.name: replace(g, queued_at=now) for g in arrivals(turn)}
        cycle = Cycle(snapshot_of(UNEVEN, gangs.values(), now), Policy())
        for decision in cycle.decide():
            gang = decision.gang
            if isinstance(decision, Start):
                gangs[gang.name] = gang.running(decision.placement.bookings(gang), now)
            elif isinstance(decision, Evict):
                gangs[gang.name] = gang.waiting()
        yield gangs, cycle.ledger
        ran.update(name for name, gang in gangs.items() if held(gang))
        gangs = {name: gang for name, gang in gangs.items() if ran[name] < 4}


@given(submissions)
def test_no_node_is_overbooked_no_gang_is_partial_and_all_that_fit_finish(submitted):
    made = [gang_of(f"g{i}", **fields) for i, fields in enumerate(submitted)]
    for gangs, ledger in replay(lambda turn: made[turn : turn + 1], 80):
        used = Counter(booking.node for gang in gangs.values() for booking in held(gang))
        assert all(count <= UNEVEN[node]["gpus"] for node, count in used.items())
        assert all(host.free[GPU] >= 0 for host in ledger.hosts.values())
        for gang in gangs.values():
            assert len(held(gang)) in (0, gang.size)
            if gang.demand.footprint.anti_affinity:
                assert len({booking.node for booking in held(gang)}) == len(held(gang))
    for gang in gangs.values():
        limit = (
            (3 if gang.mixes else 2)
            if gang.demand.footprint.anti_affinity
            else 8
            if gang.mixes
            else 6
        )
        assert gang.size > limit


@given(
    st.integers(2, 6),
    st.sampled_from([None, 400]),
    st.sampled_from([None, 100]),
    st.sampled_from("xy"),
)
def test_a_large_gang_does_not_starve_behind_an_endless_stream(size, left, small_left, namespace):
    def arrivals(turn):
        small = [gang_of(f"s{turn}-{i}", 1, left=small_left, namespace=namespace) for i in range(2)]
        return small + [gang_of("large", size, left=left, namespace="x")] * (turn == 5)

    assert any("large" in gangs and held(gangs["large"]) for gangs, _ in replay(arrivals, 150))
