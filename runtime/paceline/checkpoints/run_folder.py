"""The folder of one training run: finding it among those of other runs, and keeping its record.

A plain loop's first run has the job's folder itself. Every other run has `paceline-run-N` in it.
"""

import contextlib
import itertools
import json
import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from paceline.checkpoints import format, record
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.record import Record
from paceline.checkpoints.store import Store, SupersededError, steps_in
from paceline.common import volumes
from paceline.common.log import logger
from paceline.job.peers import Peers
from paceline.reporting import verdict
from paceline.reporting.progress import Progress
from paceline_core.contract import env

_PREFIX = "paceline-run-"
_WRITTEN_KEPT = 16

taken: set[Path] = set()
"""The folders of this process's earlier runs. The next fold or trial is another run."""


def runs_in(root: Path) -> dict[Path, Record]:
    numbered = [p for p in root.glob(f"{_PREFIX}*") if p.name.removeprefix(_PREFIX).isdecimal()]
    numbered.sort(key=lambda path: int(path.name.removeprefix(_PREFIX)))
    found = {folder: record.read(folder, root) for folder in (root, *numbered)}
    return {folder: each for folder, each in found.items() if each}


class RunFolder:
    """Constructing it, and `open`, are collective. Only rank 0 changes anything on disk."""

    def __init__(self, peers: Peers, root: Path, own: Record, *, searches: bool = True) -> None:
        """Rank 0's `root` and `own` count."""
        self._peers, self._lock = peers, threading.Lock()
        self.root, self.record = peers.from_first(root.resolve()), own
        self._earlier = own
        self.store: Store | None = None
        self.checkpoint: Path | None = None
        """The one to resume from."""
        self.is_handed_on = False
        self.is_unsteady = False
        """Whether an earlier attempt was cut short, and looked like another run."""
        self._is_writer = peers.rank == 0 and searches and not peers.is_outside
        if peers.is_outside or not searches:
            return
        self._share(self._find)
        if self.checkpoint and not all(seen := peers.gather(self.checkpoint.exists())):
            raise CheckpointError(
                f"rank {seen.index(False)} cannot see {self.checkpoint}. All ranks must share "
                "the folder."
            )

    @classmethod
    def taken_up(cls, peers: Peers, own: "RunFolder | None", source: int) -> "RunFolder":
        """Collective for new members, who resume from its newest checkpoint."""
        blank = cls(peers, Path(), Record(None), searches=False)
        folder = own or blank
        folder.regroup(source)

        def find() -> None:
            assert folder.store is not None
            folder.checkpoint = folder._newest(folder.store, folder.record)
            folder.is_handed_on = False

        folder._share(find)
        return folder

    def open(self) -> Store:
        """A new run gets its folder only now."""
        if self.store is None:
            self._share(self._make)
        assert self.store is not None
        return self.store

    def regroup(self, source: int) -> bool:
        """Collective. Take up what this member knows. Returns whether rank 0 is another now."""
        vars(self).update(self._peers.from_rank(source, self._public()))
        assert self.store is not None
        root, is_new = self.store.root, self._peers.from_first(not self._is_writer)
        self._is_writer = False
        if is_new:
            self._share(lambda: self._write(self._take(root)))
        self._is_writer = self._peers.rank == 0
        taken.add(root)
        return is_new

    def newest_step(self) -> int | None:
        assert self.store is not None
        return next((step for step, _ in self.store.steps()), None)

    def note(self, **changes: Any) -> None:
        """From any thread. A record that cannot be written costs no training."""
        with self._lock, contextlib.suppress(OSError, SupersededError):
            self.record = replace(self.record, **changes)
            if self.store and self._peers.rank == 0:
                self._write(self.store)

    def note_saves(self) -> None:
        assert self.store is not None
        found = ((step, format.entry_of(folder)) for step, folder in self.store.steps())
        saves = [(step, str(path.relative_to(self.root))) for step, path in found]
        self.note(saves=saves, without_manifest=[])

    def note_written(self, path: Path, step: int) -> None:
        """The trainer is about to write a checkpoint of its own."""
        name = str(path.resolve())
        others = [entry for entry in self.record.wrote.items() if entry[0] != name]
        self.note(wrote=dict([*others[-_WRITTEN_KEPT:], (name, step)]))

    def confirm(self, settings: record.Settings) -> None:
        """For settings that are known only once a checkpoint has been chosen."""
        own = replace(self.record, settings=settings, ranks=self._peers.size)
        name = self.checkpoint and not self.is_handed_on and own.other_setting(self._earlier)
        if name := self._peers.from_first(name):
            assert self.store is not None
            raise CheckpointError(
                f"{self.store.root} holds a run with another {name}. To go on with that run, set "
                f"{env.HANDED_ON}=1. To train from the start, remove it or use another folder."
            )
        self.note(settings=self.record.settings | settings)

    def begin(self, progress: Progress, *, lasts: bool) -> None:
        """Record whose it now is. The scheduler restarts a job that is called resumable."""
        self.note()
        progress.saves_last = lasts
        if not lasts:
            verdict.will_not_resume(progress, f"{self.root} goes with the pod")
        else:
            progress.resumable = volumes.in_jobs_folder(self.root) and not self.is_unsteady

    def remove(self) -> None:
        if self.store and self._peers.rank == 0:
            shutil.rmtree(self.store.root, ignore_errors=True)
        self.store = None

    def _share(self, action: Callable[[], None]) -> None:
        def on_first_rank() -> dict[str, Any]:
            try:
                if self._peers.rank == 0:
                    action()
            except OSError as error:
                raise CheckpointError(f"cannot keep checkpoints in {self.root}: {error}") from error
            return self._public()

        vars(self).update(
            self._peers.from_first(self._peers.together(on_first_rank, CheckpointError))
        )

    def _public(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_"}

    def _find(self) -> None:
        own, runs = self.record, runs_in(self.root)
        if own.format == format.OWN and self.root not in runs and steps_in(self.root):
            runs[self.root] = own  # Nothing says whose they are.
        runs = {f: r for f, r in runs.items() if f not in taken and record.fits(r, own.format)}
        handed_on = os.environ.get(env.HANDED_ON, "").strip() not in ("", "0")
        earlier = record.choose(own, [*runs.values()], handed_on=handed_on)
        if earlier is None:
            self._pass_over(runs)
            return
        self._earlier, self.is_handed_on = earlier, own.difference(earlier) is not None
        kept = ["began_from", "wrote", "saves", "without_manifest"]
        kept += [] if self.is_handed_on else ["finished"]
        self.record = replace(own, **{name: getattr(earlier, name) for name in kept})
        if own.ranks == earlier.ranks:
            self.record.settings = earlier.settings | own.settings
        store = self._take(next(folder for folder in runs if runs[folder] is earlier))
        if earlier.left is not None and not self.is_handed_on:
            store.remove(earlier.left)  # Only running up to it again shows why the loop was left.
        self.checkpoint = self._newest(store, earlier)

    def _newest(self, store: Store, earlier: Record) -> Path | None:
        listed = [(step, Path(path)) for step, path in earlier.without_manifest]
        there = [(step, path) for step, path in listed if path.exists()]
        sound = store.newest_sound(ignoring=[path for _, path in there])
        if listed and not (there or sound) and any(p.is_relative_to(self.root) for _, p in listed):
            raise CheckpointError(
                f"{listed[0][1]} is gone. To train from the start, remove {store.root}."
            )
        return format.entry_of(sound) if sound else next((path for _, path in there), None)

    def _pass_over(self, runs: dict[Path, Record]) -> None:
        own = self.record
        self.is_unsteady = any(own.restarts(r) and not r.has_ended for r in runs.values())
        if saved := [folder for folder in runs if runs[folder].saves or steps_in(folder)]:
            logger.warning(
                "%s holds the checkpoints of %s. They are left as they are, and this run trains "
                "from the start. To go on from them instead, set %s=1.",
                *(saved[-1], own.difference(runs[saved[-1]]), env.HANDED_ON),
            )

    def _make(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        is_free = not ((self.root / record.FILE).exists() or self.root in taken)
        if self.record.format == format.OWN and is_free:
            self._write(self._take(self.root))
            return
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                (folder := self.root / f"{_PREFIX}{number}").mkdir()
                break
        self._write(self._take(folder))

    def _take(self, folder: Path) -> Store:
        taken.add(folder)
        self.store = Store(folder, job=self.record.job, attempt=self.record.attempt or 0)
        return self.store

    def _write(self, store: Store) -> None:
        store.put(record.FILE, json.dumps(asdict(self.record), indent=2).encode() + b"\n")
