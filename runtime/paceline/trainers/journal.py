"""`resume.json`: where a trainer's newest whole checkpoints are, so that a restart finds them.

The checkpoints themselves are in the trainer's own format. Every later release must open every
version written here.
"""

import contextlib
import json
import os
import shutil
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from paceline.checkpoints.format import CheckpointError
from paceline.common.durable import durable, sync_folder
from paceline.common.log import logger
from paceline.job.peers import Peers
from paceline_core.contract import env

VERSION = 1
_OWN_KEPT = 2


@dataclass
class _Record:
    version: int = VERSION
    script: str = field(default_factory=lambda: Path(sys.argv[0]).name)
    job: str = field(default_factory=lambda: os.environ.get(env.JOB_UID, ""))
    attempt: int = field(default_factory=lambda: int(os.environ.get(env.ATTEMPT) or 0))
    began_from: str | None = None
    """The checkpoint that the script itself had named."""
    finished: bool = False
    saves: list[tuple[int, str]] = field(default_factory=list)
    """Each one's step and path. The newest comes first."""


class Journal:
    """That of one training run. Rank 0 reads and writes it."""

    def __init__(self, peers: Peers, number: int, trainers_folder: str | None) -> None:
        """`number` counts the runs of this process, since a script may train more than once."""
        jobs_folder = os.environ.get(env.CHECKPOINT_DIR)
        self.lasting = bool(jobs_folder)
        """Whether the job has a checkpoint folder. If not, only a stop on SIGTERM is noted."""
        self.root = Path(peers.from_first(jobs_folder or trainers_folder or ".")).resolve()
        self.folder = self.root / f"paceline-run-{number}"
        self._file, self._peers, self._record = self.folder / "resume.json", peers, _Record()
        self._chosen: Path | None = None

    def choose(self, named: str | os.PathLike[str] | None) -> Path | None:
        """Collective. The checkpoint to go on from, if there is a later one than `named`."""
        given = str(Path(named).resolve()) if named else None
        record = self._peers.from_first(self._read() if self._peers.rank == 0 else None)
        if isinstance(record, str):
            raise CheckpointError(record)
        if record is None or not self._goes_on(record, given):
            self._record = _Record(began_from=given)
            return None
        self._record = _Record(began_from=record.began_from, saves=record.saves)
        paths = [Path(path) for _, path in record.saves]
        seen = zip(*self._peers.gather([path.exists() for path in paths]), strict=True)
        if found := next((p for p, ranks in zip(paths, seen, strict=True) if all(ranks)), None):
            self._chosen = found
        elif lost := next(filter(self.holds, paths), None):
            raise CheckpointError(
                f"not all ranks can see {lost}. They must share the folder. To train from the "
                f"start, remove {self.folder}."
            )
        elif paths:
            self._say(f"{paths[0]} is gone, and {self.folder} holds no checkpoint yet")
        return found

    def began_from(self, start: str | None) -> bool:
        """Whether the saves are of a run with this start. If not, they are forgotten."""
        if start != self._record.began_from:
            self._record, self._chosen = _Record(began_from=start), None
        return self._chosen is not None

    def announce(self, more: str = "") -> None:
        if self._chosen:
            fresh = f"To train from the start, remove {self.folder}."
            self._say(f"resuming from {self._chosen}. {more}{more and ' '}{fresh}")

    def holds(self, path: Path) -> bool:
        """Whether it will outlast this process's machine."""
        return path.resolve().is_relative_to(self.root)

    def add(self, step: int, path: Path) -> None:
        """Once all ranks have written it. Older ones of Paceline's own make way."""
        if self._peers.rank == 0:
            self._add(step, path)

    def add_alone(self, step: int, path: Path) -> None:
        """From a rank that has outlived its peers. Only rank 0 has followed the saves."""
        there, own = self._read(), self._record
        if isinstance(there, _Record) and (there.job, there.attempt) == (own.job, own.attempt):
            own.saves = there.saves if there.began_from == own.began_from else own.saves
        self._add(step, path)

    def make_folder(self) -> None:
        if self._peers.rank == 0:
            with contextlib.suppress(OSError):  # The first save will say so.
                self.folder.mkdir(parents=True, exist_ok=True)

    def _add(self, step: int, path: Path) -> None:
        path = path.resolve()
        for file in (*path.rglob("*"), path, path.parent):
            sync_folder(file)
        saves = [(step, str(path)), *(save for save in self._record.saves if save[1] != str(path))]
        own = [save for save in saves if self._is_own(save[1])]
        theirs = [save for save in saves if save not in own]
        kept = own[:_OWN_KEPT] + [save for save in theirs if save[0] == theirs[0][0]]
        self._record.saves = [save for save in saves if save in kept]
        self._write()
        for _, old in own[_OWN_KEPT:]:
            _remove(self.folder / Path(old).relative_to(self.folder).parts[0])

    def finish(self) -> None:
        if self._peers.rank == 0 and self._record.saves:
            self._record.finished = True
            self._write() if self.lasting else _remove(self.folder)

    def _goes_on(self, record: _Record, given: str | None) -> bool:
        """A script that names another checkpoint than where it began, or its newest, means it."""
        if not self.lasting and record.script != self._record.script:
            return False
        newest = [path for _, path in record.saves if not self._is_own(path)]
        return given is None or (not record.finished and given in (record.began_from, *newest))

    def _is_own(self, path: str) -> bool:
        return Path(path).is_relative_to(self.folder)

    def _read(self) -> _Record | str | None:
        """A text says what is wrong."""
        try:
            fields = json.loads(self._file.read_bytes())
            if fields["version"] > VERSION:
                return f"{self._file} is from a later release of Paceline. Upgrade it."
            saves = [(step, str(self.root / path)) for step, path in fields["saves"]]
            return _Record(**fields | {"saves": saves})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            return f"cannot read {self._file}: {error!r}. To train from the start, remove it."

    def _write(self) -> None:
        own, there = self._record, self._read()
        if isinstance(there, _Record) and there.job == own.job and there.attempt > own.attempt:
            raise CheckpointError(f"attempt {there.attempt} has taken over {self.folder}")
        # The folder may be mounted elsewhere next time.
        saves = [
            (step, os.path.relpath(path, self.root) if self.holds(Path(path)) else path)
            for step, path in own.saves
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        with durable(draft := self.folder / f".resume-{own.attempt}.json") as file:
            file.write(json.dumps(asdict(own) | {"saves": saves}, indent=2).encode() + b"\n")
        draft.replace(self._file)
        sync_folder(self.folder)

    def _say(self, message: str) -> None:
        if self._peers.rank == 0:
            logger.warning("%s", message)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
