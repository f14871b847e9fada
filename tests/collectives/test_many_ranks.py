"""Choosing plans never lists all ranks' moves, and still gives what listing them would."""

import json
import random
import tracemalloc
from dataclasses import asdict, replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.collectives import schedules
from paceline.collectives.cost import CostModel
from paceline.collectives.links import Links, pairings
from paceline.collectives.plan import ALGORITHMS, KIB, LIBRARY_ALGORITHMS, MIB, STRIPED, Plan
from paceline.collectives.program import compile_program
from tests.collectives import oracle
from tests.collectives.strategies import plans

CALLS = [(operation, name) for operation, names in ALGORITHMS.items() for name in names]
OURS = [name for _, name in CALLS if name not in LIBRARY_ALGORITHMS]
examples = settings(max_examples=25)


@st.composite
def measurements(draw, most=13):
    """Noisy rates of nodes in racks, with slow ranks and bad pairs, of which some are measured."""
    size, chance = draw(st.integers(2, most)), random.Random(draw(st.integers(0, 999)))
    hosts = [[chance.randrange(draw(st.sampled_from([2, 5, 99])))] for _ in range(size)]
    ports = [chance.choice([1, 1, 1, 0.7, 0.1]) for _ in range(size)]
    noise = draw(st.sampled_from([0, 0.1, 0.5, 2]))

    def rate(a, b):
        path = 50 if hosts[a] == hosts[b] else 5 if hosts[a][0] % 2 == hosts[b][0] % 2 else 1
        return 1e8 * path * min(ports[a], ports[b]) * chance.lognormvariate(0, noise)

    rounds = pairings(size, draw(st.sampled_from([3, 15])))
    return {pair: rate(*pair) for pairs in rounds for pair in pairs}, hosts


def clusters():
    overheads = st.sampled_from([0, 1e-6, 1e-4])
    return st.builds(lambda m, o: Links.measured(*m, 1e-5, o), measurements(), overheads)


@settings(max_examples=60)
@given(measurements(most=24))
def test_links_are_read_as_pair_by_pair(measurement):
    links = Links.measured(*measurement, 1e-5, 1e-5)
    rates = oracle.inferred(*measurement)
    assert links.rates == rates
    assert links.groupings == oracle.groupings(rates)
    assert links.ring == oracle.ring_order(rates)
    for groups, uplinks in zip(links.groupings, links.uplinks, strict=True):
        assert list(uplinks.rates) == [oracle.uplink(rates, group) for group in groups]


@pytest.mark.parametrize("pair", list(combinations(range(4), 2)))
@pytest.mark.parametrize(("factor", "differs"), [(0.7, True), (0.8, False), (1.4, True)])
def test_a_change_of_any_one_pair_is_seen(pair, factor, differs):
    even = Links.assumed(4)
    rates = tuple(
        tuple(rate * (factor if {a, b} == set(pair) else 1) for b, rate in enumerate(row))
        for a, row in enumerate(even.rates)
    )
    assert replace(even, rates=rates).differs_from(even) is differs


def test_links_can_be_logged_and_stored():
    links = Links.measured({(0, 1): 1e9, (0, 2): 125e6, (1, 2): 125e6}, "abc", 2e-5, 3e-5)
    assert str(links).startswith("best Mbit/s by rank 8000 8000 1000, slowest pair 1000 Mbit/s")
    assert json.loads(json.dumps(asdict(links)))["rates"][2] == [125e6, 125e6, 0]


@pytest.mark.parametrize("algorithm", OURS)
@examples
@given(st.data(), st.integers(1, 13), st.sampled_from([1, 5, 97, 1 << 40]))
def test_a_ranks_moves_are_its_part_of_all_moves(algorithm, data, size, length):
    plan, src = data.draw(plans(algorithm, size, length)), data.draw(st.integers(0, size - 1))
    schedule = schedules.build(plan, size, length, src)
    everything = oracle.stages(plan, size, length, src)
    for rank in range(size):
        found = [stage for phase in schedule for stage in phase.moves(rank)]
        assert [[move for move in stage if move.start < move.stop] for stage in found] == [
            [move for move in stage if move.start < move.stop and rank in (move.src, move.dst)]
            for stage in everything
        ]


@pytest.mark.parametrize("algorithm", [name for name in OURS if name not in STRIPED])
@examples
@given(st.data(), st.integers(1, 9), st.integers(1, 60))
def test_a_program_is_its_events_in_order_of_time(algorithm, data, size, length):
    plan, rank = data.draw(plans(algorithm, size, length)), data.draw(st.integers(0, size - 1))
    found = compile_program(plan, rank, size, (length,), 1, 0, False)
    assert found == oracle.overlapped_program(plan, rank, size, length)


@pytest.mark.parametrize(("operation", "algorithm"), CALLS)
@examples
@given(st.data(), clusters())
def test_a_prediction_is_that_of_playing_every_move(operation, algorithm, data, links):
    model = CostModel(links, operation, 25 * MIB, data.draw(st.integers(0, links.size - 1)))
    plan = data.draw(plans(algorithm, links.size, model.nbytes))
    assert (model.seconds(plan), model.scratch_bytes(plan)) == pytest.approx(
        oracle.prediction(model, plan), rel=1e-9
    )


@examples
@given(clusters(), st.sampled_from(list(ALGORITHMS)), st.sampled_from([KIB, MIB, 25 * MIB]))
def test_no_segment_size_is_predicted_better_than_the_chosen(links, operation, nbytes):
    model = CostModel(links, operation, nbytes)
    sizes = [64 * KIB << shift for shift in range(11) if 64 * KIB << shift < nbytes]
    for best in model.best_of_each():
        if best.algorithm not in LIBRARY_ALGORITHMS:
            options = [replace(best, segment_bytes=0, depth=1)]
            options += [replace(best, segment_bytes=size, depth=2) for size in sizes]
            fitting = [p for p in options if model.scratch_bytes(p) <= max(nbytes, 4 * MIB)]
            assert best == min(fitting or options, key=model.seconds)


@pytest.mark.parametrize(
    ("per_host", "rate"),
    [
        pytest.param(8, lambda a, b: 1e11 if a // 8 == b // 8 else 1e10, id="nodes"),
        # One large group and 256 of one rank: node-local then has 17 million moves a stage.
        pytest.param(1, lambda a, b: 1e10 if b < 256 else 1e9, id="half slow"),
    ],
)
def test_512_ranks_weigh_every_algorithm_in_little_memory(per_host, rate):
    rates = {pair: rate(*pair) for pairs in pairings(512, 15) for pair in pairs}
    tracemalloc.start()
    try:
        links = Links.measured(rates, [rank // per_host for rank in range(512)], 2e-5, 2e-5)
        weighed = CostModel(links, "all_reduce", 25 * MIB).best_of_each()
        for plan in weighed:
            if plan.algorithm not in LIBRARY_ALGORITHMS and per_host > 1:
                compile_program(
                    Plan(plan.algorithm, groups=plan.groups), 3, 512, (MIB,), 4, 0, True
                )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert {plan.algorithm for plan in weighed} >= set(ALGORITHMS["all_reduce"]) - {"weighted-ring"}
    assert peak < 64 * MIB
