"""Chooses the files of a project that are sent, and keeps the reason for each that is not."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from paceline_cli.errors import CliError
from paceline_cli.submit import archive, credentials, ignoring

_NEVER = (".git", "__pycache__")
_MOST_NAMED = 20


class Reason(StrEnum):
    SECRET = "it may hold secrets"
    IGNORED = "git ignores it"
    ENVIRONMENT = "a virtual environment works only where it was made"


@dataclass
class Selection:
    """Paths are relative to the folder."""

    folder: Path
    sizes: dict[Path, int] = field(default_factory=dict)
    """Of each file, link and empty folder to send."""
    left_out: dict[Path, Reason] = field(default_factory=dict)

    def why_not(self, path: Path) -> Reason | None:
        return next(filter(None, map(self.left_out.get, (path, *path.parents))), None)

    def notes(self) -> Iterator[str]:
        """A line for each reason. Secrets are all named, and of the rest the most prominent."""
        for reason in Reason:
            paths = [path for path, why in self.left_out.items() if why is reason]
            paths.sort(key=lambda path: (len(path.parts), not (self.folder / path).is_dir(), path))
            named = paths if reason is Reason.SECRET else paths[:_MOST_NAMED]
            names = [path.as_posix() + "/" * (self.folder / path).is_dir() for path in named]
            more = f" and {len(paths) - len(named)} more" if paths != named else ""
            if names:
                yield f"left out, since {reason}: {', '.join(names)}{more}"
        if self.left_out:
            yield "--include PATH sends one all the same"


def select(folder: Path, included: Sequence[str] = ()) -> Selection:
    """A file in `included` is sent whatever it is. So is a folder, but for the secrets in it."""
    chosen = Selection(folder.resolve())
    try:
        _add_contents(chosen, chosen.folder, ignoring.rules_of(chosen.folder))
        for name in included:
            path = _within(chosen.folder, name)
            chosen.left_out.pop(path.relative_to(chosen.folder), None)
            _add(chosen, path, None)
    except OSError as error:
        raise CliError(f"cannot read {error.filename}: {error.strerror}") from None
    chosen.left_out = {p: why for p, why in chosen.left_out.items() if p not in chosen.sizes}
    return chosen


def _add_contents(chosen: Selection, folder: Path, rules: ignoring.Rules | None) -> None:
    for path in sorted(folder.iterdir()):
        if path.name not in _NEVER and (path.is_symlink() or path.is_file() or path.is_dir()):
            if reason := _reason(path, rules):
                chosen.left_out[path.relative_to(chosen.folder)] = reason
            else:
                chosen.left_out.pop(path.relative_to(chosen.folder), None)
                _add(chosen, path, rules)


def _add(chosen: Selection, path: Path, rules: ignoring.Rules | None) -> None:
    if _is_folder(path) and any(path.iterdir()):
        _add_contents(chosen, path, rules and rules.within(path))
        return
    chosen.sizes[path.relative_to(chosen.folder)] = path.lstat().st_size
    if len(chosen.sizes) > archive.MAX_FILES:
        most = Counter(each.parts[0] for each in chosen.sizes).most_common(1)[0][0]
        raise archive.too_large(
            f"has more than {archive.MAX_FILES:,} files, most of them in {most}"
        )


def _reason(path: Path, rules: ignoring.Rules | None) -> Reason | None:
    is_folder, is_link = _is_folder(path), path.is_symlink()
    # Of a link only the name of its target is sent, which may be a secret that the pod mounts.
    if not is_link and credentials.is_named_as_secret(path, is_folder):
        return Reason.SECRET
    if rules and rules.ignores(path, is_folder):
        return Reason.IGNORED
    if is_folder:
        return Reason.ENVIRONMENT if (path / "pyvenv.cfg").exists() else None
    return Reason.SECRET if not is_link and credentials.holds_private_key(path) else None


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _within(folder: Path, name: str) -> Path:
    path = Path(os.path.normpath(folder / name))
    if not (path.is_relative_to(folder) and (path.is_symlink() or path.is_file() or path.is_dir())):
        raise CliError(f"--include takes a path within {folder}, and there is no {name} in it")
    if path.parent.resolve() != path.parent:
        raise CliError(f"--include {name} lies behind a link, and links are sent as they are")
    return path
