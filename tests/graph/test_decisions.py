"""The pure parts: costs, assignment, the order of operators, the choice of lanes, and the cache."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.balance.rates import RateFit
from paceline.graph.balance.assignment import assign, regroup
from paceline.graph.balance.costs import GUESS, SnapshotSize, terms
from paceline.graph.overlap.cache import ENTRY_BYTES, MISSING, Cache
from paceline.graph.overlap.topology import Kind, Task, TaskTimes, schedule
from paceline.graph.overlap.trial import Trial

quick = settings(max_examples=40)
seeds = st.integers(0, 10_000).map(random.Random)
TRUE = (1e-3, 4e-6, 1e-8, 0.0, 1e-7, 3e-6)


def skewed(dice, count=40):
    edges = [int(dice.lognormvariate(8, 1.2)) for _ in range(count)]
    return [SnapshotSize(int(e**0.7 * dice.uniform(1, 5)), e) for e in edges]


def some_windows(dice, count, starts=37):
    return [tuple(range(s, s + 4)) for s in sorted(dice.sample(range(starts), count))]


def seconds(windows, sizes, rates):
    return [float(np.dot(row, rates)) for row in terms(windows, sizes, sharing=True)]


def finish(plan, windows, sizes, rates):
    return max(
        sum(seconds([windows[group] for group in own], sizes, own_rates))
        for own, own_rates in zip(plan, rates, strict=True)
    )


def slowed(*factors, rates=TRUE):
    return [[factor * rate for rate in rates] for factor in factors]


@quick
@given(seeds, st.integers(1, 30), st.lists(st.floats(0.2, 20), min_size=1, max_size=6))
def test_each_group_goes_to_one_worker(dice, count, factors):
    plan = assign(some_windows(dice, count), skewed(dice), slowed(*factors))
    assert len(plan) == len(factors)
    assert sorted(itertools.chain(*plan)) == list(range(count))


@settings(max_examples=15)
@given(seeds)
def test_a_plan_is_near_the_best_of_all(dice):
    windows, sizes, rates = some_windows(dice, 6, 14), skewed(dice), slowed(1, 2, 4)
    plans = (
        [[group for group, owner in enumerate(owners) if owner == worker] for worker in range(3)]
        for owners in itertools.product(range(3), repeat=6)
    )
    best = min(finish(plan, windows, sizes, rates) for plan in plans)
    assert finish(assign(windows, sizes, rates), windows, sizes, rates) <= 1.25 * best


def test_unequal_snapshots_and_devices_even_out():
    dice, rates = random.Random(0), slowed(1, 2, 4, rates=(*TRUE[3:], 0, 0, 0))
    for _ in range(20):
        windows, sizes = some_windows(dice, 24), skewed(dice)
        ideal = sum(seconds(windows, sizes, rates[0])) / 1.75
        assert finish(assign(windows, sizes, rates), windows, sizes, rates) <= 1.03 * ideal


def test_windows_that_share_work_stay_together():
    windows = [tuple(range(start, start + 4)) for start in range(12)]
    plan = assign(windows, [SnapshotSize(100, 10_000)] * 15, slowed(1, 1, 1))
    assert sorted(plan) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_a_lone_group_goes_to_the_fastest():
    assert assign([(0,)], [SnapshotSize(5, 5)], slowed(3, 1, 2)) == [[], [0], []]


def trained(model, dice, sizes, steps, factor=1.0, groups=4):
    """Feed noisy steps, and give the typical error on others."""
    for _ in range(steps):
        windows = some_windows(dice, groups)
        taken = [factor * s * dice.uniform(0.9, 1.1) for s in seconds(windows, sizes, TRUE)]
        model.observe(terms(windows, sizes, sharing=True), taken)
    others = [some_windows(dice, groups) for _ in range(8)]
    ratios = np.divide(*([seconds(o, sizes, r) for o in others] for r in (model.rates, TRUE)))
    return float(np.abs(ratios / factor - 1).mean())


@quick
@given(seeds)
def test_costs_are_learned_and_follow_a_slowdown(dice):
    model, sizes = RateFit(GUESS), skewed(dice)
    assert model.rates is None
    assert trained(model, dice, sizes, 20) < 0.12
    assert trained(model, dice, sizes, 8, factor=3) < 0.15
    trained(model, dice, sizes, 1, factor=150)  # A stall.
    assert trained(model, dice, sizes, 12, factor=3) < 0.15


def test_costs_are_learned_from_one_group_a_step():
    dice = random.Random(0)
    assert trained(RateFit(GUESS), dice, skewed(dice), 100, groups=1) < 0.2


@quick
@given(
    st.lists(st.tuples(st.integers(0, 10**7), st.integers(0, 10**9), st.floats(0, 1e4)), max_size=9)
)
def test_any_times_give_costs_that_can_be_planned_with(steps):
    model = RateFit(GUESS)
    for nodes, edges, taken in [(0, 0, 0.0), *steps]:
        rows = terms([(0,)], [SnapshotSize(nodes, edges)], sharing=bool(nodes % 2))
        model.observe(rows, [taken])
        assert all(0 <= rate < np.inf for rate in model.rates)
        assert model.rates[0] > 0
        assert 0 < model.work(rows) < np.inf


def test_a_worker_that_once_stalled_is_tried_again():
    model, windows, sizes = RateFit(GUESS), [(0,), (0,)], [SnapshotSize(10, 10)]
    rows = terms(windows[:1], sizes, sharing=True)
    model.observe(rows, [50 * np.dot(rows[0], GUESS)])
    assert assign(windows, sizes, [GUESS, model.rates])[1] == []
    for _ in range(150):
        model.rest()
    assert assign(windows, sizes, [GUESS, model.rates])[1]


@quick
@given(seeds, st.lists(st.integers(1, 6), min_size=1, max_size=6))
def test_regrouped_steps_hold_the_same_groups_sorted_by_cost(dice, lengths):
    costs = [dice.random() for _ in range(sum(lengths))]
    order = iter(dice.sample(range(len(costs)), len(costs)))
    batches = regroup([list(itertools.islice(order, length)) for length in lengths], costs)
    assert list(map(len, batches)) == lengths
    joined = itertools.chain(*sorted(batches, key=lambda batch: costs[batch[0]]))
    assert [costs[group] for group in joined] == sorted(costs)


@quick
@given(seeds)
def test_a_schedule_keeps_dependencies_lanes_and_the_bound_on_groups(dice):
    tasks = []
    for index in range(dice.randint(1, 50)):
        needs = tuple(dice.sample(range(index), min(index, dice.randint(0, 3))))
        beside = needs[0] if needs and dice.random() < 0.3 else None
        tasks.append(Task(dice.choice(list(Kind)), dice.random(), needs, index // 8, beside))
    ends, lanes, free = {}, {}, [0.0, 0.0]
    for index, lane, start in schedule(tasks):
        task = tasks[index]
        assert start >= max([free[lane], *(ends[need] for need in task.needs)])
        assert task.beside is None or lanes[task.beside] == lane
        assert all(n in ends for n, other in enumerate(tasks) if other.stage < task.stage - 1)
        free[lane] = ends[index] = start + task.seconds
        lanes[index] = lane
    assert sorted(ends) == list(range(len(tasks)))


def test_unlike_kinds_are_put_side_by_side():
    tasks = [Task(kind, 1.0, (), 0) for kind in [Kind.GRAPH] * 3 + [Kind.DENSE] * 3]
    slots = schedule(tasks)
    for start in (0, 1, 2):
        assert {tasks[slot.task].kind for slot in slots if slot.start == start} == set(Kind)


def test_the_longest_path_by_measured_times_starts_first():
    times = TaskTimes()
    times.observe("quick", 100, 1.0)
    times.observe("slow", 100, 4.0)
    tasks = [Task(Kind.DENSE, times.predict(sort, 200), (), 0) for sort in ["quick"] * 4 + ["slow"]]
    assert max(slot.start + tasks[slot.task].seconds for slot in schedule(tasks)) == 8


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize(("two", "chosen"), [(1.3, 1), (0.99, 1), (0.8, 2)])
def test_two_lanes_are_kept_only_while_they_are_faster(two, chosen, lag):
    trial, used = Trial(), []
    for step in range(200):
        used.append(1 + trial.next())
        if step >= lag:
            lanes = used[step - lag]
            trial.observe(lanes == 2, 1.0 if lanes == 1 else two if step < 100 else 2.0)
    assert set(used[:4]) == {1, 2}
    assert set(used[20:100]) == {chosen}
    assert set(used[140:]) == {1}


@quick
@given(
    st.integers(0, 9000), st.lists(st.tuples(st.integers(0, 9), st.integers(0, 900)), max_size=30)
)
def test_the_cache_keeps_its_bound(limit, entries):
    cache = Cache(limit)
    for key, length in entries:
        cache.put(key, {"view": torch.zeros(length)[:1]})
        held = [value["view"] for k in range(10) if (value := cache.get(k)) is not MISSING]
        size = sum(tensor.untyped_storage().nbytes() + ENTRY_BYTES for tensor in held)
        assert size == cache.bytes <= limit
        assert cache.get(key) is not MISSING or 4 * length + ENTRY_BYTES > limit


def test_the_cache_counts_sparse_results_and_drops_the_stalest():
    matrix = torch.eye(100).to_sparse_csr()
    cache = Cache(2 * (ENTRY_BYTES + 3000))
    cache.put("old", matrix)
    cache.put("stale", matrix)
    cache.get("old")
    cache.put("new", matrix)
    assert [cache.get(key) is MISSING for key in ("old", "stale", "new")] == [False, True, False]
