"""A rank is killed, another saves the last whole step, and training goes on from there.

On a GPU several faults are known, from reading and from a simulated device. Those cases are
expected failures, whose reasons also say what the ranks were seen to do.
"""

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

UNNOTICED = "a host that waits for its device does not notice that a peer has died"
DEADLOCK = "the host reads the GradScaler while it holds the lock that saving needs"
ENDED_BY_TORCH = "torch ends a process whose NCCL peer is lost, before it has saved"
NO_SUMMARY = "a survivor that torch ends leaves no summary, so it may be blamed"
CLAIM_LOST = "if the rank that began to save is killed, the others give up"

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
def known_on_gpus(request, platform):
    """Marks a failure as expected only once it is seen, so that no other hides behind it."""

    def mark(fault, seen):
        if platform.device == "cuda":
            request.applymarker(pytest.mark.xfail(reason=f"{fault} ({seen})"))

    return mark


@pytest.fixture
def assert_saved(known_on_gpus, ranks, one_process, tmp_path):
    """A `fault` excuses a GPU for not saving, but never for saving something wrong."""

    def check(case, seen, fault=None):
        saved = [path.name for path in tmp_path.glob("step-*")]
        fault = fault or (torch.__version__ >= "2.15" and ENDED_BY_TORCH)
        if fault and not saved:
            known_on_gpus(fault, seen)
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
    assert_saved(case, lose_a_rank(case), UNNOTICED)


@pytest.mark.platforms("cpu-long", "nccl")
def test_a_host_that_waits_for_its_device_saves_after_sigterm(lose_a_rank, assert_saved):
    case = Case(reads_device=True)
    assert_saved(case, lose_a_rank(case, terminate=[0]))


def test_a_live_scaler_is_saved_after_sigterm(lose_a_rank, assert_saved):
    case = Case(Recipe(fused=True, scale_doubles_every=7))
    assert_saved(case, lose_a_rank(case, terminate=[0]), DEADLOCK)


@pytest.mark.platforms("cpu-long", "nccl")
def test_a_write_may_take_longer_than_torch_would_wait(lose_a_rank, assert_saved):
    case = Case(seconds_to_write=5)
    assert_saved(case, lose_a_rank(case, **HASTY_TORCH), ENDED_BY_TORCH)


@pytest.mark.platforms("cpu-long", "nccl")
def test_a_survivor_says_that_it_lost_a_peer(lose_a_rank, known_on_gpus, tmp_path):
    seen, file = lose_a_rank(Case(seconds_to_write=5), **HASTY_TORCH), tmp_path / "summary-0"
    summary = parse_summary(file.read_text()) if file.exists() else None
    if summary is None:
        known_on_gpus(NO_SUMMARY, seen)
    assert summary and summary.lost_peer, seen


@pytest.mark.platforms("nccl")
def test_another_pod_saves_if_torchrun_kills_the_victims_sibling(lose_a_rank, assert_saved):
    """torchrun sends it SIGTERM at once, and kills it 30 s later, which a long write outlasts."""
    case = Case(killed_writing=0)
    seen = lose_a_rank(case, (0, 0, 1), terminate=[0], seconds=2 * PATIENCE_SECONDS)
    assert_saved(case, seen, CLAIM_LOST)
