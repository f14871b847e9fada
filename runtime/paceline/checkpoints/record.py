"""`resume.json`: whose checkpoints a folder holds, and whether they are this run's.

Version 1 lists a trainer's checkpoints, which have no manifest. Version 2 says whose they are.
Every later release must open both.
"""

import functools
import hashlib
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch.optim import Optimizer

from paceline.checkpoints.format import OWN, CheckpointError
from paceline_core.contract import env

VERSION = 2
FILE = "resume.json"

Settings = dict[str, object]


def _attempt() -> int | None:
    text = os.environ.get(env.ATTEMPT, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{env.ATTEMPT} must be a whole number, not {text!r}")
    return int(text) if text else None


def _arguments() -> str:
    """A digest, since they may hold a secret. A notebook's name only its kernel."""
    words = [] if "ipykernel" in sys.modules else sys.argv[1:]
    own = [word for word in words if not word.startswith(("--local-rank", "--local_rank"))]
    return hashlib.sha256(repr(own).encode()).hexdigest()[:16]


@dataclass
class Record:
    """One training run: a call of `checkpoint`, `train` or `fit`. The defaults are this process."""

    format: str | None
    version: int = VERSION
    job: str = field(default_factory=lambda: os.environ.get(env.JOB_UID, ""))
    attempt: int | None = field(default_factory=_attempt)
    script: str = field(default_factory=lambda: Path(sys.argv[0]).name)
    arguments: str = field(default_factory=_arguments)
    data: list[float] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    ranks: int = 1
    """Scripts compute their settings from it."""
    started: float = field(default_factory=time.time)
    began_from: str | None = None
    """The checkpoint that the script itself had named."""
    finished: int | None = None
    """The step at which training ended."""
    left: int | None = None
    """The step at which a plain loop was left, for a reason that nobody knows."""
    wrote: dict[str, int] = field(default_factory=dict)
    """The last checkpoints that the trainer wrote of its own accord, with their steps."""
    saves: list[tuple[int, str]] = field(default_factory=list)
    """Each one's step and path, from the job's folder. The newest comes first."""
    without_manifest: list[tuple[int, str]] = field(default_factory=list)
    """Those that version 1 listed, until there is a newer one."""

    @property
    def has_ended(self) -> bool:
        return self.finished is not None

    def restarts(self, earlier: "Record") -> bool:
        """Whether this is a later attempt of the same job."""
        return self.job == earlier.job and (self.attempt or 0) > (earlier.attempt or 0)

    def other_setting(self, earlier: "Record") -> str | None:
        shared = sorted(self.settings.keys() & earlier.settings.keys())
        odd = (name for name in shared if self.settings[name] != earlier.settings[name])
        return next(odd, None) if self.ranks == earlier.ranks else None

    def difference(self, earlier: "Record") -> str | None:
        """What shows that `earlier` is of another run."""
        restarts, is_first_version = self.restarts(earlier), earlier.version == 1
        if self.job != earlier.job and (not is_first_version or (self.job and earlier.job)):
            return "another job"
        if not restarts and self.names_another_start(earlier):
            return "a run that started elsewhere"
        if is_first_version:
            known = self.script == earlier.script or os.environ.get(env.CHECKPOINT_DIR)
            return None if known else "another script"
        if not self.has_data_of(earlier):
            return "a run on other data"
        if name := self.other_setting(earlier):
            return f"a run with another {name}"
        # A job's command is the same in every attempt, though it may hold a time or a pod's name.
        if not self.has_command_of(earlier) and (earlier.has_ended or not restarts):
            return "a run with other arguments"
        if self.job and self.attempt is not None and self.attempt == earlier.attempt:
            return "an earlier command of this job" if earlier.has_ended else None
        return None

    def has_command_of(self, earlier: "Record") -> bool:
        return (self.script, self.arguments) == (earlier.script, earlier.arguments)

    def has_data_of(self, earlier: "Record") -> bool:
        """Processors may round a transform differently."""
        close = functools.partial(math.isclose, rel_tol=1e-5)
        return len(self.data) == len(earlier.data) and all(map(close, self.data, earlier.data))

    def names_another_start(self, earlier: "Record") -> bool:
        """A script that names another checkpoint than where it began, or its newest, means it."""
        listed = [path for _, path in earlier.without_manifest]
        known = [earlier.began_from, *[*earlier.wrote][-1:], *listed]
        named = self.began_from
        return named is not None and (earlier.has_ended or named not in known)


def choose(own: Record, earlier: Sequence[Record], *, handed_on: bool) -> Record | None:
    """The run that `own` goes on with. `earlier` are in the order of their folders."""
    same = [each for each in earlier if not own.difference(each)]
    if handed_on and not same:
        others = [each for each in earlier if not (own.job and own.job == each.job)]
        if len(others) < len(earlier):  # This job runs several commands, and each has its own.
            others = [*filter(own.has_command_of, others)]
        last = max(others, key=lambda each: each.started, default=own)
        same = [e for e in others if e.job == last.job and not own.names_another_start(e)]
    return max(same, key=lambda e: (own.has_command_of(e), own.has_data_of(e)), default=None)


def read(folder: Path, root: Path) -> Record | None:
    """`root` is the job's folder, which may have been mounted elsewhere before."""
    file = folder / FILE
    try:
        fields = json.loads(file.read_bytes())
        if fields["version"] > VERSION:
            raise CheckpointError(f"{file} is from a later release of Paceline. Upgrade it.")
        if fields["version"] == 1:
            saves = [(step, str(root / path)) for step, path in fields["saves"]]
            last = -1 if fields["finished"] else None  # It made no save at an early stop.
            fields |= {"format": None, "without_manifest": saves, "finished": last, "started": 0}
        return Record(**fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"cannot read {file}: {error!r}. To train from the start, remove {folder}."
        ) from None


def fits(earlier: Record, format: str | None) -> bool:
    return earlier.format == format or (earlier.version == 1 and format != OWN)


def settings_of(optimisers: Iterable[Optimizer]) -> Settings:
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    found = {
        "learning rate": [group.get("initial_lr", group.get("lr")) for group in groups],
        "weight decay": [group.get("weight_decay") for group in groups],
    }
    return {n: [f"{float(v or 0):.6g}" for v in values] for n, values in found.items() if groups}
