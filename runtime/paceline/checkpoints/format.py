"""One checkpoint on disk: a folder with `state.pt`, and a manifest that vouches for it.

Version 2 adds the shards of embedding tables. Version 3 adds the places of a stream's lanes, and
the batches that a survivor's checkpoint skips. Version 4 adds tensors that are divided between the
ranks, and models without their frozen base. Every later release must open them all.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from paceline.common.durable import durable, sync_folder
from paceline.job.seams import DataPlace

VERSION = 4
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
    contents: Contents,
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
        "version": VERSION,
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


def read(folder: Path, *, mapped: bool = False) -> Contents:
    """Load tensors and plain data only: a file that names any other class or function fails."""
    contents: Contents = torch.load(
        folder / STATE, map_location="cpu", weights_only=True, mmap=mapped
    )
    return contents
