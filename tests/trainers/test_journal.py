"""Which checkpoint a restart takes, and what earlier releases stored."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from paceline import CheckpointError
from paceline.trainers.journal import Journal
from paceline_core.contract import env
from tests.trainers.scripts import accelerated, assert_same, on_ranks, train

VERSION_1 = Path(__file__).parent / "run-v1"
ALONE = SimpleNamespace(
    rank=0, size=1, from_first=lambda value: value, gather=lambda value: [value]
)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv(env.CHECKPOINT_DIR, str(tmp_path / "job"))
    return tmp_path / "job"


def restarted(named=None):
    journal = Journal(ALONE, 0, None)
    return journal, journal.choose(named)


def save(journal, step, parent=None):
    (path := (parent or journal.folder) / f"checkpoint-{step}").mkdir(parents=True)
    journal.add(step, path)
    return path


def test_the_newest_that_is_still_there_is_taken_and_only_paceline_s_own_are_removed(root):
    journal, found = restarted()
    own = [save(journal, step) for step in (1, 2, 3)]
    theirs = [save(journal, step, root.parent / "local") for step in (4, 5)]
    assert found is None and restarted()[1] == theirs[1]
    assert [path.exists() for path in (*own, *theirs)] == [False, True, True, True, True]
    shutil.rmtree(theirs[1])
    assert restarted()[1] == own[2]
    for path in own[1:]:
        shutil.rmtree(path)
    with pytest.raises(CheckpointError, match="not all ranks can see"):
        restarted()


def test_a_checkpoint_that_the_script_names_wins_unless_the_run_has_gone_on_from_it(root):
    journal, _ = restarted(root / "pretrained")
    older, newer = (save(journal, step, root) for step in (1, 2))
    own = save(journal, 3)
    assert restarted(root / "pretrained")[1] == restarted(newer)[1] == own
    assert restarted(older)[1] is None
    journal.finish()
    assert restarted(newer)[1] is None and restarted()[1] == own


def test_an_earlier_attempt_cannot_write(root, monkeypatch):
    stale, _ = restarted()
    monkeypatch.setenv(env.ATTEMPT, "1")
    save(restarted()[0], 1)
    with pytest.raises(CheckpointError, match="attempt 1 has taken over"):
        save(stale, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "cannot read"), ("[]", "cannot read"), (json.dumps({"version": 2}), "later release")],
)
def test_training_does_not_start_afresh_over_a_journal_that_cannot_be_read(root, text, cause):
    (root / "paceline-run-0").mkdir(parents=True)
    (root / "paceline-run-0" / "resume.json").write_text(text)
    with pytest.raises(CheckpointError, match=cause):
        restarted()


def test_a_version_1_run_still_resumes(tmp_path):
    """It was written by two ranks that got SIGTERM in step 11."""
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    resumed = on_ranks(2, train, accelerated, True, folder=tmp_path)[0].value
    assert resumed.progress["resumed_step"] == 13
    assert_same(on_ranks(2, train, accelerated, False)[0].value, resumed)
