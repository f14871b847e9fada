"""Only the run that wrote a checkpoint resumes from it by itself."""

import json
import os
import signal
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler

import paceline
from paceline.checkpoints import record
from paceline.checkpoints.record import Record, choose
from paceline.common import volumes
from paceline.reporting import process
from paceline.reporting.summary import summarise
from paceline_core.contract import env
from paceline_core.contract.worker import Outcome
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, mlp


def fit(folder, *, words=(), rate=0.1, shift=0.0, fold=None, stop=None):
    """Fourteen steps, or eight of a fold. Returns how many it trained, and its weights."""
    sys.argv = ["train.py", *words]
    torch.manual_seed(0)
    points, steps = Points(), 0
    points.x += shift
    sampler = None if fold is None else SubsetRandomSampler(range(fold, 50, 2))
    model, loader = paceline.prepare(mlp(), DataLoader(points, 8, sampler=sampler))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    paceline.checkpoint(loader, {"optimizer": optimizer}, directory=folder)
    for _ in loader.epochs(2):
        for x, y, _ in loader:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            if (steps := steps + 1) == stop:
                os.kill(os.getpid(), signal.SIGTERM)
    return steps, model.state_dict()


@pytest.mark.parametrize(
    ("whose", "job", "options"),
    [
        ("another job", "second", {}),
        ("a run with other arguments", "first", {"words": ["--dropout=0.1"]}),
        ("a run with another learning rate", "first", {"rate": 0.2}),
        ("a run on other data", "first", {"shift": 0.01}),
    ],
)
def test_another_run_starts_afresh_and_destroys_nothing(tmp_path, whose, job, options):
    first = {env.JOB_UID: "first"}
    launch(1, fit, tmp_path, stop=4, env=first)
    (other,) = run(1, fit, tmp_path, env={env.JOB_UID: job}, **options)
    assert other.value[0] == 14 and other.logged(f"holds the checkpoints of {whose}.")
    torch.testing.assert_close(paceline.load_weights(tmp_path), other.value[1])
    assert run(1, fit, tmp_path, env=first)[0].value[0] == 14 - 5


def test_a_folder_that_is_handed_on_gives_its_last_run(tmp_path):
    launch(1, fit, tmp_path, stop=2, env={env.JOB_UID: "old"})
    launch(1, fit, tmp_path, stop=8, env={env.JOB_UID: "failed"})
    handed = {env.JOB_UID: "rerun", env.HANDED_ON: "1"}
    assert run(1, fit, tmp_path, words=["--fixed"], env=handed)[0].value[0] == 14 - 9


def folds(folder, numbers, stop=None):
    return [fit(folder, fold=fold, stop=stop if fold else None)[0] for fold in numbers]


def test_each_fold_finds_its_own_checkpoint_also_if_the_script_skips_a_finished_one(tmp_path):
    launch(1, folds, tmp_path, [0, 1], stop=2)
    assert run(1, folds, tmp_path, [1])[0].value == [8 - 3]
    assert run(1, folds, tmp_path, [0, 1, 1])[0].value == [0, 0, 8]


EARLIER = Record("paceline", job="job", attempt=0, arguments="a", settings={"lr": 1}, ranks=2)


@pytest.mark.parametrize(
    ("earlier", "own", "goes_on"),
    [
        ({}, {}, True),
        ({"finished": 9}, {"attempt": 1}, True),
        ({"finished": 9}, {}, False),  # The job's shell runs the script again, with another seed.
        ({}, {"arguments": "b"}, False),
        ({}, {"arguments": "with the time in them", "attempt": 1}, True),
        ({"finished": 9}, {"arguments": "b", "attempt": 1}, False),
        ({}, {"settings": {"lr": 2}, "attempt": 1}, False),
        ({}, {"settings": {"lr": 2}, "ranks": 4, "attempt": 1}, True),
        ({"began_from": "base"}, {"began_from": "base"}, True),
        ({"wrote": {"older": 1, "newest": 2}}, {"began_from": "newest"}, True),
        ({"wrote": {"older": 1, "newest": 2}}, {"began_from": "older"}, False),
        ({}, {"began_from": "half written", "attempt": 1}, True),
    ],
)
def test_which_run_is_the_same(earlier, own, goes_on):
    found = choose(replace(EARLIER, **own), [replace(EARLIER, **earlier)], handed_on=False)
    assert bool(found) == goes_on


def test_a_sweep_in_a_folder_that_was_handed_on_does_not_hand_it_to_itself():
    assert not choose(replace(EARLIER, arguments="b"), [EARLIER], handed_on=True)
    handed = [replace(EARLIER, job="old", arguments=words) for words in "cb"]
    assert choose(replace(EARLIER, arguments="b"), [EARLIER, *handed], handed_on=True) is handed[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "cannot read"), ("[]", "cannot read"), (json.dumps({"version": 3}), "later release")],
)
def test_training_does_not_start_afresh_over_a_record_that_cannot_be_read(tmp_path, text, cause):
    (tmp_path / record.FILE).write_text(text)
    with pytest.raises(paceline.CheckpointError, match=cause):
        record.read(tmp_path, tmp_path)


MOUNTS = """\
1 0 0:1 / / rw - overlay overlay rw
2 1 8:1 /volumes/pvc-1 /work rw - ext4 /dev/sda1 rw
3 2 8:1 /pods/1/volumes/kubernetes.io~empty-dir/cache /work/cache rw - ext4 /dev/sda1 rw
4 1 0:2 / /dev/shm rw - tmpfs shm rw
5 1 0:3 / /my\\040data rw shared:1 - nfs server:/data rw
"""


def test_what_outlives_a_pod(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(MOUNTS)
    monkeypatch.setattr(volumes, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setenv(env.CHECKPOINT_DIR, "/saves")
    monkeypatch.setenv(env.ATTEMPT_DIR, "/work/once")
    lasting = "/work/output", "/my data/a", "/saves/own", "s3://bucket/a"
    lost = "/output", "/workshop", "/work/cache/a", "/dev/shm/a", "/work/once/a"
    assert [path for path in (*lasting, *lost) if volumes.outlives_pod(path)] == [*lasting]


def claimed(folder):
    volumes._MOUNTS = folder / "absent"
    fit(folder)
    return summarise(process.current(), Outcome.FINISHED).saved_step, process.current().resumable


def test_a_save_that_goes_with_the_pod_is_not_claimed_and_the_job_says_so(tmp_path):
    (rank,) = run(1, claimed, tmp_path, env={env.JOB_UID: "job"})
    assert rank.value == (None, False) and rank.logged("will not resume by itself")
    job = {env.JOB_UID: "other", env.CHECKPOINT_DIR: tmp_path}
    assert run(1, claimed, tmp_path, env=job)[0].value == (14, True)
