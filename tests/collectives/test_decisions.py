"""What the tuner makes of link rates and timings. All figures here are made up."""

import math
import random
from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.collectives.buckets import BucketTuner, smallest_bucket
from paceline.collectives.cost import CostModel
from paceline.collectives.executors import ThreadExecutor
from paceline.collectives.links import Links, fair_shares, pairings
from paceline.collectives.plan import ALGORITHMS, KIB, LIBRARY, MIB, Pin, Plan
from paceline.collectives.race import Drift, Race
from paceline.collectives.transports.base import Stopwatch
from paceline.collectives.tuner import Trials, Tuner
from paceline.hardware import devices
from tests.collectives.strategies import plans

examples = settings(max_examples=60, deadline=None, derandomize=True, database=None)
GBIT = 125e6


def links(size, rate, noise=0.0, overhead=5e-5):
    jitter = random.Random(size)
    pairs = combinations(range(size), 2)
    rates = {pair: rate(*pair) * GBIT * jitter.uniform(1 - noise, 1 + noise) for pair in pairs}
    return Links.measured(rates, range(size), 2e-4, overhead)


EVEN = links(4, lambda a, b: 1, noise=0.1)
SLOW = links(4, lambda a, b: 0.4 if b == 3 else 2, noise=0.1)
PAIRED = links(4, lambda a, b: 8 if a // 2 == b // 2 else 0.5, noise=0.1)


def shortlist(measured, nbytes, operation="all_reduce", **flags):
    flags = {"blocking": True, "nonblocking": True, **flags}
    return CostModel(measured, operation, nbytes).shortlist(**flags)


def test_noise_on_even_links_gives_no_layout():
    assert not any(plan.shares or plan.groups or plan.order for plan in shortlist(EVEN, 25 * MIB))


def test_library_variants_do_not_crowd_out_the_ring():
    found = {plan.algorithm for plan in shortlist(EVEN, 25 * MIB)}
    assert found >= {"library", "nonblocking", "segmented", "ring"}


def test_a_slow_rank_gets_no_shard_and_one_challenger_hedges():
    _, *challengers = shortlist(SLOW, 25 * MIB)
    assert (100, 100, 100, 0) in [plan.shares for plan in challengers]
    assert sum(not (plan.shares or plan.groups) for plan in challengers) == 1


def test_ranks_that_share_a_node_are_found():
    assert PAIRED.groupings == [((0, 1), (2, 3))]
    assert "node-local" in [plan.algorithm for plan in shortlist(PAIRED, 25 * MIB)]


def test_nodes_and_racks_are_both_found():
    nested = links(8, lambda a, b: 50 if a // 2 == b // 2 else 5 if a // 4 == b // 4 else 0.5)
    assert [len(groups) for groups in nested.groupings] == [4, 2]


def test_tiny_tensors_are_not_segmented():
    assert not any(plan.segment_bytes for plan in shortlist(EVEN, 4 * KIB))


@pytest.mark.parametrize("algorithm", ["ring", "halving", "weighted"])
def test_dearer_messages_mean_larger_segments(algorithm):
    def segment(overhead):
        model = CostModel(links(4, lambda a, b: 1, overhead=overhead), "all_reduce", 25 * MIB)
        return next(p.segment_bytes for p in model.best_of_each() if p.algorithm == algorithm)

    assert segment(5e-4) >= 4 * segment(5e-6)


def test_a_call_that_spins_can_be_left_out():
    found = shortlist(EVEN, MIB, blocking=False)
    assert found[0].algorithm == "nonblocking"
    assert LIBRARY not in found


@pytest.mark.parametrize(
    ("measured", "nbytes", "progresses_in_background", "background", "races"),
    [
        (EVEN, 4 * MIB, True, True, False),
        (EVEN, 4 * MIB, True, False, True),
        (EVEN, 4 * MIB, False, True, True),
        (SLOW, 4 * MIB, True, True, True),
        (PAIRED, 4 * MIB, True, True, True),
        (links(32, lambda a, b: 10), MIB, True, True, True),
    ],
    ids=["even", "no backward pass", "mpi", "a slow link", "two nodes", "a long ring"],
)
def test_gloos_gradients_race_only_where_a_ring_can_be_beaten(
    measured, nbytes, progresses_in_background, background, races
):
    transport = SimpleNamespace(
        **dict.fromkeys(("is_stream_ordered", "busy_waits", "nonblocking_differs"), False),
        rank=0,
        size=measured.size,
        eager_bytes=0,
        progresses_in_background=progresses_in_background,
        barrier=lambda: None,
        stopwatch=lambda **_: Stopwatch(devices.HOST),
        start_gather=lambda row: lambda: [row],
    )
    tuner, performed = Tuner(transport), []
    tuner._watcher.links = measured
    for _ in range(4):
        tuner.run("all_reduce", nbytes, 0, background, performed.append)
    assert (set(performed) != {LIBRARY}) == races


def test_a_segment_size_whose_messages_are_eager_is_tried():
    near = CostModel(EVEN, "all_reduce", 25 * MIB).neighbours(Plan("ring", MIB, 2), 60 * KIB)
    assert Plan("ring", 240 * KIB, 2) in near


@pytest.mark.parametrize(
    ("measured", "plan", "buffers"),
    [
        (SLOW, Plan("ring", 256 * KIB, 2), 1.5),
        (SLOW, Plan("weighted", 256 * KIB, 2, shares=(1, 1, 1, 0)), 1),
    ],
)
def test_the_model_is_close_to_the_slowest_links_load(measured, plan, buffers):
    wire = buffers * 100 * MIB / min(measured.ports)
    assert wire <= CostModel(measured, "all_reduce", 100 * MIB).seconds(plan) < 1.1 * wire


@examples
@given(st.data(), st.integers(2, 9), st.sampled_from(list(ALGORITHMS)), st.integers(0, 31))
def test_any_links_give_a_short_list_of_valid_plans(data, size, operation, bits):
    measured = links(size, lambda a, b: data.draw(st.sampled_from([0.1, 1, 1.5, 10, 100])))
    model = CostModel(measured, operation, 1 << bits, src=size - 1)
    found = model.shortlist(blocking=True, nonblocking=True)
    assert found[0] == LIBRARY
    assert len(set(found)) == len(found) <= 7
    near = [other for plan in found for other in model.neighbours(plan, 60 * KIB)]
    for plan in found + near:
        plan.check(size)
        assert model.scratch_bytes(plan) <= max(1 << bits, 4 * MIB)


@examples
@given(st.lists(st.floats(1, 100), min_size=3, max_size=8), st.data())
def test_no_other_shares_finish_sooner(rates, data):
    def seconds(shares):
        loads = (1 + (len(rates) - 2) * share / sum(shares) for share in shares)
        return max(load / rate for load, rate in zip(loads, rates, strict=True))

    others = st.lists(st.integers(0, 9), min_size=len(rates), max_size=len(rates)).filter(any)
    assert seconds(fair_shares(rates)) <= 1.03 * seconds(data.draw(others))


@examples
@given(st.permutations(range(8)))
def test_a_ring_crosses_between_two_nodes_only_twice(place):
    order = links(8, lambda a, b: 10 if place[a] // 4 == place[b] // 4 else 1).ring
    assert sorted(order) == list(range(8))
    assert sum(place[a] // 4 != place[b] // 4 for a, b in pairwise([*order, order[0]])) == 2


@pytest.mark.parametrize("bad", list(combinations(range(5), 2)))
def test_a_ring_avoids_one_bad_link(bad):
    order = links(5, lambda *pair: 0.1 if pair == bad else 1).ring
    assert set(bad) not in [set(edge) for edge in pairwise([*order, order[0]])]


@pytest.mark.parametrize("size", range(2, 17))
def test_all_pairs_meet_once_and_no_rank_twice_in_a_round(size):
    rounds = pairings(size, 15)
    assert sorted(pair for pairs in rounds for pair in pairs) == list(combinations(range(size), 2))
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)


def test_pairs_left_out_of_a_large_probe_are_inferred():
    def rate(a, b):
        return 100.0 if a // 8 == b // 8 else 1.0 if b >= 32 else 4.0

    rates = {pair: rate(*pair) for pairs in pairings(40, 15) for pair in pairs}
    inferred = Links.measured(rates, [rank // 8 for rank in range(40)], 1e-4, 1e-4)
    assert all(inferred.rates[a][b] == rate(a, b) for a, b in combinations(range(40), 2))


def test_only_a_real_change_of_links_counts():
    assert not EVEN.differs_from(links(4, lambda a, b: 1.1))
    assert EVEN.differs_from(links(4, lambda a, b: 0.5 if b == 3 else 1))


def race(seconds, noise=0.0, seed=0, patient=False):
    jitter, found, trials = random.Random(seed), Race(list(seconds), patient=patient), []
    while not found.finished:
        trials += found.lineup
        found.score([seconds[name] * jitter.uniform(1, 1 + noise) for name in found.lineup])
    return found.leader, trials


@pytest.mark.parametrize("scale", [1e-4, 1e-2, 0.3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_the_faster_plan_wins_and_the_library_keeps_a_tie(scale, seed):
    assert race({"library": scale, "a": 0.75 * scale, "b": 2 * scale}, 0.2, seed)[0] == "a"
    assert race({"library": scale, "a": 0.995 * scale}, 0.02, seed)[0] == "library"


def test_a_hopeless_plan_is_tried_once():
    assert race({"library": 0.3, "a": 0.3, "b": 0.9})[1].count("b") == 1


@pytest.mark.parametrize("scale", [0.06, 1.0])
def test_a_patient_race_seldom_takes_noise_for_a_gain_and_still_finds_a_real_one(scale):
    def upsets(challenger, patient):
        seconds = {"whole": scale, "small": challenger * scale}
        return sum(race(seconds, 0.6, seed, patient)[0] == "small" for seed in range(200))

    assert upsets(1.08, patient=True) < 10 < 20 < upsets(1.08, patient=False)
    assert upsets(0.7, patient=True) > 190


def test_a_patient_race_outlasts_a_change_of_shares_in_its_first_round():
    found = Race(["whole", "small"], patient=True)
    found.score([2.0, 1.1])
    while not found.finished:
        found.score([{"whole": 1.0, "small": 1.1}[name] for name in found.lineup])
    assert found.leader == "whole"


def test_one_hiccup_does_not_drop_a_short_call():
    found = Race(["library", "a"])
    found.score([0.002, 0.1])
    while not found.finished:
        found.score([{"library": 0.002, "a": 0.001}[name] for name in found.lineup])
    assert found.leader == "a"


def test_a_round_is_scored_only_once_every_rank_can_read_its_timings():
    class Peers:
        rank, late = 0, math.nan

        def start_gather(self, row):
            return lambda: [row, [1.0, self.late]]

    peers = Peers()
    trials = Trials(peers, Race(["library", "a"]), max)
    for _ in range(2):
        trials.record(Stopwatch(devices.HOST).stop())
        trials.settle()
    assert (trials.up_next(), trials.race.leader) == (None, "library")
    peers.late = 0.5
    trials.settle()
    assert trials.race.leader == "a"


@pytest.mark.parametrize(
    ("times", "alarms"),
    [
        ([1, 1.1, 0.9, 1.2, 1], []),
        ([1, 5, 1, 5, 1, 0.2, 5], []),
        ([1, 1, 2, 2, 2, 2], [3]),
        ([1, 0.5, 0.5], [2]),
        ([1, 2, 2, 1, 1, 1, 1], [2, 6]),
    ],
)
def test_only_a_lasting_change_of_time_raises_an_alarm(times, alarms):
    drift = Drift()
    assert [index for index, seconds in enumerate(times) if drift.changed(seconds)] == alarms


def test_a_link_that_changed_during_tuning_raises_an_alarm():
    assert Drift(predicted=0.3).changed(1.0)
    assert not Drift(predicted=0.3).changed(0.4)
    assert not Drift(predicted=0.001).changed(0.01)


@examples
@given(st.data(), st.sampled_from(ALGORITHMS["all_reduce"]), st.integers(1, 7), st.integers(0, 30))
def test_a_logged_plan_reads_back_the_same(data, algorithm, size, bits):
    plan = data.draw(plans(algorithm, size, 1 << bits))
    pin = Pin.parse(f"{plan} bucket=4MiB", size)
    assert (str(pin.plan), pin.bucket_bytes) == (str(plan), 4 * MIB)
    assert pin.plan == plan or not plan.segment_bytes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rign", "one of library"),
        ("ring segment=1MB", "'1MB' is not a size"),
        ("ring depth=0", "at least 1"),
        ("ring depth=-1", "whole number"),
        ("ring speed=9", "'speed' is not one of"),
        ("ring order=0,1,1", "each of the 3 ranks"),
        ("weighted shares=1,1", "3 numbers"),
        ("weighted shares=0,0,0", "not all zero"),
        ("node-local", "needs groups"),
        ("node-local groups=0/1", "each of the 3 ranks"),
    ],
)
def test_a_bad_pin_names_its_fault(text, cause):
    with pytest.raises(ValueError, match=cause):
        Pin.parse(text, 3)


@pytest.mark.parametrize(
    "in_a_row", [(1, 1, 5, 5, 5, 5, 5, 5), (1, 5, 1, 5, 1, 5, 5, 1)], ids=["burst", "running ahead"]
)
def test_after_a_run_up_a_plan_that_is_quick_only_for_some_calls_loses(in_a_row):
    alone = SimpleNamespace(rank=0, start_gather=lambda row: lambda: [list(row)])

    def winner(run_up):
        trials, earlier = Trials(alone, Race(["library", "greedy"]), min, run_up), 0
        while plan := trials.up_next():
            seconds = 2 if plan == "library" else in_a_row[earlier % len(in_a_row)]
            earlier = 0 if plan == "library" else earlier + 1
            trials.record(SimpleNamespace(cost=lambda seconds=seconds: seconds / 1000))
            trials.settle()
        return trials.race.leader

    assert (winner(0), winner(4)) == ("greedy", "library")


@pytest.mark.parametrize(("gradient", "kept"), [(700 * KIB, 2 * MIB), (25 * MIB, MIB)])
def test_where_bucket_sizes_tie_a_small_model_makes_one_call(gradient, kept):
    step = SimpleNamespace(stop=lambda: step, cost=lambda: 0.1)
    alone = SimpleNamespace(
        rank=0,
        size=2,
        is_stream_ordered=False,
        stopwatch=lambda: step,
        start_gather=lambda r: lambda: [r],
    )
    tuner = Tuner(alone)
    tuner.survey_links = lambda: None
    comm = SimpleNamespace(transport=alone, tuner=tuner, pin=None, executor=ThreadExecutor())
    buckets = BucketTuner(comm, smallest_bucket(gradient), gradient, adjoining=True)
    assert any(buckets.end_step() for _ in range(30))
    assert buckets.size == kept
