"""Packs a project's folder. The same files always give the same bytes."""

import gzip
import io
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from paceline_cli.errors import CliError

MAX_PACKED_BYTES = 50 << 20
"""The cluster keeps them in etcd, which commonly holds 2 to 8 GiB in all."""
MAX_BYTES, MAX_FILES = 200 << 20, 20_000
# The year 2000. The ZIP format, and so a wheel that is built from the project, starts in 1980.
_MTIME = 946_684_800
_NEVER = (".git", "__pycache__")
_Rules = Sequence[tuple[Path, GitIgnoreSpec]]
"""The .gitignore files that apply, each with its folder, the outermost first."""


def list_files(folder: Path) -> dict[Path, int]:
    """The size of each file, link and empty folder to send, by its path in the project."""
    folder, sizes = folder.resolve(), dict[Path, int]()
    try:
        for path in _walk(folder, _rules_above(folder)):
            sizes[path.relative_to(folder)] = path.lstat().st_size
            if len(sizes) > MAX_FILES:
                most = Counter(each.parts[0] for each in sizes).most_common(1)[0][0]
                raise _too_large(f"has more than {MAX_FILES:,} files, most of them in {most}")
    except OSError as error:
        raise CliError(f"cannot read {error.filename}: {error.strerror}") from None
    if sum(sizes.values()) > MAX_BYTES:
        raise _too_large(f"holds more than {MAX_BYTES >> 20} MiB. {_largest(sizes)}")
    return sizes


def pack(folder: Path, files: Mapping[Path, int]) -> bytes:
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for path in files:
            try:
                archive.add(folder / path, path.as_posix(), recursive=False, filter=_plain)
            except OSError as error:
                raise CliError(f"cannot read {folder / path}: {error.strerror or error}") from None
            if packed.tell() > MAX_PACKED_BYTES:
                limit = f"{MAX_PACKED_BYTES >> 20} MiB"
                raise _too_large(f"takes more than {limit} when compressed. {_largest(files)}")
    return packed.getvalue()


def _walk(folder: Path, rules: _Rules) -> Iterator[Path]:
    rules = [*rules, *_rules_in(folder)]
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name in _NEVER or _is_ignored(path, is_folder, rules):
            continue
        if not is_folder:
            if path.is_file() or path.is_symlink():
                yield path
        elif not any(path.iterdir()):
            yield path
        elif not (path / "pyvenv.cfg").exists():  # a virtual environment works only where it is
            yield from _walk(path, rules)


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for home, spec in reversed(rules):
        name = path.relative_to(home).as_posix() + "/" * is_folder
        if (matched := spec.check_file(name).include) is not None:
            return matched
    return False


def _rules_above(folder: Path) -> _Rules:
    """Those of the repository that the folder lies in."""
    root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    above = (each for each in reversed(folder.parents) if each.is_relative_to(root))
    return [*_rules_in(root, ".git/info/exclude"), *(r for each in above for r in _rules_in(each))]


def _rules_in(folder: Path, name: str = ".gitignore") -> _Rules:
    if not (file := folder / name).is_file():
        return []
    lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    try:
        return [(folder, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise CliError(f"{file}: {error}") from None


def _plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
    member.mtime, member.uid, member.gid, member.uname, member.gname = _MTIME, 0, 0, "", ""
    return member


def _largest(sizes: Mapping[Path, int]) -> str:
    tops: Counter[str] = Counter()
    for path, size in sizes.items():
        tops[path.parts[0]] += size
    named = (f"{name} ({size / 2**20:.0f} MiB)" for name, size in tops.most_common(3))
    return f"The largest parts are {', '.join(named)}"


def _too_large(why: str) -> CliError:
    return CliError(
        f"the project {why}. Add what the job does not need to .gitignore, and put data on a "
        "volume (--volume)"
    )
