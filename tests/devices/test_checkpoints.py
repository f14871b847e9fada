"""A run that is stopped and resumed ends as one process does that was never stopped."""

import os
import signal
from contextlib import suppress

import pytest
import torch

import paceline
from bench.gpu.delay import delay
from paceline.checkpoints import run_folder
from tests.devices.training import Recipe, Run, assert_as_one_process, changing_shares, fit
from tests.runtime.scripts import batches_of


def fit_and_save(recipe, folder, stop_at=None):
    """Takes up the newest checkpoint. With `stop_at`, the last rank gets SIGTERM in that step."""
    world, draws = paceline.init(), []
    with changing_shares(), suppress(SystemExit):
        run = Run(recipe)
        state = {"optimizer": run.optimizer, "scaler": run.scaler}
        run_folder.taken.clear()  # As in a new process.
        paceline.checkpoint(run.loader, state, directory=folder, every_steps=3)
        for batch in run.batches():
            # A save that did not wait for the device would hold the step before.
            delay(world.device, 0.02 * (world.device.type == "cuda"))
            run.train_on(*batch)
            draws.append(torch.rand((), device=world.device))
            if run.loader.step == stop_at and world.rank == world.size - 1:
                os.kill(os.getpid(), signal.SIGTERM)
    return run.result() | {"draws": torch.stack(draws).tolist()}


@pytest.mark.parametrize("sizes", [(3, 2), (2, 3), (3, 1)], ids=str)
def test_a_resume_at_another_size(ranks, one_process, tmp_path, sizes):
    recipe = Recipe(padded=True)
    before = ranks(sizes[0]).run(fit_and_save, recipe, tmp_path, 5)
    after = ranks(sizes[1]).run(fit_and_save, recipe, tmp_path)
    expected = one_process(fit, recipe, True)
    assert_as_one_process(after, expected)
    parts = [batches_of(result["seen"] for result in attempt) for attempt in (before, after)]
    assert all(parts)
    assert parts[0] + parts[1] == expected["seen"]


@pytest.mark.parametrize(
    ("recipe", "tolerance", "scale"),
    [
        (
            Recipe(autocast=torch.half, scale_doubles_every=7),
            4e-3,
            2**12,
        ),
        (Recipe(fused=True, scale_doubles_every=7), 1e-9, 2**36),
    ],
    ids=["float16", "fused"],
)
def test_a_live_scaler_keeps_its_scale_and_its_count(
    ranks, one_process, tmp_path, recipe, tolerance, scale
):
    before = ranks(3).run(fit_and_save, recipe, tmp_path, 11)
    assert before[0]["scaler"]["_growth_tracker"], "it was stopped just as the count began again"
    after = ranks(2).run(fit_and_save, recipe, tmp_path)
    assert_as_one_process(after, one_process(fit, recipe, True), tolerance)
    assert len(after[0]["seen"]) < 10 and after[0]["scale"] == scale


def test_a_periodic_save_holds_its_own_step(ranks, one_process, tmp_path):
    """Training goes on while such a save is copied and written."""
    recipe = Recipe(samples=24, epochs=4)
    ranks(3).run(fit_and_save, recipe, tmp_path)
    last = tmp_path / "step-000000004"
    last.rename(tmp_path / "set-aside")
    after = ranks(2).run(fit_and_save, recipe, tmp_path)
    assert [len(result["seen"]) for result in after] == [1, 1]
    assert_as_one_process(after, one_process(fit, recipe, True))


def test_a_resume_continues_each_devices_random_numbers(ranks, tmp_path):
    job, recipe = ranks(2), Recipe()
    unbroken = job.run(fit_and_save, recipe, tmp_path / "unbroken")
    before = job.run(fit_and_save, recipe, tmp_path / "broken", 5)
    after = job.run(fit_and_save, recipe, tmp_path / "broken")
    assert unbroken[0]["draws"] != unbroken[1]["draws"]
    for whole, first, second in zip(unbroken, before, after, strict=True):
        assert first["draws"] + second["draws"] == whole["draws"]
