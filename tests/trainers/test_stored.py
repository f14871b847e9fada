"""Each format that a release has stored for a run still resumes."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.trainers import restarts
from tests.trainers.scripts import TOLERANCES, WAYS, assert_same, on_ranks, train
from tests.trainers.test_accelerate import noisy
from tests.trainers.test_huggingface import CLASSIFYING

HERE = Path(__file__).parent
RESTARTED = {"PACELINE_JOB_UID": "job", "PACELINE_ATTEMPT": 1}
BY_PROCESSES = restarts.Script("plain", schedule="by processes")


def resumed_from(sample, folder, *job, **options):
    shutil.copytree(HERE / sample, folder)
    return on_ranks(*job, folder=folder, **options)[0].value


@pytest.mark.parametrize(
    ("sample", "way", "options", "step"),
    [
        ("run-v1", "accelerate", {}, 13),
        ("run-v1-lightning", "lightning", {}, 13),
        ("run-v1-trainer", "trainer", CLASSIFYING, 12),
    ],
)
def test_a_version_1_run(tmp_path, sample, way, options, step):
    """It was written by two ranks that got SIGTERM in step 11."""
    resumed = resumed_from(sample, tmp_path / "job", 2, train, WAYS[way], True, tmp_path, **options)
    assert resumed.progress["resumed_step"] == step
    stock = on_ranks(2, train, WAYS[way], False, tmp_path, **options)[0].value
    assert_same(stock, resumed, TOLERANCES[way])


def test_a_version_2_run_whose_next_batch_had_been_loaded(tmp_path):
    """Two ranks got SIGTERM in step 4. Its manifest is of version 5."""
    (file,) = (HERE / "run-v2").glob("*/step-*/state/paceline.pt")
    assert all("preload" in state for state in torch.load(file)["place"]["random"])
    job = 2, train, noisy, True, 0
    resumed = resumed_from("run-v2", tmp_path / "job", *job, variables=RESTARTED)
    assert resumed.progress["resumed_step"] == 5
    assert_same(on_ranks(2, train, noisy, False, 0)[0].value, resumed)


def test_a_plain_loops_version_5_checkpoint_and_its_schedule_on_fewer_ranks(tmp_path):
    """Two ranks got SIGTERM in step 8."""
    job = 1, train, restarts.run, True, BY_PROCESSES, tmp_path
    resumed = resumed_from("loop-v5", tmp_path / "job", *job, variables=RESTARTED)
    assert resumed.progress["resumed_step"] == 9
    assert_same(on_ranks(2, train, restarts.run, False, BY_PROCESSES, tmp_path)[0].value, resumed)
