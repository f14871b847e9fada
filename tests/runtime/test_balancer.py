"""The shares and the speed model, on simulated ranks and on recorded stragglers."""

import csv
import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from paceline.balance.balancer import Balancer
from paceline.balance.shares import UNLIMITED, equalise, grain, proportional
from paceline.balance.speed import SpeedModel
from tests.support import public_data

quick = settings(derandomize=True, deadline=None, max_examples=150)
ranks = st.lists(
    st.tuples(st.floats(0, 5), st.floats(0.01, 10), st.integers(1, 80)), min_size=1, max_size=6
)


def simulate(batch, steps, seconds, *, size, room=None, **options):
    """Run a balancer. `seconds(step, shares)` gives the ranks' times. Returns each step's shares.

    As in training, times arrive one step late.
    """
    balancer = Balancer(batch, limits=options.pop("limits", [UNLIMITED] * size), **options)
    history = []
    for step in range(steps):
        history.append(balancer.shares)
        if step and history[-2] == balancer.shares:
            balancer.observe(seconds(step - 1, np.array(history[-2])), room=room)
    return history


def changes(history):
    return sum(a != b for a, b in itertools.pairwise(history))


def best_time(batch, fixed, per_sample):
    """The step time if samples could be cut as finely as one likes."""
    return (batch + (fixed / per_sample).sum()) / (1 / per_sample).sum()


@quick
@given(st.integers(1, 200), ranks, st.integers(1, 2), st.sampled_from([1, 2, 8]))
def test_shares_add_up_within_their_caps(batch, ranks, least, unit):
    fixed, per_sample, caps = zip(*ranks, strict=True)
    assume(sum(caps) >= batch)
    for shares in (
        equalise(batch, fixed, per_sample, caps, least=least, unit=unit),
        proportional(batch, per_sample, caps, least=least, unit=unit),
    ):
        assert sum(shares) == batch
        assert all(0 <= share <= cap for share, cap in zip(shares, caps, strict=True))
        if min(caps) >= batch >= least:
            assert all(share == 0 or share >= least for share in shares)


@quick
@given(st.integers(3, 14), ranks.map(lambda found: found[:3]))
def test_no_other_split_finishes_sooner(batch, ranks):
    fixed, per_sample, caps = map(np.array, zip(*ranks, strict=True))
    assume(caps.sum() >= batch)
    splits = itertools.product(*(range(1, min(cap, batch) + 1) for cap in caps))
    best = min((fixed + per_sample * split).max() for split in splits if sum(split) == batch)
    shares = equalise(batch, fixed.tolist(), per_sample.tolist(), caps.tolist())
    assert (fixed + per_sample * shares).max() == pytest.approx(best)


@quick
@given(st.integers(1, 3000), st.integers(1, 40))
def test_the_first_shares_are_even(batch, size):
    shares = Balancer(batch, limits=[UNLIMITED] * size).shares
    assert max(shares) - min(shares) <= 1


def test_a_batch_that_fits_nowhere_is_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"100 samples does not fit.*at most 90.*accumulation"):
        Balancer(100, limits=[30, 60])


def test_both_terms_of_the_line_are_learned():
    fixed, per_sample = np.array([0.05, 0.02]), np.array([0.001, 0.004])
    model = SpeedModel(2)
    for shares in [(64, 64)] * 8 + [(96, 32)] * 8:
        estimate = model.observe(shares, fixed + per_sample * shares)
    np.testing.assert_allclose(estimate.fixed, fixed)
    np.testing.assert_allclose(estimate.per_sample, per_sample)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("noise", [0.0, 0.05, 0.1])
@pytest.mark.parametrize("overhead", [0, 30], ids=["no fixed cost", "fixed cost"])
def test_it_settles_near_the_best_and_follows_a_slowdown_in_20_steps(seed, noise, overhead):
    random = np.random.default_rng(seed)
    usual = 1 / np.array([4.0, 3.0, 2.0, 1.5])
    slowed = usual * np.where(np.arange(4) == seed % 4, 2, 1)

    def cost(step):
        return slowed if 150 <= step < 300 else usual

    def seconds(step, shares):
        return cost(step) * (overhead + shares) * random.lognormal(0, noise, 4)

    history = simulate(512, 450, seconds, size=4)
    excess = [
        (cost(step) * (overhead + np.array(shares))).max()
        / best_time(512, overhead * cost(step), cost(step))
        for step, shares in enumerate(history)
    ]
    for start in (0, 150, 300):
        assert max(excess[start + 20 : start + 150]) < 1.12 + noise
        assert excess[start + 149] < 1.07 + noise / 4
    assert changes(history) <= 12
    assert all(share % grain(512, 4) == 0 for shares in history for share in shares)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("size", [4, 64])
@pytest.mark.parametrize("noise", [0.03, 0.1, 0.3])
def test_noise_and_hiccups_on_equal_ranks_are_not_chased(seed, size, noise):
    random = np.random.default_rng(seed)

    def seconds(step, shares):
        hiccup = np.where((np.arange(size) == step // 50 % size) & (step % 50 >= 47), 5, 1)
        return shares * hiccup * random.lognormal(0, noise, size)

    history = simulate(128 * size, 600, seconds, size=size)
    assert changes(history) <= (0 if noise < 0.1 else 6)
    assert np.mean([max(shares) for shares in history]) < 128 * (1 + noise / 3)


def test_a_load_that_comes_and_goes_reuses_the_same_few_shares():
    random = np.random.default_rng(0)

    def seconds(step, shares):
        return shares * np.array([1, 1, 1 + step // 100 % 2]) * random.lognormal(0, 0.04, 3)

    history = simulate(384, 2000, seconds, size=3)
    assert changes(history) >= 19
    assert len(set(history)) <= 6


def test_a_rank_held_back_by_its_memory_is_named():
    balancer = Balancer(96, limits=[UNLIMITED, 32, UNLIMITED])
    for _ in range(10):
        balancer.observe(np.array([1.0, 1.0, 9.0]) * balancer.shares, room=[32, 99, 99])
    assert balancer.short_of_memory == {0}


def test_a_fast_rank_grows_only_as_far_as_its_memory():
    def seconds(step, shares):
        return shares * np.array([1.0, 9.0, 9.0])

    assert simulate(96, 60, seconds, size=3, room=[50, 99, 99])[-1] == (50, 24, 22)
    assert simulate(96, 60, seconds, size=3, limits=[40, 99, 99])[-1] == (40, 28, 28)
    assert simulate(96, 60, seconds, size=3, room=[1, 1, 1])[-1] == (32, 32, 32)
    assert simulate(96, 60, seconds, size=3, follow_speed=False)[-1] == (32, 32, 32)


@pytest.mark.parametrize("costs_more", [True, False], ids=["by samples", "by a token budget"])
def test_batches_of_many_sizes_are_balanced_too(costs_more):
    random, cost = np.random.default_rng(0), np.array([1.0, 2.0, 4.0])
    balancer = Balancer(140, limits=[UNLIMITED] * 3)
    for size in random.integers(70, 270, 200).tolist():
        shares = balancer.cut(size)
        seconds = balancer.as_full_batch(shares, cost * shares / (1 if costs_more else size))
        if seconds is not None:
            balancer.observe(seconds)
    assert (cost * balancer.shares).max() < 80 * 1.06


def recorded(job):
    """Step times of ten workers, one row for each moment at which all ten were recorded."""
    path = public_data("stragglers") / f"job_{job}_norm.csv"
    moments = {}
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            moments.setdefault(row["time"], {})[int(row["worker"])] = float(row["batch_time_norm"])
    return np.array([[row[n] for n in range(10)] for row in moments.values() if len(row) == 10])


def replay(times):
    """Each row is a step, whose time on a worker is taken to grow in line with its share."""
    history = simulate(2560, len(times), lambda step, shares: times[step] * shares / 256, size=10)
    return history, (times * np.array(history) / 256).max(axis=1)


@pytest.mark.parametrize(("job", "saved"), [(1, 0.0), (2, 0.06)])
def test_recorded_stragglers_cost_less_and_cause_few_changes(job, saved):
    times = recorded(job)
    history, seconds = replay(times)
    assert 1 - seconds.sum() / times.max(axis=1).sum() >= saved
    assert changes(history) <= len(times) / 40


@pytest.mark.parametrize("job", [1, 2])
@pytest.mark.parametrize("worker", range(10))
def test_a_slowdown_among_recorded_stragglers_is_followed_in_20_steps(job, worker):
    times = recorded(job)
    times[100:, worker] *= 2
    _, seconds = replay(times)
    ideal = 10 / (1 / times).sum(axis=1)
    assert np.median((seconds / ideal)[120:130]) < 1.15
    assert np.median((seconds / ideal)[100:104]) > 1.5
