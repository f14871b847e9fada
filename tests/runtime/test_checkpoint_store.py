"""Checkpoints on disk: kills, full disks, damage, and writers that should have stopped."""

import ctypes
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline.checkpoints import format
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.snapshot import snapshot
from paceline.checkpoints.store import Store, SupersededError
from paceline.checkpoints.writer import Writer
from paceline.reporting.progress import Progress
from tests.runtime.ranks import launch, run


def add(store, step, *, keep=3, size=1000):
    return store.add({"value": torch.full((size,), step)}, step=step, world_size=1, keep=keep)


def newest_step(root):
    return int(format.read(Store(root).newest_sound())["value"][0])


def progress():
    return Progress(rank=0, world_size=1, local_rank=0, devices={0: "cpu"})


def test_only_the_last_few_are_kept_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    store = Store(tmp_path)
    for step in (5, 10, 99, 1_000_000_000):
        add(store, step, keep=2)
    assert [step for step, _ in store.steps()] == [1_000_000_000, 99]
    assert newest_step(tmp_path) == 1_000_000_000
    assert (tmp_path / "notes.txt").read_text() == "mine"


def flip_a_bit(path, where):
    data = bytearray(path.read_bytes())
    data[int(len(data) * where)] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit in a tensor": lambda folder: flip_a_bit(folder / "state.pt", 0.5),
    "a flipped bit in the index": lambda folder: flip_a_bit(folder / "state.pt", 0.999),
    "a cut file": lambda folder: os.truncate(folder / "state.pt", 100),
    "no state": lambda folder: (folder / "state.pt").unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "an empty manifest": lambda folder: (folder / "manifest.json").write_text(""),
    "a binary manifest": lambda folder: (folder / "manifest.json").write_bytes(b"\xff\x00\x80"),
    "another manifest": lambda folder: (folder / "manifest.json").write_text("[1]"),
    "a file for a folder": lambda folder: (shutil.rmtree(folder), folder.touch()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, damage):
    store = Store(tmp_path)
    add(store, 1)
    DAMAGE[damage](add(store, 2))
    assert newest_step(tmp_path) == 1
    assert "step-000000002 is damaged" in caplog.text
    assert len(list(tmp_path.glob("step-000000002.damaged-*"))) == 1
    add(Store(tmp_path), 2)
    assert newest_step(tmp_path) == 2


def test_training_does_not_start_afresh_when_all_are_damaged(tmp_path):
    flip_a_bit(add(Store(tmp_path), 1) / "state.pt", 0.5)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"every checkpoint.*checksum.*remove them"):
            Store(tmp_path).newest_sound()


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    store = Store(tmp_path)
    add(store, 1)
    (add(store, 2) / "manifest.json").write_text(json.dumps({"version": 6}))
    with pytest.raises(CheckpointError, match=r"format version 6.*Upgrade"):
        store.newest_sound()


def die_while_writing(root, operation):
    """Be killed just before the write's n-th change to the file system."""
    store = Store(root)
    add(store, 1, keep=1)
    done = Counter()

    def count(event, _):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            done.update("x")
            if done["x"] == operation:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    add(store, 2, keep=1)


def test_a_kill_at_any_point_of_a_write_leaves_a_checkpoint(tmp_path):
    found = []
    for operation in range(1, 40):
        root = tmp_path / str(operation)
        killed = launch(1, die_while_writing, root, operation)[0].exit_code == -signal.SIGKILL
        found.append(newest_step(root))
        assert [list(path.iterdir()) for path in root.glob(".writer-*")] == [[]]
        if not killed:
            break
    assert found == sorted(found)
    assert found.count(1) >= 4 and found.count(2) >= 4


def write_without_room(root):
    """A limit on file size makes the kernel refuse a write part way, as a full disk does."""
    record = progress()
    writer = Writer(Store(root), record, keep=1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    saved = []
    for step, size in ((1, 10), (2, 100_000), (3, 10)):
        writer.submit({"value": torch.full((size,), step)}.copy, step)
        writer.wait()
        saved.append((record.saved_step, sorted(path.name for path in root.glob("**/state.pt"))))
    return saved


def test_a_disk_without_room_costs_one_save_and_nothing_else(tmp_path):
    [rank] = run(1, write_without_room, tmp_path)
    assert rank.value == [(1, ["state.pt"]), (1, ["state.pt"]), (3, ["state.pt"])]
    [message] = rank.logged("could not save step 2")
    assert "File too large" in message and "step 1 is still usable" in message


def fill_a_small_disk(root):
    """Mount 1 MB where only this process sees it, and write checkpoints of 400 kB, then 800."""
    new_mount_namespace = 0x20000
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(new_mount_namespace) != 0:
        return None
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,nr_inodes=64", "none", root], check=True)
    store = Store(root)
    writer, kept = Writer(store, progress(), keep=3), []
    for step, size in ((1, 50_000), (2, 50_000), (3, 50_000), (4, 100_000)):
        writer.submit({"value": torch.full((size,), step)}.copy, step)
        writer.wait()
        kept.append([step for step, _ in store.steps()])
    with pytest.raises(OSError, match="No space"):
        for number in range(100):
            (root / f"other-{number}").mkdir()
    return kept, newest_step(root)


def test_a_full_disk_gives_up_old_checkpoints_but_never_the_newest(tmp_path):
    [rank] = run(1, fill_a_small_disk, tmp_path)
    if rank.value is None:
        pytest.skip("mounting a small disk needs root on Linux")
    assert rank.value == ([[1], [2, 1], [3, 2], [3]], 3)
    [message] = rank.logged("could not save step 4")
    assert "No space left" in message and "step 3 is still usable" in message


def test_a_slow_disk_holds_up_neither_training_nor_the_newest_save(tmp_path):
    writing, release = threading.Event(), threading.Event()

    class Slow(Store):
        def add(self, *args, **kwargs):
            writing.set()
            assert release.wait(60)
            return super().add(*args, **kwargs)

    store = Slow(tmp_path)
    writer = Writer(store, progress(), keep=9)
    for step in (1, 2, 3, 4):
        writer.submit({"value": torch.tensor([step])}.copy, step)
        assert writing.wait(60) and writer.busy
    release.set()
    writer.wait()
    assert [step for step, _ in store.steps()] == [4, 1]


@pytest.mark.parametrize("later", [{"job": "a", "attempt": 1}, {"job": "b"}, {}], ids=str)
def test_an_earlier_writer_can_neither_add_nor_remove(tmp_path, later):
    stale = Store(tmp_path, job="a", attempt=0)
    add(stale, 1)
    add(Store(tmp_path, **later), 2)
    for step in (2, 3):
        with pytest.raises(SupersededError, match="taken over"):
            add(stale, step, keep=1, size=5)
    assert [step for step, _ in stale.steps()] == [2, 1]
    assert len(format.read(stale.newest_sound())["value"]) == 1000


def test_a_write_under_way_is_fenced_off_too(tmp_path, monkeypatch):
    stale, write = Store(tmp_path, job="a"), format.write

    def overtaken(*args, **kwargs):
        write(*args, **kwargs)
        Store(tmp_path, job="a", attempt=1)

    monkeypatch.setattr(format, "write", overtaken)
    with pytest.raises(SupersededError):
        add(stale, 1)
    assert stale.steps() == []


def test_an_earlier_attempt_that_starts_late_does_not_take_over(tmp_path):
    current = Store(tmp_path, job="a", attempt=10)
    with pytest.raises(SupersededError):
        Store(tmp_path, job="a", attempt=9)
    add(current, 1)
    add(Store(tmp_path, job="applied again", attempt=0), 2)
    assert newest_step(tmp_path) == 2


def test_a_snapshot_is_a_copy_that_loads_without_code(tmp_path):
    weight = torch.nn.Parameter(torch.ones(3))
    live = {"a": weight, "tied": weight.detach(), "rate": np.float64(0.5), "at": Counter([3])}
    live["more"] = [(1, None, "x"), {2}, torch.bfloat16, torch.eye(2).to_sparse()]
    copy = snapshot(live, "state").result()
    weight.data += 1
    back = format.read(Store(tmp_path).add(copy, step=1, world_size=1, keep=1))
    assert back["a"].tolist() == [1, 1, 1] and back["a"] is back["tied"]
    assert (back["rate"], back["at"], back["more"][:3]) == (0.5, Counter([3]), live["more"][:3])


def test_state_that_would_need_code_to_load_is_refused_by_name():
    with pytest.raises(TypeError, match=r"extra\['paths'\]\[1\] is a PosixPath"):
        snapshot({"paths": ["a", Path("b")]}, "extra")
