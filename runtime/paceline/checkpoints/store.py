"""A job's folder of checkpoints, with one writer at a time.

A writer owns a hidden folder in it. It adds a checkpoint by renaming it out of that folder, and
removes one by renaming it in. A later writer starts by taking that folder away. So a worker that
outlives its attempt, on a node that was cut off, can change nothing: its renames fail, and the file
system itself decides the race, with no lock or lease.
"""

import contextlib
import errno
import hashlib
import re
import shutil
import sys
import uuid
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from paceline.checkpoints import format
from paceline.checkpoints.format import CheckpointError, DamagedError
from paceline.common.durable import durable, sync_folder
from paceline.common.log import logger

_STEP = re.compile(r"step-(\d+)")
_WRITER = re.compile(r"\.writer-(\d+)-([0-9a-f]*)-(\d+)-[0-9a-f]+")

Payload = format.Contents | format.Written


class SupersededError(CheckpointError):
    pass


@dataclass(frozen=True)
class Draft:
    """Where a checkpoint is put together. Other ranks may write their shards there first."""

    folder: Path
    shards: dict[str, str] = field(default_factory=dict)
    """The checksum of each file that they wrote."""


@dataclass(frozen=True)
class _Writer:
    folder: Path
    generation: int
    job: str
    attempt: int

    def follows(self, other: "_Writer") -> bool:
        """Within a job the later attempt wins, whenever it came. Otherwise the later arrival."""
        if self.job and self.job == other.job and self.attempt != other.attempt:
            return self.attempt > other.attempt
        return (self.generation, self.folder) > (other.generation, other.folder)


def steps_in(root: Path) -> list[tuple[int, Path]]:
    """The checkpoints, newest first."""
    matches = ((_STEP.fullmatch(path.name), path) for path in root.glob("step-*"))
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


class Store:
    def __init__(self, root: Path, *, job: str = "", attempt: int = 0) -> None:
        """Become the folder's one writer."""
        self.root = root
        root.mkdir(parents=True, exist_ok=True)
        earlier = self._writers()
        generation = 1 + max((writer.generation for writer in earlier), default=0)
        job = job and hashlib.sha256(job.encode()).hexdigest()[:16]
        self.own = root / f".writer-{generation}-{job}-{attempt}-{uuid.uuid4().hex[:8]}"
        self._me = me = _Writer(self.own, generation, job, attempt)
        if any(other.follows(me) for other in earlier):
            raise self._superseded()
        try:
            # Renaming, unlike making a folder, works on a disk that a killed write has filled.
            earlier[0].folder.rename(self.own)
        except (IndexError, FileNotFoundError):
            self.own.mkdir()
        for remains in self.own.iterdir():
            shutil.rmtree(remains, ignore_errors=True)
        others = [writer for writer in self._writers() if writer != me]
        if any(other.follows(me) for other in others):
            shutil.rmtree(self.own, ignore_errors=True)
            raise self._superseded()
        for other in others:
            with contextlib.suppress(FileNotFoundError):
                self._discard(other.folder)

    def steps(self) -> list[tuple[int, Path]]:
        return steps_in(self.root)

    def newest_sound(self, ignoring: Container[Path] = ()) -> Path | None:
        """The newest checkpoint that is whole. Damaged ones above it are set aside, not deleted."""
        damaged = []
        for folder in (folder for _, folder in self.steps() if folder not in ignoring):
            try:
                format.verify(folder)
            except DamagedError as error:
                damaged.append((folder, error))
                continue
            for other, problem in damaged:
                aside = other.rename(f"{other}.damaged-{uuid.uuid4().hex[:8]}")
                logger.warning("%s is damaged: %s. Moved it to %s", other, problem, aside.name)
            return folder
        if damaged:
            problems = "; ".join(f"{folder.name}: {error}" for folder, error in damaged)
            raise CheckpointError(
                f"every checkpoint in {self.root} is damaged ({problems}). Restore one from a "
                "backup, or remove them to train from the start."
            )
        return None

    def draft(self) -> Draft:
        return Draft(self.own / uuid.uuid4().hex)

    def add(
        self,
        contents: Payload,
        *,
        step: int,
        world_size: int,
        keep: int,
        draft: Draft | None = None,
    ) -> Path:
        """Write a checkpoint. The newest one before it stays until it is complete."""
        final, draft = self.root / f"step-{step:09d}", draft or self.draft()
        try:
            while not self._try_write(draft, final, contents, step=step, world_size=world_size):
                pass
            for _, old in self.steps()[keep:]:
                self._discard(old)
        except OSError:
            self._check_owner()
            raise
        finally:
            shutil.rmtree(draft.folder, ignore_errors=True)
        return final

    def add_beside(self, contents: Payload, draft: Draft, *, step: int, world_size: int) -> None:
        """For a survivor. It removes none, since rank 0 may be adding the same step just now."""
        try:
            self.add(contents, step=step, world_size=world_size, keep=sys.maxsize, draft=draft)
        except OSError:
            if step not in dict(self.steps()):
                raise

    def put(self, name: str, data: bytes) -> None:
        """Write a small file beside the checkpoints, whole or not at all."""
        self._check_owner()
        with durable(draft := self.own / name) as file:
            file.write(data)
        draft.replace(self.root / name)
        sync_folder(self.root)

    def remove(self, step: int) -> None:
        if folder := dict(self.steps()).get(step):
            self._discard(folder)

    def make_room(self, error: OSError) -> bool:
        """After a write has failed: whether the disk was full, and a checkpoint could be spared."""
        self._check_owner()
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(self.steps()) < 2:
            return False
        oldest = self.steps()[-1][1]
        logger.warning("the disk is full: removing %s to make room", oldest)
        self._discard(oldest)
        return True

    def _try_write(
        self, draft: Draft, final: Path, contents: Payload, *, step: int, world_size: int
    ) -> bool:
        """False if it is worth trying again."""
        try:
            format.write(
                draft.folder, contents, step=step, world_size=world_size, shards=draft.shards
            )
            self._check_owner()
            draft.folder.rename(final)
        except OSError as error:
            if self.make_room(error):
                return False
            raise
        sync_folder(self.root)
        return True

    def _check_owner(self) -> None:
        """A trainer makes the folders that it writes in, so also one that was taken away."""
        if not self.own.exists() or any(other.follows(self._me) for other in self._writers()):
            raise self._superseded() from None

    def _discard(self, folder: Path) -> None:
        shutil.rmtree(folder.rename(self.own / uuid.uuid4().hex), ignore_errors=True)

    def _writers(self) -> list[_Writer]:
        matches = (_WRITER.fullmatch(path.name) for path in self.root.iterdir())
        return [_Writer(self.root / m[0], int(m[1]), m[2], int(m[3])) for m in matches if m]

    def _superseded(self) -> SupersededError:
        return SupersededError(
            f"a later attempt, or another job, has taken over {self.root}, so this worker stops. "
            "Give each job its own checkpoint folder."
        )
