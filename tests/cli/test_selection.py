"""Which files of a project are sent."""

import os
import subprocess

import pytest

from paceline_cli.errors import CliError
from paceline_cli.submit import project
from paceline_cli.submit.selection import select
from tests.cli.test_project import OPTIONS, contents, unpacked, write


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


def git(folder, *words):
    who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run(["git", *who, *words], cwd=folder, check=True, capture_output=True)


def empty(folder, *names):
    return write(folder, dict.fromkeys(names, b""))


def sent(folder, *included):
    return {path.as_posix() for path in select(folder, included).sizes}


@pytest.mark.parametrize("where", ["a repository", "no repository", "no git"])
@pytest.mark.parametrize("configured", [False, True])
def test_all_of_gits_ignore_files_apply(tmp_path, home, monkeypatch, where, configured):
    folder = empty(tmp_path / "p", "train.py", "notes.txt", "data/a", "src/a.log", "src/keep.log")
    write(folder, {".gitignore": b"data/\n*.log", "src/.gitignore": b"!keep.log"})
    (folder / "out/plots").mkdir(parents=True)
    if configured and where != "no git":
        write(home, {".gitconfig": b"[core]\nexcludesFile = ~/mine", "mine": b"notes.*"})
    else:
        write(home, {".config/git/ignore": b"notes.*"})
    if where != "no repository":
        git(folder, "init")
        write(folder, {".git/info/exclude": b"scratch", "scratch": b""})
    if where == "no git":
        monkeypatch.setenv("PATH", os.devnull)
    assert sent(folder) == {"train.py", ".gitignore", "src/.gitignore", "src/keep.log", "out/plots"}


def test_what_git_tracks_is_sent_from_a_worktree_and_from_a_nested_repository(tmp_path):
    main = write(empty(tmp_path / "main", "p/forced.csv", "p/gone.py"), {".gitignore": b"*.csv"})
    git(main, "init")
    git(main, "add", "--force", ".")
    git(main, "commit", "-m", "all")
    git(main, "worktree", "add", "../tree")
    write(main, {".git/info/exclude": b"scratch"})
    folder = empty(tmp_path / "tree/p", "new.py", "new.csv", "scratch", "lib/a.csv", "lib/b.tmp")
    (folder / "gone.py").unlink()
    git(folder / "lib", "init")
    write(folder, {"lib/.git/info/exclude": b"*.tmp"})
    assert sent(folder) == {"forced.csv", "new.py", "lib/a.csv"}


KEY = b"-----BEGIN OPENSSH PRIVATE KEY-----%s" + b"A" * 64
SECRETS = {
    **dict.fromkeys([".env", "conf/.env.local", "Prod.ENV", "id_rsa", "tls/a.pem", ".netrc"], b""),
    **dict.fromkeys([".aws/credentials", ".ssh/config", ".docker/config.json"], b""),
    "deploy": KEY % b"\r\n",
    "project-1234.json": b'{"private_key": "%s"}' % (KEY % b"\\n"),
}
HARMLESS = {
    **dict.fromkeys(["train.py", ".env.example", "id_rsa.pub", "secrets.py", "env/a.yaml"], b""),
    **dict.fromkeys(["credentials/load.py", "tokenizer/token", "a.env/b"], b""),
    "keys.py": b'HEADING = "-----BEGIN PRIVATE KEY-----"',
}


@pytest.mark.parametrize("tracked", [False, True])
def test_secrets_stay_at_home_and_all_that_stays_is_named(tmp_path, home, capsys, tracked):
    folder = write(tmp_path / "p", SECRETS | HARMLESS)
    if tracked:
        git(folder, "init")
        git(folder, "add", ".")
    write(home, {".config/git/ignore": b"data"})
    empty(folder, "data/train.csv", "venv/pyvenv.cfg")
    assert contents(unpacked(project.read(folder, OPTIONS), tmp_path / "pod")) == HARMLESS
    secrets, ignored, environments, remedy = capsys.readouterr().err.splitlines()
    named = secrets.partition(": ")[2].split(", ")
    assert all(name.startswith(tuple(named)) for name in SECRETS)
    assert ignored == "left out, since git ignores it: data/"
    assert environments.endswith(": venv/") and "--include" in remedy


def test_a_named_file_is_sent_all_the_same_and_a_named_folder_without_its_secrets(tmp_path):
    folder = empty(tmp_path / "p", ".env", ".aws/config", ".aws/credentials", "data/a", "data/.env")
    write(folder, {".gitignore": b"data\n.gitignore"})
    assert sent(folder, ".env", "./.aws/config", "data/") == {".env", ".aws/config", "data/a"}
    notes = list(select(folder, [".env", "data", ".gitignore"]).notes())
    assert notes[:-1] == ["left out, since it may hold secrets: .aws/, data/.env"]


def test_a_folder_of_data_is_named_before_many_ignored_files(tmp_path):
    folder = empty(tmp_path / "p", "z/a.log", *(f"{n}.log" for n in range(30)))
    note, _ = select(write(folder, {".gitignore": b"*.log\nz"})).notes()
    assert ": z/, 0.log" in note and note.endswith("and 11 more")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "there is no absent"), ("../other", "within"), ("link/other", "behind a link")],
)
def test_only_what_is_in_the_project_can_be_included(tmp_path, name, cause):
    folder = empty(tmp_path, "other", "p/train.py") / "p"
    (folder / "link").symlink_to(tmp_path)
    with pytest.raises(CliError, match=cause):
        select(folder, [name])


def test_names_that_are_not_utf_8_are_ignored_or_sent_like_others(tmp_path):
    ignored, sent = os.fsdecode(b"donn\xe9es"), os.fsdecode(b"caf\xe9.py")
    write(tmp_path, {".gitignore": b"donn\xe9es\n", ignored: b"", sent: b""})
    assert sorted(map(str, select(tmp_path).sizes)) == [".gitignore", sent]
