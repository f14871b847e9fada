"""From a project to the kept folder, and from there to a download. The pods are plain processes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline_cli.download import sender
from paceline_cli.submit import project
from paceline_core.api.outputs import Place
from paceline_core.contract import env
from tests.cli.test_project import OPTIONS, contents, unpacked, write

PROJECT = {"train.py": b"lr = 1", "notes.txt": b"sent", "data/a": b"a", "config.json": b"{}"}


@pytest.fixture
def start(tmp_path):
    """Runs a worker's init container, and returns the folder in which its trainer would start."""
    kept = tmp_path / "claim/job.outputs"

    def worker(name, **edits):
        mine = write(tmp_path / f"mine-{name}", PROJECT | edits)
        (mine / "sets").symlink_to("/mnt/sets")
        unpacked(project.read(mine, OPTIONS), tmp_path / name, **{env.OUTPUTS_DIR: str(kept)})
        return kept

    return worker


def test_workers_publish_one_project_and_a_restart_leaves_what_was_written(start):
    with ThreadPoolExecutor() as pool:
        kept, *_ = pool.map(start, "abc")
    assert not sender.outputs([kept]) and str((kept / "sets").readlink()) == "/mnt/sets"
    write(kept, {"notes.txt": b"edit", "model/weights": b"w", "__pycache__/train.pyc": b""})
    shutil.copy2(kept / "config.json", kept / "model")
    (kept / "data/a").unlink()
    start("again")
    found = {name: path.read_bytes() for name, path in sender.outputs([kept]).items()}
    assert found == {"notes.txt": b"edit", "model/weights": b"w", "model/config.json": b"{}"}
    assert (kept / "data/a").read_bytes() == b"a"


def test_a_folder_that_is_handed_on_gets_the_new_code_and_no_stale_bytecode(start):
    def rate(folder):
        words = sys.executable, "-E", "-c", "import train; print(train.lr)"
        return subprocess.check_output(words, cwd=folder)

    assert rate(kept := write(start("first"), {"model": b"w"})) == b"1\n"
    assert rate(start("second", **{"train.py": b"lr = 2"})) == b"2\n"
    assert rate(start("third")) == b"1\n" and [*sender.outputs([kept])] == ["model"]


def test_a_volume_that_cannot_be_written_is_named(start, tmp_path, capfd):
    (tmp_path / "claim").write_text("")
    with pytest.raises(subprocess.CalledProcessError):
        start("a")
    assert "cannot write to the volume for the outputs" in capfd.readouterr().err


def test_both_folders_are_seen_as_one_and_a_clash_hides_nothing(start, tmp_path):
    kept = write(start("a"), {"m/a": b"work", "x": b"file"})
    saves = write(
        tmp_path / "saves", {"m/a": b"save", "m/b": b"b", "x/y": b"y", "config.json": b"c"}
    )
    subprocess.run(
        [sys.executable, sender.__file__, "link", tmp_path / "view", kept, saves], check=True
    )
    aside = {"paceline-checkpoints/m/a": b"save", "paceline-checkpoints/x/y": b"y"}
    plain = {"m/a": b"work", "m/b": b"b", "x": b"file", "config.json": b"c"}
    assert contents(tmp_path / "view") == plain | aside


def test_of_a_folder_for_each_attempt_the_latest_wins(tmp_path):
    place = Place("claim", "job")
    for attempt in (0, 2, 10):
        write(
            tmp_path / place.outputs_of(attempt), {"model": b"%d" % attempt, f"log-{attempt}": b""}
        )
    found = sender.outputs([tmp_path / place.outputs_folder, tmp_path / place.folder])
    assert found.pop("model").read_bytes() == b"10"
    assert found.keys() == {
        "log-0",
        "log-2",
        "log-10",
        "paceline-attempt-0/model",
        "paceline-attempt-2/model",
    }


def test_a_folder_of_version_1_still_tells_the_project_from_the_outputs(tmp_path):
    note = {".paceline-sent-0123456789abcdef0123": b'{"train.py": 950000000, "a": 950000000}'}
    kept = write(tmp_path / "job.outputs", note | {"train.py": b"sent", "a": b"edit", "b": b"new"})
    os.utime(kept / "train.py", (950_000_000, 950_000_000))
    assert sender.outputs([kept]).keys() == {"a", "b"}
