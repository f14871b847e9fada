"""Copies files from a sender into a folder, and nowhere else.

A file gets its name only once it is whole. Until then it lies in a hidden folder, from where a
later run goes on.
"""

import asyncio
import hashlib
import json
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from paceline_cli import kubectl
from paceline_cli.download import sender
from paceline_cli.errors import CliError

PARTIAL = ".paceline-partial"
Sender = Callable[[str], list[str]]
"""Gives the command that runs `sender` with this action."""
_SILENCE_SECONDS = 120
# Some file systems round a file's time to two seconds.
_SAME_TIME_NS = 2 * 10**9


class BrokenError(CliError):
    """The connection to the pod broke, so another try may do."""


@dataclass(frozen=True)
class OutputFile:
    path: str
    size: int
    modified_ns: int


async def listing(start: Sender) -> tuple[list[OutputFile], dict[str, str]]:
    """Also those that cannot be fetched, each with the reason."""
    files, refused = [], {}
    async with _talking(start("list")) as (_, reader):
        while entry := json.loads(await _in_time(reader.readuntil())):
            if len(entry) == 2:
                refused[str(entry[0])] = str(entry[1])
            else:
                files.append(OutputFile(str(entry[0]), int(entry[1]), int(entry[2])))
    return sorted(files, key=lambda file: file.path), refused


def obstacle(folder: Path, file: OutputFile) -> str | None:
    """Why it must not be written. The names come from a pod, and so may be anything."""
    parts, target = PurePosixPath(file.path).parts, folder / file.path
    plain = parts and not {"..", PARTIAL} & {*parts} and "\0" not in file.path
    if not plain or folder.resolve() not in target.resolve().parents:
        return f"it would land outside {folder}"
    if target.is_dir() or any(each.is_file() for each in target.parents):
        return "a file and a folder would have the same name"
    if target.exists() and target.stat().st_mtime_ns > file.modified_ns + _SAME_TIME_NS:
        return f"{target} is newer; move it away to get the job's"
    return None


def is_there(folder: Path, file: OutputFile) -> bool:
    with suppress(FileNotFoundError):
        found = (folder / file.path).stat()
        late = file.modified_ns - found.st_mtime_ns
        rounded = found.st_mtime_ns % 10**6 == 0
        return found.st_size == file.size and abs(late) < (_SAME_TIME_NS if rounded else 1000)
    return False


async def fetch(
    start: Sender, files: Sequence[OutputFile], folder: Path, advance: Callable[[int], object]
) -> list[OutputFile]:
    """Returns those that changed on the way. `advance` hears of all their bytes."""
    (folder / PARTIAL).mkdir(parents=True, exist_ok=True)
    parts = [folder / PARTIAL / hashlib.sha256(ascii(f).encode()).hexdigest() for f in files]
    offsets = [part.stat().st_size if part.exists() else 0 for part in parts]
    asked = [[f.path, at, f.size, f.modified_ns] for f, at in zip(files, offsets, strict=True)]
    changed = []
    async with _talking(start("send")) as (writer, reader):
        writer.write(json.dumps(asked).encode() + b"\n")
        for file, part, offset in zip(files, parts, offsets, strict=True):
            advance(offset)
            with part.open("ab") as stream:
                while left := file.size - stream.tell():
                    if not (data := await _in_time(reader.read(min(left, sender.CHUNK)))):
                        raise EOFError
                    advance(stream.write(data))
            if await _in_time(reader.readexactly(1)) == sender.WHOLE:
                os.utime(part, ns=(file.modified_ns, file.modified_ns))
                (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                part.replace(folder / file.path)
            else:
                part.unlink()
                changed.append(file)
        writer.close()
        await _in_time(reader.read(1))
    with suppress(OSError):  # it may hold parts of files that were not asked for this time
        (folder / PARTIAL).rmdir()
    return changed


async def _in_time(reading: Awaitable[bytes]) -> bytes:
    async with asyncio.timeout(_SILENCE_SECONDS):
        return await reading


@asynccontextmanager
async def _talking(
    argv: list[str],
) -> AsyncIterator[tuple[asyncio.StreamWriter, asyncio.StreamReader]]:
    pipe = asyncio.subprocess.PIPE
    with tempfile.TemporaryFile() as errors:
        try:
            async with kubectl.running(argv, stdin=pipe, stdout=pipe, stderr=errors) as process:
                assert process.stdin and process.stdout
                yield process.stdin, process.stdout
        except (EOFError, TimeoutError, ValueError, ConnectionError):
            errors.seek(0)
            said = errors.read(4096).decode(errors="replace").strip()
            raise BrokenError(f"the connection to the pod broke: {said or 'no reason'}") from None
