"""The pure decisions: who lends to whom, how a call is cut, and when lending rests."""

import random

import numpy as np
import pytest

from paceline.balance.loans import Gain, Loan, cut, loans_for
from paceline.balance.pacing import Pacing
from paceline.balance.shares import UNLIMITED, proportional
from paceline.hardware.cgroup import cpu_quota


def test_loans_turn_equal_batches_into_any_shares_and_no_rank_is_at_both_ends():
    dice = random.Random(0)
    for _ in range(300):
        ranks, rows = dice.randrange(2, 12), dice.randrange(1, 40)
        weights = [dice.random() ** 2 + 0.01 for _ in range(ranks)]
        shares = proportional(ranks * rows, weights, [UNLIMITED] * ranks)
        loans = loans_for(shares)
        assert Pacing(rows, [UNLIMITED] * ranks).rows(loans) == shares and len(loans) < ranks
        assert not {loan.lender for loan in loans} & {loan.borrower for loan in loans}


def test_a_cut_keeps_every_row_and_makes_no_piece_too_small():
    dice = random.Random(1)
    for _ in range(2000):
        least, keeps = dice.randrange(1, 3), dice.random() < 0.5
        rows, parts = dice.randrange(least, 20), [dice.random() / 2 for _ in range(2)]
        sizes = cut(rows, parts, least=least, keeps=keeps)
        assert sum(sizes) == rows and all(size == 0 or size >= least for size in sizes)
        assert sizes[0] or not keeps


def run(rows, costs, steps, limits=None):
    pacing, seen = Pacing(rows, limits or [UNLIMITED] * len(costs)), []
    for _ in range(steps):
        seen.append(computed := pacing.rows(loans := pacing.loans()))
        pacing.observe(loans, np.array(computed) * costs + 0.01, [UNLIMITED] * len(costs))
    return seen


def test_rows_follow_speed_within_each_ranks_limit():
    assert run(14, [1, 2, 4], 30)[-1] == (24, 12, 6)
    assert run(14, [1, 2, 4], 30, [16, UNLIMITED, UNLIMITED])[-1][0] == 16
    assert set(run(14, [1, 1, 1], 30)) == {(14, 14, 14)}


def test_a_rank_for_which_one_row_is_too_many_gets_none_but_is_timed_now_and_then():
    seen = run(1, [1, 5], 300)
    assert seen.count((2, 0)) > 270 and (1, 1) in seen[100:]
    assert set(run(1, [1, 1.8], 50)) == {(1, 1)}


def rests(lent_seconds):
    gain, resting = Gain(), []
    for step in range(300):
        loans = [] if step < 4 or gain.is_resting else [Loan(1, 0, 0.5)]
        gain.observe(loans, (lent_seconds if loans else 1.0) + 50 * (step % 5 == 0))
        resting.append(gain.is_resting)
    return resting


def test_lending_goes_on_while_it_pays_and_is_tried_ever_more_seldom_while_it_does_not():
    assert not any(rests(0.8))
    assert 0.8 < np.mean(losing := rests(1.2)) < 1 and not all(losing[100:])


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/pod/own", {"pod/cpu.max": "200000 100000", "pod/own/cpu.max": "max 100000"}, 2),
        (
            "2:cpu,cpuacct:/not/mounted\n1:memory:/",
            {"cpu/cpu.cfs_quota_us": "2000\n", "cpu/cpu.cfs_period_us": "10000\n"},
            0.2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10000"}, np.inf),
    ],
)
def test_a_quota_is_found_under_either_version_of_cgroups(tmp_path, membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores
