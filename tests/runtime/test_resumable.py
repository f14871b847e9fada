"""The scheduler restarts a job on the word of this figure, so it must never be claimed lightly."""

import os

import pytest
from torch.utils.data import DataLoader

import paceline
from paceline.reporting import process
from tests.runtime.ranks import run
from tests.runtime.scripts import Points, mlp


def resumable(jobs_folder, directory):
    if jobs_folder:
        os.environ["PACELINE_CHECKPOINT_DIR"] = str(jobs_folder)
    _, loader = paceline.prepare(mlp(), DataLoader(Points(8), 4))
    paceline.checkpoint(loader, {}, directory=directory)
    return process.current().resumable or None


@pytest.mark.parametrize(
    ("folders", "expected"),
    [(("job", ""), True), (("job", "job/own"), True), (("job", "job2"), None), (("", "own"), None)],
)
def test_only_checkpoints_in_the_jobs_folder_count(tmp_path, folders, expected):
    assert run(1, resumable, *(name and tmp_path / name for name in folders))[0].value is expected
