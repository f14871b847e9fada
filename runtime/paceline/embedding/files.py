"""Rows on disk, as a pair of NumPy files: `ids.npy` and `rows.npy`, in the same order.

A checkpoint has a pair for each rank, with the optimiser's state. An export has one pair, with the
weights alone, and `table.json`. Every later release must open every version written here.
"""

import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from paceline.common.durable import Hashing, durable, sync_folder
from paceline.embedding.channel import Channel
from paceline.embedding.keys import Ints, Rows
from paceline.embedding.shard import Shard
from paceline.hardware import devices

EXPORT_VERSION = 1
_SETTINGS, _IDS, _ROWS = "table.json", "ids.npy", "rows.npy"

Pair = tuple[Path, Path]


def pair_at(stem: Path) -> Pair:
    return Path(f"{stem}.{_IDS}"), Path(f"{stem}.{_ROWS}")


class Frozen:
    """A shard as it is now, to be written while training changes it."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._old = shard, shard.keep_old_rows()

    def write(self, stem: Path) -> dict[str, str]:
        shard, pair, done = self._shard, pair_at(stem), 0
        devices.of(shard.layout.device).activate()
        with _new_pair(pair, self._old.count, shard.layout.width, shard.dtype) as files:
            for keys, rows in shard.chunks(self._old.count):
                self._old.put_back(done, rows)  # That also mends a row that was read in mid-update.
                _append(files, keys, rows)
                done += len(keys)
        return {path.name: file.digest.hexdigest() for path, file in zip(pair, files, strict=True)}

    def close(self) -> None:
        self._shard.forget_old_rows()


def read_into(shard: Shard, pair: Pair, *, width: int, rank: int) -> None:
    """Add the rows that this rank owns, a piece at a time."""
    ids, rows = _open(pair[0]), _open(pair[1])
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(f"{pair[0]} must hold a row of integers, not {ids.dtype} {ids.shape}")
    if rows.shape != (len(ids), width) or rows.dtype.kind != "f":
        raise ValueError(
            f"{pair[1]} must hold floats of shape {(len(ids), width)}, "
            f"not {rows.dtype} {rows.shape}"
        )
    for start in range(0, len(ids), shard.chunk_rows):
        keys = np.array(ids[start : start + shard.chunk_rows]).astype(np.int64)
        own = np.flatnonzero(shard.division.owners(keys) == rank)
        shard.insert(keys[own], np.asarray(rows[start + own]))


def open_export(folder: Path) -> tuple[dict[str, Any], Pair]:
    try:
        settings = json.loads((folder / _SETTINGS).read_bytes())
        newer = settings["version"] > EXPORT_VERSION
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"{folder} is not an exported table: no {_SETTINGS}") from None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / _SETTINGS} is not a JSON object with a version") from None
    if newer:
        raise ValueError(
            f"{folder} has format version {settings['version']}, and this release of Paceline "
            f"reads up to {EXPORT_VERSION}. Upgrade it."
        )
    return settings, (folder / _IDS, folder / _ROWS)


def export(shard: Shard, channel: Channel, folder: Path, settings: dict[str, Any]) -> None:
    """Collective. Rank 0 writes, so the folder need not be shared. It appears whole, or not."""
    counts = [int(count) for count in channel.agree([len(shard)])[:, 0]]
    draft = folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}")
    files: list[Hashing] = []

    def begin() -> None:
        _check_replaceable(folder)
        _clear_remains(folder)
        draft.mkdir(parents=True)
        cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
        with durable(draft / _SETTINGS) as file:
            file.write(json.dumps({"version": EXPORT_VERSION, **settings}).encode() + b"\n")
        pair = _new_pair((draft / _IDS, draft / _ROWS), sum(counts), shard.layout.dim, shard.dtype)
        files.extend(writing.enter_context(pair))

    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as writing:
        _on_first(channel, begin)
        for keys, weights in _bring_to_first(shard, channel, counts):
            _on_first(channel, _append, files, keys, weights)
        _on_first(channel, writing.close)
        _on_first(channel, _put_in_place, draft, folder)


def _bring_to_first(shard: Shard, channel: Channel, counts: list[int]) -> Iterator[Any]:
    """One rank's chunk at a time, so that rank 0 needs no more memory in a larger job."""
    dim, none = shard.layout.dim, [0] * channel.size
    nothing = np.empty(0, dtype=np.int64), np.empty((0, dim), dtype=shard.dtype)
    own = shard.chunks(counts[channel.rank])
    for rank, count in enumerate(counts):
        for start in range(0, count, shard.chunk_rows):
            keys, rows = next(own) if rank == channel.rank else nothing
            sends, receives = [len(keys), *none[1:]], none.copy()
            receives[rank] = min(shard.chunk_rows, count - start) if channel.rank == 0 else 0
            yield (
                channel.swap_ints(keys, sends, receives),
                channel.swap(torch.from_numpy(rows[:, :dim]), sends, receives).numpy(),
            )


def _on_first(channel: Channel, action: Callable[..., object], *args: Any) -> None:
    failure = None
    try:
        if channel.rank == 0:
            action(*args)
    except Exception as error:
        failure = error
    channel.agree([], failure)


def _check_replaceable(folder: Path) -> None:
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if names and names != {_SETTINGS, _IDS, _ROWS}:
        raise FileExistsError(f"{folder} holds more than an exported table; name a new folder")


def _clear_remains(folder: Path) -> None:
    """Of exports that were killed. One that had moved the last export aside gives it back."""
    remains = re.compile(rf"\.{re.escape(folder.name)}-[0-9a-f]{{8}}(-replaced)?")
    for path in folder.parent.glob(".*"):
        if match := remains.fullmatch(path.name):
            if match[1] and not folder.exists():
                path.rename(folder)
            shutil.rmtree(path, ignore_errors=True)


def _put_in_place(draft: Path, folder: Path) -> None:
    sync_folder(draft)
    earlier = Path(f"{draft}-replaced")
    if folder.exists():
        folder.rename(earlier)
    draft.rename(folder)
    sync_folder(folder.parent)
    shutil.rmtree(earlier, ignore_errors=True)


@contextlib.contextmanager
def _new_pair(pair: Pair, count: int, width: int, dtype: np.dtype[Any]) -> Iterator[list[Hashing]]:
    with durable(pair[0]) as ids, durable(pair[1]) as rows:
        for file, kind, shape in (ids, np.dtype(np.int64), (count,)), (rows, dtype, (count, width)):
            header = {"descr": kind.str, "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(file, header)
        yield [ids, rows]


def _append(files: list[Hashing], keys: Ints, rows: Rows) -> None:
    files[0].write(keys.tobytes())
    files[1].write(rows.tobytes())


def _open(path: Path) -> Any:
    try:
        return npy.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole NumPy array of numbers: {error}") from None
