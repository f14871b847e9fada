"""A table that is cached on the devices trains as a plain sparse embedding does in one process."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import paceline
from bench.gpu.delay import delay
from lab.device.lagging import LaggingDevice
from paceline.embedding import on_device
from paceline.embedding.index import Index
from paceline.embedding.keys import Virtual
from paceline.hardware import devices
from tests.devices.training import changing_shares
from tests.embedding.scripts import Case, assert_as_one_process, fit, fit_and_save, usual
from tests.embedding.test_exactness import evaluate_in_mid_epoch

# Every cache is so small that rows are evicted, and their slots filled again, while training runs.
CASES = {
    "alltoall": Case("SparseAdam", table={"exchange": "alltoall", "cache_rows": 40}),
    "early": Case("SparseAdam", table={"exchange": "early", "cache_rows": 40}),
    "allreduce": Case("SparseAdam", table={"exchange": "allreduce", "cache_rows": 40}),
    "no look-ahead": Case("SGD", ahead=False, tight=True),
    "bags and accumulation": Case(bag="mean", accumulate=2, tight=True),
}


def on(platform, case):
    return replace(case, device=platform.device, loader={"pin_memory": platform.device == "cuda"})


def behind_the_host(run):
    """The updates are queued behind a delay, so a copy that does not wait for them is stale."""
    step, device = run.step, next(run.model.parameters()).device

    def late_step():
        delay(device, 0.02 * (device.type == "cuda"))
        step()

    run.step = late_step
    usual(run)


def fit_in_changing_shares(case, script):
    with changing_shares():
        return fit(case, script)


def check(ranks, size, case, script):
    results = ranks(size).run(fit_in_changing_shares, case, script)
    assert_as_one_process(ranks, case, results, script)


@pytest.mark.parametrize("name", CASES)
def test_on_three_ranks(ranks, platform, name):
    check(ranks, 3, on(platform, CASES[name]), behind_the_host)


@pytest.mark.parametrize("size", [1, 2])
def test_with_an_evaluation_in_mid_epoch(ranks, platform, size):
    case = Case("SparseAdam", table={"cache_rows": 100 // size})
    check(ranks, size, on(platform, case), evaluate_in_mid_epoch)


def test_a_resume_at_another_size(ranks, platform, tmp_path):
    case = on(platform, CASES["early"])
    before, *_ = ranks(3).run(fit_and_save, case, tmp_path, 2)
    after = ranks(2).run(fit_and_save, case, tmp_path)
    assert len(before["losses"]) and len(after[0]["losses"])
    for result in after:
        result |= {
            "first": before["first"],
            "losses": torch.cat([before["losses"], result["losses"]]),
        }
    assert_as_one_process(ranks, case, after)


def keys_on_the_device():
    place, dice = paceline.init().device, np.random.default_rng(0)
    device = devices.of(place) if devices.is_gpu(place) else LaggingDevice(1)
    population = dice.integers(-(2**63), 2**63 - 1, 400_000)
    mirrored, plain = on_device.MirroredIndex(device, 150_000), Index()
    for _ in range(12):
        keys = dice.choice(population, 2 * on_device.FEWEST_KEYS)
        ours, expected = on_device.Deduplicator(device)(keys), Virtual.of(keys)
        np.testing.assert_equal(vars(ours), vars(expected))
        numbers = plain.find(ours.distinct)
        np.testing.assert_equal(mirrored.find(ours.distinct), numbers)
        for index in (mirrored, plain):
            index.add(ours.distinct[numbers < 0])
    return len(mirrored._sorted), len(plain)


def test_the_device_deduplicates_and_finds_keys_as_the_host_does(ranks):
    ((mirrored, rows),) = ranks(1).run(keys_on_the_device)
    assert 130_000 < mirrored <= 150_000 < rows
