"""Training gives the losses and rows of one process with a plain sparse embedding."""

from dataclasses import replace

import pytest
import torch

import paceline
from tests.embedding.scripts import (
    OPTIMISERS,
    Case,
    Run,
    assert_as_one_process,
    each_id,
    fit,
    loader_of,
    usual,
)
from tests.support import public_data

EARLY = Case("SparseAdam", table={"exchange": "early", "cache_rows": 80})
"""Some updates are still under way when the optimiser's step returns."""


def check(ranks, size, case, script=usual):
    assert_as_one_process(ranks, case, ranks(size).run(fit, case, script), script)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_with_a_cache_of_just_one_batch(ranks, size, optimiser):
    check(ranks, size, Case(optimiser, tight=True))


@pytest.mark.parametrize(("size", "optimiser"), list(enumerate(OPTIMISERS, 1)))
def test_on_criteo(ranks, size, optimiser):
    log = public_data("ctr/criteo_sample.csv")
    case = Case(optimiser, log, batch=256, epochs=1, tight=True, dtype=torch.float32)
    check(ranks, size, case)


CASES = {
    "alltoall": Case(table={"exchange": "alltoall"}),
    "allreduce": Case("SparseAdam", table={"exchange": "allreduce"}),
    "early": Case("SparseAdam", table={"exchange": "early"}),
    "early, while evicting": Case(table={"exchange": "early", "cache_rows": 40}),
    "no look-ahead": Case(ahead=False, tight=True),
    "all on disk": Case("SparseAdam", tight=True, table={"memory_bytes": 0}),
    "partly on disk": Case(tight=True, table={"memory_bytes": 2000}),
    "float32": Case(dtype=torch.float32),
    "summed bags": Case("SparseAdam", bag="sum", tight=True),
    "averaged bags": Case("SGD", bag="mean", ahead=False),
    "accumulation": Case("SparseAdam", accumulate=2, tight=True),
    "accumulation, early": Case(accumulate=3, table={"exchange": "early"}),
    "a stream": Case(stream=True, tight=True),
    "loader workers": Case(loader={"num_workers": 1, "multiprocessing_context": "fork"}),
}


@pytest.mark.parametrize("name", CASES)
def test_on_three_ranks_with_shares_that_keep_changing(ranks, name):
    check(ranks, 3, CASES[name])


def rows_owned(case):
    usual(run := Run(case))
    return [counts.rows for counts in run.model.table.sharded.counts]


@pytest.mark.parametrize("name", ["allreduce", "early, while evicting", "accumulation", "a stream"])
def test_on_ranks_that_own_rows_by_their_speed(ranks, name):
    assert_as_one_process(ranks, CASES[name], ranks(3, 4).run(fit, CASES[name], usual))
    slow, medium, fast = ranks(3, 4).run(rows_owned, CASES[name])[0]
    assert 4 * slow < 2 * medium < 2 * fast


def evaluate_in_mid_epoch(run):
    held_out = loader_of(replace(run.case, stream=True))
    for _ in run.epochs():
        for number, batch in enumerate(run.loader):
            if number == 2:
                with torch.no_grad():
                    parts = held_out if run.plain else paceline.split(held_out)
                    total = sum(run.loss(*part) * len(part[1]) for part in parts)
                run.losses.append(float(total if run.plain else paceline.all_reduce(total)))
            run.train_on(*batch)


def evaluate_after_each_step(run):
    for _ in run.epochs():
        for batch in run.loader:
            run.train_on(*batch)
            run.losses.append(float(run.all_rows().sum()))


def skip_batches(run):
    for _ in run.epochs():
        for number, batch in enumerate(run.loader):
            if number % 3 == 1:
                run.loss(*batch)
            elif number != 2:
                run.train_on(*batch)


def leave_early(run):
    for _ in run.epochs():
        next(iter(run.loader))
        for after_its_step in (True, False):
            for number, batch in enumerate(run.loader):
                if number < 2 or after_its_step:
                    run.train_on(*batch)
                if number == 2:
                    break


def step_twice(run):
    for _ in run.epochs():
        for batch in run.loader:
            run.train_on(*batch)
            run.train_on(*batch)


def train_on_other_ids_too(run):
    """The second step changes rows that later batches have already been sent."""
    ids = each_id(run.case)
    for _ in run.epochs():
        for batch in run.loader:
            run.train_on(*batch)
            run.train_on(ids, torch.ones(len(ids)))


def look_up_twice(run):
    for _ in run.epochs():
        for ids, labels in run.loader:
            run.dense.zero_grad()
            run.rows.zero_grad()
            (run.loss(ids, labels) + run.table(ids.flip(0)).square().mean()).backward()
            run.step()


def scale_the_loss(run):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for _ in run.epochs():
        for number, batch in enumerate(run.loader):
            run.dense.zero_grad()
            run.rows.zero_grad()
            overflows = number == 1 and (run.plain or paceline.init().rank == 0)
            scaler.scale(run.loss(*batch) * (torch.inf if overflows else 1)).backward()
            scaler.step(run.dense)
            scaler.step(run.rows)
            scaler.update()


@pytest.mark.parametrize(
    ("script", "case"),
    [
        (evaluate_in_mid_epoch, Case(tight=True)),
        (evaluate_in_mid_epoch, EARLY),
        (evaluate_after_each_step, EARLY),
        (skip_batches, EARLY),
        (leave_early, replace(EARLY, stream=True)),
        (skip_batches, Case("SparseAdam", tight=True)),
        (skip_batches, Case("SparseAdam", tight=True, ahead=False)),
        (leave_early, Case("SparseAdam", tight=True, stream=True)),
        (step_twice, Case("SparseAdam", table={"exchange": "early"})),
        (train_on_other_ids_too, Case(table={"exchange": "early"})),
        (look_up_twice, Case("SparseAdam", tight=True)),
        (look_up_twice, Case("SparseAdam", tight=True, ahead=False)),
        (scale_the_loss, Case(dtype=torch.float32)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_loops_of_other_shapes(ranks, script, case):
    check(ranks, 2, case, script)


def first_rows(seed):
    return Run(Case(), seed=seed).first_rows


def test_first_values_follow_the_seed_and_not_the_number_of_ranks(ranks):
    [alone], [other] = ranks(1).run(first_rows, 0), ranks(1).run(first_rows, 1)
    assert all(torch.equal(rows, alone) for rows in ranks(3).run(first_rows, 0))
    assert (other != alone).float().mean() > 0.99
