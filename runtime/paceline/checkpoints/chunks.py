"""Tensors of which each rank writes and reads a chunk, through torch.distributed.checkpoint.

Its `save` and `load` are not used. The first would make again a folder that a later attempt has
taken away, and the second would unpickle whatever its metadata names.
"""

import hashlib
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    default_planner,
    filesystem,
    metadata,
    planner,
    planner_helpers,
)

from paceline.checkpoints.format import CHUNKS_METADATA
from paceline.common.durable import sync_folder
from paceline.compat.shards import Chunk
from paceline.job.peers import Peers

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata"),
        *("TensorStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, v in vars(torch).items() if isinstance(v, torch.dtype))},
}


def write(folder: Path, chunks: Mapping[str, Chunk], peers: Peers) -> dict[str, str] | OSError:
    """Collective. The checksums of the files that this rank has written, or why it could not."""
    writer = filesystem.FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(peers.rank == 0, rank=peers.rank)
    plan = planner.SavePlan([_write_item(key, chunk) for key, chunk in chunks.items()])
    outcome: dict[str, str] | OSError
    results = None
    try:
        folder.mkdir(exist_ok=True)
        # A file is named after its plan's place in the list.
        named = writer.prepare_global_plan([plan] * (peers.rank + 1))[-1]
        results = writer.write_data(named, _Values(chunks)).wait()  # type: ignore[arg-type]
        outcome = _checksums(folder, f"__{peers.rank}_*")
    except (OSError, RuntimeError) as error:
        outcome = _as_os_error(error)
    own: Any = plan, results
    others = peers.swap([own, *[None] * (peers.size - 1)])
    if peers.rank or isinstance(outcome, OSError):
        return outcome
    plans, written = zip(own, *others, strict=True)
    try:
        if None not in written:
            _, whole = default_planner.create_default_global_save_plan(list(plans), False)
            writer.storage_meta = lambda: None  # type: ignore[method-assign]
            writer.finish(whole, list(written))
            sync_folder(folder)
        return outcome | _checksums(folder, CHUNKS_METADATA)
    except OSError as error:
        return error


def read(folder: Path, chunks: Mapping[str, Chunk]) -> None:
    """Fill each from the chunks that any number of ranks wrote."""
    with (folder / CHUNKS_METADATA).open("rb") as file:
        whole = _Unpickler(file).load()
    items = []
    for key, chunk in chunks.items():
        if chunk.values.numel():
            place = metadata.ChunkStorageMetadata(chunk.offsets, chunk.values.shape)
            stored = whole.state_dict_metadata[key]
            items += planner_helpers.create_read_items_for_chunk_list(key, stored, [place])
    reader = filesystem.FileSystemReader(folder)
    reader.set_up_storage_reader(whole, is_coordinator=False)
    with torch.no_grad():
        reader.read_data(planner.LoadPlan(items), _Values(chunks)).wait()  # type: ignore[arg-type]


class _Values:
    """The part of a planner that the files' writer and reader call."""

    def __init__(self, chunks: Mapping[str, Chunk]) -> None:
        self._chunks = chunks

    def resolve_data(self, item: planner.WriteItem) -> Tensor:
        return self._chunks[item.index.fqn].values

    def resolve_tensor(self, item: planner.ReadItem) -> Tensor:
        spans = zip(item.dest_offsets, item.lengths, strict=True)
        values = self._chunks[item.dest_index.fqn].values
        return values[tuple(slice(start, start + length) for start, length in spans)]

    def commit_tensor(self, item: planner.ReadItem, tensor: Tensor) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


def _write_item(key: str, chunk: Chunk) -> planner.WriteItem:
    place = metadata.ChunkStorageMetadata(chunk.offsets, chunk.values.shape)
    kind = metadata.TensorProperties(dtype=chunk.values.dtype)
    return planner.WriteItem(
        metadata.MetadataIndex(key, chunk.offsets),
        planner.WriteItemType.SHARD,
        tensor_data=planner.TensorWriteData(place, kind, chunk.shape),
    )


def _checksums(folder: Path, pattern: str) -> dict[str, str]:
    found = {}
    for path in folder.glob(pattern):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _as_os_error(error: BaseException) -> OSError:
    """torch's zip writer hides a full disk behind a complaint of its own."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause if isinstance(cause, OSError) else OSError(str(error))
