"""Plans for samples of unequal length, and the rates that they rest on."""

import itertools
import random

import numpy as np
import pytest

from paceline.balance.assignment import Budget, Rates, Size, assign, assign_runs, cut, rounded
from paceline.balance.costs import Costs
from paceline.balance.loans import cut_by_cost

CPU = Rates(piece=40, row=1, token=1, square=1 / 2500)


def slowed(speed, rates=CPU):
    return Rates(*(rate / speed for rate in rates))


def lengths(dice, count):
    return [min(2 + round(dice.lognormvariate(4.85, 0.75)), 1024) for _ in range(count)]


@pytest.mark.parametrize("seed", range(200))
def test_each_sample_is_dealt_once_within_every_budget_and_no_rank_idles(seed):
    dice = random.Random(seed)
    widths, ranks = lengths(dice, dice.randint(1, 90)), dice.randint(1, 9)
    kind = CPU._replace(piece=dice.choice([1, 40, 5000]), step=dice.choice([0, 300]))
    rates = [slowed(dice.uniform(0.05, 1), kind) for _ in range(ranks)]
    budgets = [Budget(dice.choice([300, 4000, 10**6]), dice.choice([1, 7, 99])) for _ in rates]
    runs = assign_runs(widths, rates, budgets, passes := dice.randint(1, 3))
    assert not runs or max(map(len, runs.pieces)) <= passes
    for plan in filter(None, [assign(widths, rates, budgets), runs]):
        pieces = [*itertools.chain(*plan.pieces)]
        assert sorted(place for piece in pieces for place in piece.places) == [*range(len(widths))]
        assert all(piece.width == max(widths[n] for n in piece.places) for piece in pieces)
        for own, budget, rate, seconds in zip(
            plan.pieces, budgets, rates, plan.seconds, strict=True
        ):
            assert all(len(piece.places) <= budget.rows_of(piece.width) for piece in own)
            assert seconds == pytest.approx(rate.step + sum(rate.of_piece(*p.size) for p in own))
        assert all(plan.shares) or len(widths) < ranks * (passes if plan is runs else 1)


@pytest.mark.parametrize("speeds", [[1], [1, 1, 1], [1, 0.5, 0.25], [1, 0.3] * 16])
def test_ranks_finish_near_the_time_of_work_with_no_padding(speeds):
    dice, over = random.Random(0), []
    for _ in range(20):
        widths = lengths(dice, 16 * len(speeds))
        plan = assign(widths, [*map(slowed, speeds)], [Budget()] * len(speeds))
        over.append(max(plan.seconds) * sum(speeds) / sum(map(CPU.of_row, widths)))
    assert np.mean(over) < 1.2


def test_a_costly_piece_makes_pieces_few_and_one_length_is_not_cut():
    widths = sorted(lengths(random.Random(0), 48))
    assert len(cut(widths, CPU._replace(piece=10**5))) == 1 < 6 < len(cut(widths, CPU))
    assert cut([64] * 48, CPU) == [48] and sum(cut(widths, CPU)) == 48


def test_widths_are_few_and_hold_their_samples():
    widths = [rounded(length, 8000) for length in range(1, 8001)]
    assert len(set(widths)) < 120 and widths[-1] == 8000
    assert all(n <= width <= max(n + 7, 1.07 * n) for n, width in enumerate(widths, start=1))


def test_a_loan_is_a_part_of_the_cost():
    assert cut_by_cost([2, 4], [1, 1, 1, 1, 2, 6]) == [4, 2]
    assert cut_by_cost([0, 3, 3], [5] * 6) == [0, 3, 3]


def learned(truths, scale_of=lambda step: 1):
    """Each rank's speeds as it trains, on times with 5% of noise."""
    dice, ranks, speeds = random.Random(0), [Costs(len(truths)) for _ in truths], []
    for step in range(40):
        widths = [width * scale_of(step) for width in lengths(dice, 48)]
        rates, *_ = [costs.rates(widths) for costs in ranks]
        plan, figures = assign(widths, rates, [Budget()] * len(truths)), []
        for costs, truth, own in zip(ranks, truths, plan.pieces, strict=True):
            timed = [(p.size, truth.of_piece(*p.size) * dice.gauss(1e-4, 5e-6)) for p in own]
            figures.append(costs.learn(timed, sum(seconds for _, seconds in timed)))
        for costs in ranks:
            costs.hear(np.array(figures))
        speeds.append(ranks[0].speeds)
    return ranks[0].rates([1]), speeds


def test_each_rank_learns_the_cost_of_a_piece_and_of_attention():
    truths = [Rates(600, 0, 0.5, 1 / 500), slowed(0.25)]
    for rates, truth in zip(learned(truths)[0], truths, strict=True):
        for size in Size(1, 40), Size(8, 100), Size(2, 400):
            assert rates.of_piece(*size) == pytest.approx(1e-4 * truth.of_piece(*size), rel=0.25)


def test_a_batch_of_long_samples_makes_no_rank_look_slow():
    _, speeds = learned([CPU] * 3, lambda step: 3 if step == 30 else 1)
    assert np.allclose(speeds[30:32], speeds[29], rtol=0.15)


def test_a_rank_whose_time_does_not_grow_with_its_rows_still_gets_a_plan():
    costs, widths = Costs(2), [64] * 8
    costs.rates(widths)
    costs.hear(np.array([[0.5, 0, 0, 0, 0, 4, 256], [0.1, 0.01, 0.001, 0, 0, 4, 256]]))
    plan = assign(widths, costs.rates(widths), [Budget(512, 8)] * 2)
    assert plan.tokens == 8 * 64
