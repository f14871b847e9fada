"""Which files of a folder git would not track."""

import os
import subprocess
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pathspec import GitIgnoreSpec

from paceline_cli.errors import CliError

# A hook sets these for its own repository, and they would apply to a nested one too.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class Rules(Protocol):
    def ignores(self, path: Path, is_folder: bool) -> bool: ...

    def within(self, folder: Path) -> "Rules":
        """The rules for what is in a folder that these do not ignore."""


def rules_of(folder: Path) -> Rules:
    """Git's own answer in a repository. Elsewhere, or without git, the ignore files are read."""
    root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    if root and (listed := _list(folder)):
        return listed
    root = root or folder
    general = [*_read(root, _global_file(folder)), *_read(root, root / ".git/info/exclude")]
    homes = (each for each in reversed((folder, *folder.parents)) if each.is_relative_to(root))
    return _Patterns([*general, *(r for each in homes for r in _read(each, each / ".gitignore"))])


@dataclass(frozen=True)
class _Listed:
    paths: set[str]
    """What git tracks or would add, and the folders above."""

    def ignores(self, path: Path, is_folder: bool) -> bool:
        if _spelling(path) in self.paths:
            return False
        # Git has no opinion of a folder that holds no file, and a script may expect it.
        return not is_folder or any(files for _, _, files in os.walk(path))

    def within(self, folder: Path) -> Rules:
        return rules_of(folder) if (folder / ".git").exists() else self


@dataclass(frozen=True)
class _Patterns:
    specs: Sequence[tuple[Path, GitIgnoreSpec]]
    """Each with the folder to which it applies, the weakest first."""

    def ignores(self, path: Path, is_folder: bool) -> bool:
        for home, spec in reversed(self.specs):
            # As the ignore file was read, whatever the locale. Some matchers take only real text.
            name = os.fsencode(path.relative_to(home).as_posix()).decode(errors="replace")
            if (matched := spec.check_file(name + "/" * is_folder).include) is not None:
                return matched
        return False

    def within(self, folder: Path) -> Rules:
        if (folder / ".git").exists() and (listed := _list(folder)):
            return listed
        return _Patterns([*self.specs, *_read(folder, folder / ".gitignore")])


def _list(folder: Path) -> _Listed | None:
    names = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if names is None:
        return None
    files = [Path(name) for name in names.split("\0") if name]
    return _Listed({_spelling(folder / each) for file in files for each in (file, *file.parents)})


def _spelling(path: Path) -> str:
    """On macOS, git and the file system may write an accent in different ways."""
    return unicodedata.normalize("NFC", str(path))


def _global_file(folder: Path) -> Path:
    if named := _git(folder, "config", "--path", "core.excludesFile"):
        return Path(named.removesuffix("\n"))
    default = os.path.expanduser("~/.config")  # noqa: PTH111 (Path's raises for a user with no home)
    return Path(os.environ.get("XDG_CONFIG_HOME") or default, "git/ignore")


def _git(folder: Path, *words: str) -> str | None:
    """None if there is no git, or it has no answer."""
    env = {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}
    try:
        done = subprocess.run(["git", *words], cwd=folder, env=env, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout)


def _read(home: Path, file: Path) -> list[tuple[Path, GitIgnoreSpec]]:
    if not file.is_file():
        return []
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    try:
        return [(home, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise CliError(f"{file}: {error}") from None
