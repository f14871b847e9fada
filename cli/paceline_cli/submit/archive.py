"""Packs a project as parts which, joined in order, are one `.tar.gz`.

The same files always give the same parts, and an edit changes few of them: each part is compressed
alone, and the cuts between them follow from the files' names and not from their offsets.
"""

import gzip
import hashlib
import stat
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from paceline_cli.errors import CliError

MAX_PACKED_BYTES = 50 << 20
"""The cluster keeps them in etcd, which commonly holds 2 to 8 GiB in all."""
MAX_BYTES, MAX_FILES = 200 << 20, 20_000
# The year 2000. The ZIP format, and so a wheel that is built from the project, starts in 1980.
_MTIME = 946_684_800
# Files of this size are seldom edited, so they are kept apart from the code.
_LARGE_BYTES = 1 << 20
_SLICE_BYTES = 224 << 10
# A ConfigMap holds 1 MiB.
_LEAST_PART_BYTES, _MOST_PART_BYTES = 64 << 10, 960 << 10


class Part(NamedTuple):
    data: bytes
    of_large_files: bool


class _Slice(NamedTuple):
    """A stretch of the tar file."""

    data: bytes
    packed_size: int
    rank: bytes
    """A run of slices that is too long is cut before the one of the lowest rank."""


def pack(sources: Mapping[Path, Path]) -> list[Part]:
    """`sources` has the file, link or empty folder for each path of the project."""
    try:
        return _pack(sources, {path: file.lstat().st_size for path, file in sources.items()})
    except OSError as error:
        raise CliError(f"cannot read {error.filename}: {error.strerror or error}") from None


def _pack(sources: Mapping[Path, Path], files: Mapping[Path, int]) -> list[Part]:
    if sum(files.values()) > MAX_BYTES:
        raise too_large(f"holds more than {MAX_BYTES >> 20} MiB. {_largest(files)}")
    large: list[_Slice] = []
    small: list[_Slice] = []
    for path in sorted(files):
        (large if files[path] >= _LARGE_BYTES else small).extend(_slices(sources[path], path))
    small.append(_Slice(bytes(2 * tarfile.BLOCKSIZE), 0, b"\xff" * 33))  # a tar file's end
    parts = [
        Part(gzip.compress(b"".join(each.data for each in run), 6, mtime=0), slices is large)
        for slices in (large, small)
        for run in _runs(slices, _part_bytes(slices))
    ]
    if sum(len(part.data) for part in parts) > MAX_PACKED_BYTES:
        limit = f"{MAX_PACKED_BYTES >> 20} MiB"
        raise too_large(f"takes more than {limit} when compressed. {_largest(files)}")
    return parts


def _slices(file: Path, path: Path) -> Iterator[_Slice]:
    entry = _entry(file, path.as_posix())
    for start in range(0, len(entry), _SLICE_BYTES):
        data = entry[start : start + _SLICE_BYTES]
        rank = hashlib.sha256(b"%d %s" % (start, bytes(path))).digest()
        yield _Slice(data, len(zlib.compress(data, 1)), rank)


def _entry(file: Path, name: str) -> bytes:
    """Without its owner and its times."""
    member, mode, data = tarfile.TarInfo(name), file.lstat().st_mode, b""
    if stat.S_ISLNK(mode):
        member.type, member.linkname = tarfile.SYMTYPE, str(file.readlink())
    elif stat.S_ISDIR(mode):
        member.type = tarfile.DIRTYPE
    else:
        data = file.read_bytes()
    member.mode = 0o755 if member.isdir() or mode & 0o100 else 0o644
    member.size, member.mtime = len(data), _MTIME
    return member.tobuf() + data + bytes(-len(data) % tarfile.BLOCKSIZE)


def _part_bytes(slices: Sequence[_Slice]) -> int:
    """Small parts make an edit cheap, but a pod mounts each. A power of two seldom changes."""
    sixteenth = 1 << (sum(each.packed_size for each in slices) // 16).bit_length()
    return min(max(sixteenth, _LEAST_PART_BYTES), _MOST_PART_BYTES)


def _runs(slices: Sequence[_Slice], most: int) -> Iterator[Sequence[_Slice]]:
    if len(slices) > 1 and sum(each.packed_size for each in slices) > most:
        cut = min(range(1, len(slices)), key=lambda place: slices[place].rank)
        yield from _runs(slices[:cut], most)
        yield from _runs(slices[cut:], most)
    elif slices:
        yield slices


def _largest(sizes: Mapping[Path, int]) -> str:
    tops: Counter[str] = Counter()
    for path, size in sizes.items():
        tops[path.parts[0]] += size
    named = (f"{name} ({size / 2**20:.0f} MiB)" for name, size in tops.most_common(3))
    return f"The largest parts are {', '.join(named)}"


def too_large(why: str) -> CliError:
    return CliError(
        f"the project {why}. Add what the job does not need to .gitignore, and put data on a "
        "volume (--volume)"
    )
