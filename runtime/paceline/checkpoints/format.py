"""One checkpoint on disk: a folder with `state.pt`, and a manifest that vouches for it.

Version 2 adds the shards of embedding tables. Version 3 adds the places of a stream's lanes, and
the batches that a survivor's checkpoint skips. Version 4 adds tensors that are divided between the
ranks, and models without their frozen base. Version 5 names the format, which may be a trainer's.
Every later release must open them all.
"""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch

from paceline.common.durable import durable, sync_folder
from paceline.job.seams import DataPlace

VERSION = 5
OWN = "paceline"
MANIFEST = "manifest.json"
STATE = "state.pt"
CHUNKS_METADATA = ".metadata"


class Contents(TypedDict):
    """What `state.pt` holds."""

    state: dict[str, Any]
    """The model's, and that of each object that the script named."""
    loop: DataPlace
    tables: NotRequired[dict[str, dict[str, Any]]]
    """From version 2: each table's description, in the order of their files' numbers."""
    with_gradients: NotRequired[dict[str, list[int]]]
    """For each optimiser, the numbers of the parameters that had a gradient."""
    frozen: NotRequired[dict[str, int]]
    """From version 4: the digest of each entry that is left out of the model's state."""


class Written(NamedTuple):
    """Stands for `Contents` where a trainer has filled the folder itself."""

    format: str
    entry: str
    """The file or folder in it that the trainer opens."""


def contents(
    state: dict[str, Any],
    loop: DataPlace,
    tables: dict[str, dict[str, Any]],
    frozen: dict[str, int],
    with_gradients: dict[str, list[int]],
) -> Contents:
    found = Contents(state=state, loop=loop)
    if tables:
        found["tables"] = tables
    if any(with_gradients.values()):
        found["with_gradients"] = with_gradients
    if frozen:
        found["frozen"] = frozen
    return found


class CheckpointError(RuntimeError):
    pass


class DamagedError(CheckpointError):
    """The files are not as they were written. Other errors, which may pass, are not this."""


def could_run_code(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"{folder} holds more than tensors and plain data, so Paceline did not write it. "
        "It was not loaded, because that could run code."
    )


def write(
    folder: Path,
    contents: Contents | Written,
    *,
    step: int,
    world_size: int,
    shards: Mapping[str, str],
) -> None:
    """Fill `folder`, and see it safely on disk. `shards` are the checksums of files now in it."""
    folder.mkdir(exist_ok=True)
    is_own = not isinstance(contents, Written)
    manifest = {
        "version": VERSION,
        **(contents if isinstance(contents, Written) else Written(OWN, "."))._asdict(),
        "step": step,
        "world_size": world_size,
        "sha256": {STATE: _write_state(folder, contents), **shards} if is_own else _seal(folder),
    }
    with durable(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=2).encode() + b"\n")
    sync_folder(folder)


def _write_state(folder: Path, contents: object) -> str:
    with durable(folder / STATE) as hashed:
        try:
            torch.save(contents, hashed)  # type: ignore[arg-type]
        except RuntimeError as error:
            # torch's zip writer hides a full disk behind a complaint of its own.
            raise (hashed.error or error) from None
    return hashed.digest.hexdigest()


def _seal(folder: Path) -> dict[str, str]:
    """Flush what a trainer has written, and return each file's checksum."""
    paths = sorted(path for path in folder.rglob("*") if path != folder / MANIFEST)
    files = [path for path in paths if path.is_file()]
    with ThreadPoolExecutor(4) as threads:
        checksums, _ = threads.map(_checksum, files), [*threads.map(sync_folder, paths)]
        return {str(f.relative_to(folder)): c for f, c in zip(files, checksums, strict=True)}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def entry_of(folder: Path) -> Path:
    """What to open of a checkpoint."""
    try:
        return folder / Path(json.loads((folder / MANIFEST).read_bytes())["entry"]).name
    except (OSError, ValueError, KeyError, TypeError):
        return folder


def verify(folder: Path) -> None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"{folder} has format version {manifest['version']}, and this release of Paceline "
                f"reads up to {VERSION}. Upgrade it, or use another folder."
            )
        listed, is_own = manifest["sha256"], manifest.get("format", OWN) == OWN
        for name in sorted({*listed, *[STATE] * is_own}):
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise ValueError(name)
            if _checksum(folder / name) != listed[name]:
                raise DamagedError(f"{name} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedError(f"{Path(error.filename).name} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{MANIFEST} is not a manifest") from None


def read(folder: Path, *, mapped: bool = False) -> Contents:
    """Load tensors and plain data only: a file that names any other class or function fails."""
    contents: Contents = torch.load(
        folder / STATE, map_location="cpu", weights_only=True, mmap=mapped
    )
    return contents
