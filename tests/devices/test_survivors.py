"""A rank is killed, another saves the last whole step, and training goes on from there."""

import os
import signal
import time
from dataclasses import dataclass, field, replace

import pytest
import torch

import paceline
from paceline.checkpoints import survival
from paceline.reporting import process
from paceline.reporting.summary import SummaryFile
from paceline_core.contract.worker import parse_summary
from tests.devices.test_checkpoints import fit_and_save
from tests.devices.training import Recipe, Run, assert_as_one_process, fit

VICTIM, FATAL_STEP = 1, 10
PATIENCE_SECONDS = 15

# Up to 2.14 torch ends a survivor after four such waits, a minute by default. From 2.15 it takes
# about a second.
HASTY_TORCH = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}


@dataclass(frozen=True)
class Case:
    recipe: Recipe = field(default_factory=Recipe)
    reads_device: bool = False
    """The host waits for the device in every step, as one that logs `loss.item()` does."""
    seconds_to_write: float = 0
    killed_writing: int | None = None
    """A rank that is killed if it begins to write."""


def hold_up_the_first_write(case, rank):
    fsync = os.fsync

    def delayed(descriptor):
        os.fsync = fsync
        if rank == case.killed_writing:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(case.seconds_to_write)
        fsync(descriptor)

    os.fsync = delayed


def fit_until_the_death(case, folder):
    rank = paceline.init().rank
    survival.SECONDS_TO_STOP_TOGETHER = 1.0
    process._summary = SummaryFile(folder / f"summary-{rank}")
    # A new share may need a new kernel, and loading one makes the host wait for the device.
    run = Run(replace(case.recipe, balance=False))
    state = {"optimizer": run.optimizer, "scaler": run.scaler}
    paceline.checkpoint(run.loader, state, directory=folder)
    hold_up_the_first_write(case, rank)
    for batch in run.batches():
        if (rank, run.loader.step) == (VICTIM, FATAL_STEP):
            run.catch_up()
            time.sleep(0.5)  # NCCL's own thread may still be sending the last step's sum.
            os.kill(os.getpid(), signal.SIGKILL)
        run.train_on(*batch)
        if case.reads_device:
            next(run.module.parameters()).sum().item()


@pytest.fixture
def lose_a_rank(pods, tmp_path):
    """Says in words how the others have ended."""

    def lose(case, layout=(0, 1), *, terminate=(), seconds=PATIENCE_SECONDS, **env):
        script = fit_until_the_death, case, tmp_path
        endings = pods(*layout, **env).lose(VICTIM, *script, seconds=seconds, terminate=terminate)
        return ", ".join(f"rank {rank} {ending[:120]}" for rank, ending in endings.items())

    return lose


@pytest.fixture
def assert_saved(ranks, one_process, tmp_path):
    def check(case, seen):
        saved = [path.name for path in tmp_path.glob("step-*")]
        assert saved == [f"step-{FATAL_STEP - 1:09d}"], seen
        after = ranks(2).run(fit_and_save, case.recipe, tmp_path)
        expected = one_process(fit, case.recipe, True)
        assert len(after[0]["seen"]) == len(expected["seen"]) - (FATAL_STEP - 1)
        assert_as_one_process(after, expected)

    return check


@pytest.mark.platforms("cpu-long", "nccl")
def test_a_host_that_waits_at_the_gate_saves_after_sigterm(lose_a_rank, assert_saved):
    assert_saved(Case(), lose_a_rank(Case(), terminate=[0]))


@pytest.mark.platforms("cpu-long", "nccl")
def test_a_host_that_waits_for_its_device_saves(lose_a_rank, assert_saved):
    case = Case(reads_device=True)
    assert_saved(case, lose_a_rank(case))


@pytest.mark.platforms("cpu-long", "nccl")
def test_a_host_that_waits_for_its_device_saves_after_sigterm(lose_a_rank, assert_saved):
    case = Case(reads_device=True)
    assert_saved(case, lose_a_rank(case, terminate=[0]))


def test_a_live_scaler_is_saved_after_sigterm(lose_a_rank, assert_saved):
    case = Case(Recipe(fused=True, scale_doubles_every=7))
    assert_saved(case, lose_a_rank(case, terminate=[0]))


@pytest.mark.platforms("cpu-long", "nccl")
def test_a_write_may_take_longer_than_torch_would_wait(lose_a_rank, assert_saved):
    case = Case(seconds_to_write=5)
    assert_saved(case, lose_a_rank(case, **HASTY_TORCH))


@pytest.mark.platforms("cpu-long", "nccl")
def test_a_survivor_says_that_it_lost_a_peer(lose_a_rank, tmp_path):
    seen, file = lose_a_rank(Case(seconds_to_write=5), **HASTY_TORCH), tmp_path / "summary-0"
    summary = parse_summary(file.read_text()) if file.exists() else None
    assert summary and summary.lost_peer, seen


@pytest.mark.platforms("nccl")
def test_another_pod_saves_if_torchrun_kills_the_victims_sibling(lose_a_rank, assert_saved):
    """torchrun sends it SIGTERM at once, and kills it 30 s later, which a long write outlasts."""
    case = Case(killed_writing=0)
    seen = lose_a_rank(case, (0, 0, 1), terminate=[0], seconds=2 * PATIENCE_SECONDS)
    assert_saved(case, seen)


def fit_through_the_death(recipe, folder):
    rank, run = paceline.init().rank, Run(recipe)
    state = {"optimizer": run.optimizer, "scaler": run.scaler}
    paceline.checkpoint(run.loader, state, directory=folder)
    for batch in run.batches():
        if (rank, run.loader.step) == (VICTIM, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)
        run.train_on(*batch)
    torch.save(run.result(), folder / f"result-{rank}")


@pytest.mark.platforms("cpu-long", "nccl")
@pytest.mark.parametrize("recipe", [Recipe(), Recipe(fused=True, scale_doubles_every=7)])
def test_the_survivors_regroup_and_train_on(pods, one_process, tmp_path, recipe):
    job = pods(0, 1, 2, **HASTY_TORCH, PACELINE_IN_PLACE="1")
    endings = job.lose(VICTIM, fit_through_the_death, recipe, tmp_path, seconds=60)
    assert endings == {0: "returned", 2: "returned"}
    expected = one_process(fit, recipe, True)
    for rank in endings:
        found = torch.load(tmp_path / f"result-{rank}")
        torch.testing.assert_close(found["change"], expected["change"], rtol=1e-6, atol=1e-9)
        assert found["scaler"] == expected["scaler"]
