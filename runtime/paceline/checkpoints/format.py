"""One checkpoint on disk: a folder with `state.pt`, and a manifest that vouches for it.

Version 2 adds the shards of embedding tables. A checkpoint without any is written as version 1.
Every later release must open every version written here.
"""

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

VERSION = 2
MANIFEST = "manifest.json"
STATE = "state.pt"


class CheckpointError(RuntimeError):
    pass


class DamagedError(CheckpointError):
    """The files are not as they were written. Other errors, which may pass, are not this."""


def write(
    folder: Path,
    contents: dict[str, Any],
    *,
    step: int,
    world_size: int,
    shards: Mapping[str, str],
) -> None:
    """Fill `folder`, and see it safely on disk. `shards` are the checksums of files now in it."""
    folder.mkdir(exist_ok=True)
    with durable(folder / STATE) as hashed:
        try:
            torch.save(contents, hashed)  # type: ignore[arg-type]
        except RuntimeError as error:
            # torch's zip writer hides a full disk behind a complaint of its own.
            raise (hashed.error or error) from None
    manifest = {
        "version": VERSION if shards else 1,
        "step": step,
        "world_size": world_size,
        "sha256": {STATE: hashed.digest.hexdigest(), **shards},
    }
    with durable(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=2).encode() + b"\n")
    sync_folder(folder)


def verify(folder: Path) -> None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"{folder} has format version {manifest['version']}, and this release of Paceline "
                f"reads up to {VERSION}. Upgrade it, or use another folder."
            )
        for name in (STATE, *sorted(set(manifest["sha256"]) - {STATE})):
            with (folder / Path(name).name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"][name]:
                    raise DamagedError(f"{name} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedError(f"{Path(error.filename).name} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{MANIFEST} is not a manifest") from None


def read(folder: Path) -> dict[str, Any]:
    """Load tensors and plain data only: a file that names any other class or function fails."""
    contents: dict[str, Any] = torch.load(folder / STATE, map_location="cpu", weights_only=True)
    return contents


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def durable(path: Path) -> Iterator["Hashing"]:
    """A new file, which is on disk once the block has ended."""
    with path.open("wb") as file:
        yield Hashing(file)
        file.flush()
        os.fsync(file.fileno())


class Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digest = hashlib.sha256()
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = error
            raise

    def flush(self) -> None:
        pass
