"""Both ends of a download, as real processes. The end-to-end tier puts a cluster between them."""

import asyncio
import json
import os
import shlex
import sys

import pytest

from paceline_cli import download
from paceline_cli.download import sender, transfer
from paceline_cli.errors import CliError

FILES = {
    "model/weights.bin": os.urandom(3 << 20),
    "model/config.json": b"{}",
    "-odd $(name) é\n[1].txt": b"text",
    "empty": b"",
}


@pytest.fixture
def remote(tmp_path):
    for name, data in FILES.items():
        (file := tmp_path / "remote" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        os.utime(file, (1e9, 1e9))
    return tmp_path / "remote"


def copy(remote, only=(), around="{}", listing=None):
    """`around` is a shell's command round the sender's."""

    def start(action):
        words = [sys.executable, "-I", sender.__file__, action, str(remote)]
        if action == "send":
            return ["bash", "-c", around.format(shlex.join(words))]
        return ["printf", "%s\\n", *map(json.dumps, listing), "null"] if listing else words

    async def connect():
        return start

    return asyncio.run(download.copy(connect, remote.parent / "home", only))


def arrived(remote):
    home = remote.parent / "home"
    return {str(f.relative_to(home)): f.read_bytes() for f in home.rglob("*") if f.is_file()}


def test_files_arrive_whole_and_are_not_sent_twice(remote):
    files, left = copy(remote)
    assert arrived(remote) == FILES and [f.path for f in files] == sorted(FILES) and not left
    assert copy(remote, around="false") == (files, {})
    (remote / "empty").write_text("written later")
    copy(remote)
    assert arrived(remote)["empty"] == b"written later"


@pytest.mark.parametrize(
    ("only", "count"), [(["model/"], 2), (["*.json", "./empty"], 2), ([min(FILES)], 1), (["m"], 0)]
)
def test_patterns_choose_files_and_folders(remote, only, count):
    assert len(copy(remote, only)[0]) == len(arrived(remote)) == count


def test_it_goes_on_where_it_broke(remote):
    # Four tries bring 2 of the 3 MiB, so only a run that goes on from there can finish.
    breaking = "exec stdbuf -o0 head -c 524288 < <({} 2>/dev/null)"
    with pytest.raises(CliError, match="goes on where this stopped"):
        copy(remote, around=breaking)
    assert "model/weights.bin" not in arrived(remote)
    copy(remote, around="exec stdbuf -o0 head -c 1200000 < <({} 2>/dev/null)")
    assert arrived(remote) == FILES


def test_a_file_that_changed_during_a_break_is_fetched_afresh(remote):
    with pytest.raises(CliError):
        copy(remote, around="exec stdbuf -o0 head -c 1000 < <({} 2>/dev/null)")
    (remote / "model/weights.bin").write_bytes(newer := os.urandom(3 << 20))
    copy(remote)
    assert arrived(remote) == FILES | {"model/weights.bin": newer}


def test_a_file_that_keeps_changing_is_named_and_the_rest_arrive(remote):
    _, left = copy(remote, around=f"echo more >> {remote}/empty; {{}}")
    assert left == {"empty": "it is still being written"}
    assert arrived(remote).keys() == FILES.keys() - {"empty"}


def test_nothing_is_written_outside_the_folder_or_over_newer_work(remote, tmp_path):
    (home := tmp_path / "home").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (home / "model").symlink_to(outside)
    (home / "empty").write_text("my notes")
    names = ["../outside/a", f"{outside}/b", "model/config.json", "", "a\0", "empty"]
    files, left = copy(remote, listing=[[name, 2, 10**18] for name in [*names, transfer.PARTIAL]])
    assert not files and "is newer" in left.pop("empty") and len(left) == 6
    assert not any(outside.iterdir()) and (home / "empty").read_text() == "my notes"


def test_only_links_to_the_jobs_own_files_are_followed(remote, tmp_path, capsys):
    (tmp_path / "other").write_text("another job's")
    (remote / "last").symlink_to("model/config.json")
    (remote / "away").symlink_to(tmp_path / "other")
    (remote / "loop").symlink_to(remote)
    os.mkfifo(remote / "pipe")
    copy(remote)
    assert arrived(remote) == FILES | {"last": b"{}"}
    assert capsys.readouterr().err.count("is left out") == 3
