"""What the driver needs of a library, and how that library's checkpoints get into the store."""

import errno
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypedDict

from paceline.checkpoints.format import Written
from paceline.checkpoints.shard_writer import fill_draft
from paceline.checkpoints.writer import Writer
from paceline.compat import shards
from paceline.job.peers import Peers
from paceline.job.seams import DataPlace
from paceline.training.loop import Loop

_BEST = "best"
_FULL_BYTES = 1 << 20


class RunState(TypedDict):
    """What Paceline adds to a trainer's checkpoint. Every later release must open it."""

    version: int
    place: DataPlace
    ranks: int
    """So many ranks' batches make a step, whatever the number of processes."""
    batch: int | None
    """Each one's samples in a step."""
    notes: dict[str, Any]
    """What only one of the trainers needs."""


class Adapter(Protocol):
    def stepped(self) -> Mapping[str, Any]:
        """All that a step changes, beside the model."""

    def best(self) -> list[str]:
        """The checkpoints of its own that the trainer will read again."""

    def write(self, folder: Path, state: RunState, *, alone: bool) -> Path:
        """Collective unless `alone`. Save in the library's format, and say what to open.

        A write that fails on one rank must leave no other waiting.
        """


class TrainerFormat:
    """A `Format` for the checkpointer. Training waits for it, as for the trainer's own saves."""

    is_busy = False

    def __init__(
        self,
        name: str,
        adapter: Adapter,
        loop: Loop,
        root: Path,
        state: Callable[[DataPlace], RunState],
    ) -> None:
        self._name, self._adapter, self._peers = name, adapter, loop.peers
        self._root, self._state = root, state
        self.items: Mapping[str, Any] = {"model": loop.model, **adapter.stepped()}
        self.has_shards = shards.within(loop.model)

    def save(self, place: DataPlace, writer: Writer | None) -> None:
        written = []

        def write(folder: Path, _: Peers) -> dict[str, str] | OSError:
            try:
                written.append(self._write(place, folder, alone=False))
            except Exception as error:  # Each library hides the disk's error behind its own.
                is_full = shutil.disk_usage(self._root).free < _FULL_BYTES
                return OSError(errno.ENOSPC if is_full else errno.EIO, repr(error))
            return {}

        if (draft := fill_draft(self._peers, writer, write, place["step"])) and writer:
            writer.write_now(written.pop, place["step"], draft)

    def wait(self) -> None:
        pass

    def save_alone(self, place: DataPlace, folder: Path) -> Written:
        return self._write(place, folder, alone=True)

    def _write(self, place: DataPlace, folder: Path, *, alone: bool) -> Written:
        state = self._state(place)
        # Outside the job's folder they may not be there for the next attempt.
        best = [p for p in self._adapter.best() if not Path(p).resolve().is_relative_to(self._root)]
        state["notes"][_BEST] = best
        entry = self._adapter.write(folder, state, alone=alone)
        for number, path in enumerate(best if alone or self._peers.rank == 0 else ()):
            _copy(Path(path), folder / f"{_BEST}-{number}")
        return Written(self._name, entry.name)


def bring_back_best(checkpoint: Path, state: RunState) -> None:
    for number, path in enumerate(state["notes"].get(_BEST, ())):
        _copy(checkpoint.with_name(f"{_BEST}-{number}"), Path(path))


def _copy(source: Path, target: Path) -> None:
    if target.exists() or not source.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.part")
    if source.is_dir():
        shutil.copytree(source, draft, dirs_exist_ok=True)
    else:
        shutil.copy2(source, draft)
    draft.rename(target)
