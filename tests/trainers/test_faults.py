"""The trainers' checkpoints under damage, full disks, kills and stale writers."""

import json
import os
import resource
import signal
import sys

import pytest
import torch.distributed as dist

from paceline.checkpoints.store import Store
from paceline.reporting import process
from paceline.reporting.summary import summarise
from paceline.trainers import run as runs
from paceline.training.current_batch import CurrentBatch
from paceline_core.contract.worker import Outcome
from tests.trainers import scripts
from tests.trainers.scripts import WAYS, assert_same, on_ranks, terminate_at, train
from tests.trainers.test_huggingface import CLASSIFYING

OPTIONS = {"accelerate": {}, "lightning": {}, "trainer": CLASSIFYING}
SIGTERM = signal.SIGTERM


def alone(way, folder, *, script=train, **options):
    job = {"folder": folder / "saves", "must_succeed": "fault" not in options}
    return on_ranks(1, script, WAYS[way], True, folder, **job | OPTIONS[way] | options)[0]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    whole = alone("lightning", tmp_path / "whole").value
    for _ in range(2):
        alone("lightning", tmp_path, fault=(0, 3, SIGTERM))
    saves = json.loads((tmp_path / "saves/paceline-run-0/resume.json").read_text())["saves"]
    assert [step for step, _ in saves] == [8, 4]
    os.truncate(tmp_path / "saves" / saves[0][1], 100)
    resumed = alone("lightning", tmp_path)
    assert resumed.logged("last.ckpt does not match its checksum")
    assert resumed.value.progress["resumed_step"] == 4
    assert_same(whole, resumed.value)


def in_step(number, action):
    begin, steps = scripts._begin, iter(range(1, 1000))

    def begin_and_act(self: CurrentBatch, part):
        begin(self, part)
        if next(steps) == number:
            action()

    scripts._begin, runs.SECONDS_BETWEEN_SAVES = begin_and_act, 0


def refused_for_a_while(*args, **options):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    in_step(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, usual[1])))
    in_step(8, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, usual))
    return train(*args, **options)


@pytest.mark.parametrize("way", OPTIONS)
def test_training_goes_on_when_a_periodic_save_fails(tmp_path, way):
    job = 2, refused_for_a_while, WAYS[way], True, tmp_path
    first, _ = on_ranks(*job, folder=tmp_path / "saves", **OPTIONS[way])
    assert first.logged("could not save step 6")
    assert first.value.progress["saved_step"] == first.value.progress["step"] > 8


def replaced_in_step_3(script, use, folder, **options):
    in_step(3, lambda: Store(folder / "saves/paceline-run-0", attempt=1))
    return train(script, use, folder, **options)


def test_a_worker_that_was_replaced_adds_no_checkpoint_and_stops(tmp_path):
    stale = alone("trainer", tmp_path, script=replaced_in_step_3, fault=None)
    assert "has taken over" in stale.error
    assert max(path.name for path in tmp_path.glob("saves/*/step-*")) == "step-000000002"


def dying_after_its_own_save(*args, **options):
    if dist.get_rank():
        runs.Run.note_saved = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return train(*args, **options)


def test_a_peer_that_is_lost_just_after_the_trainers_own_save_costs_no_step(tmp_path):
    job = WAYS["trainer"], True, tmp_path
    options = CLASSIFYING | {
        "folder": tmp_path / "saves",
        "save_strategy": "steps",
        "save_steps": 7,
    }
    on_ranks(2, dying_after_its_own_save, *job, must_succeed=False, **options)
    assert on_ranks(2, train, *job, **options)[0].value.progress["resumed_step"] == 7


def dying_as_it_flushes(script, use, folder, **options):
    def fsync(_):
        if (folder / "checkpoint-8/paceline.pt").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = fsync
    return train(script, use, folder, **options)


def test_a_kill_after_the_trainer_has_removed_its_only_other_checkpoint(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 4, "save_total_limit": 1}
    alone("trainer", tmp_path, script=dying_as_it_flushes, fault=None, **options)
    assert not (tmp_path / "checkpoint-4").exists()
    resumed = alone("trainer", tmp_path, **options).value
    assert resumed.progress["resumed_step"] == 4
    assert_same(alone("trainer", tmp_path / "whole", **options).value, resumed)


def with_arguments(words, *args, **options):
    sys.argv = ["train.py", *words]
    trained = train(*args, **options)
    return trained, summarise(process.current(), Outcome.FINISHED)


def test_a_sweep_in_the_trainers_own_folder_keeps_its_runs_apart_and_claims_no_save(tmp_path):
    script = WAYS["lightning"], True, tmp_path
    on_ranks(2, with_arguments, ["0.1"], *script, fault=terminate_at(3), must_succeed=False)
    other, _ = on_ranks(2, with_arguments, ["0.001"], *script)[0].value
    same, summary = on_ranks(2, with_arguments, ["0.1"], *script)[0].value
    assert (other.progress["resumed_step"], same.progress["resumed_step"]) == (None, 4)
    if not runs.volumes.outlives_pod(tmp_path):
        assert (summary.saved_step, summary.resumed_step) == (None, None)
