"""Packs a project's folder. The same files always give the same bytes."""

import gzip
import io
import tarfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from paceline_cli.errors import CliError

MAX_PACKED_BYTES = 50 << 20
"""The cluster keeps them in etcd, which commonly holds 2 to 8 GiB in all."""
MAX_BYTES, MAX_FILES = 200 << 20, 20_000
# The year 2000. The ZIP format, and so a wheel that is built from the project, starts in 1980.
_MTIME = 946_684_800


def pack(folder: Path, files: Mapping[Path, int]) -> bytes:
    if sum(files.values()) > MAX_BYTES:
        raise too_large(f"holds more than {MAX_BYTES >> 20} MiB. {_largest(files)}")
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
                raise too_large(f"takes more than {limit} when compressed. {_largest(files)}")
    return packed.getvalue()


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


def too_large(why: str) -> CliError:
    return CliError(
        f"the project {why}. Add what the job does not need to .gitignore, and put data on a "
        "volume (--volume)"
    )
