"""Who trains together: a chain of numbered lists, in the job's checkpoint folder.

A list is added by a hard link, which fails if its number is taken. So of two sides that cannot hear
each other, the file system lets one go on. Only the processes of one attempt read these files.
"""

import contextlib
import json
import os
import secrets
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from paceline.common.durable import durable
from paceline_core.contract import env

_PREFIX = ".members-"
_RUN = "run.json"


class Member(NamedTuple):
    """Members take their ranks in the order in which these sort."""

    seat: int
    """The rank with which the process started."""
    since: int
    """The generation that it found when it came. Of two in one seat, the earlier leaves."""
    host: str
    port: int


@dataclass(frozen=True)
class Roster:
    generation: int
    members: tuple[Member, ...]
    store: tuple[str, int] = ("", 0)
    """Where they meet to form their groups."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        members = tuple(Member(*member) for member in fields["members"])
        return cls(fields["generation"], members, tuple(fields["store"]))


class Chain:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        described = json.loads((folder / _RUN).read_bytes())
        self.token: str = described["token"]
        """Members answer only those who know it."""
        self.run: dict[str, Any] = described["run"]
        """What a newcomer must have in common with them."""

    @classmethod
    def begin(cls, root: Path, token: str, run: dict[str, Any], first: Roster) -> Self:
        """Whoever is left of an earlier chain can then add nothing to it."""
        for earlier in root.glob(f"{_PREFIX}*"):
            shutil.rmtree(earlier, ignore_errors=True)
        (folder := root / f"{_prefix()}{secrets.token_hex(4)}").mkdir()
        with durable(folder / _RUN) as file:
            file.write(json.dumps({"token": token, "run": run}).encode())
        (chain := cls(folder)).add(first)
        return chain

    @classmethod
    def find(cls, root: Path) -> Self | None:
        """That of this attempt."""
        first = next(root.glob(f"{_prefix()}*/0"), None)
        return cls(first.parent) if first else None

    def newest(self) -> Roster:
        """Raises FileNotFoundError once the members have finished."""
        names = (path.name for path in self.folder.iterdir())
        return self._read(max((int(name) for name in names if name.isdecimal()), default=0))

    def add(self, roster: Roster) -> Roster:
        """The one that now has its number, which may be another member's."""
        (draft := self.folder / f"draft-{secrets.token_hex(8)}").write_text(
            json.dumps(asdict(roster))
        )
        with contextlib.suppress(FileExistsError):
            os.link(draft, self.folder / str(roster.generation))
        draft.unlink()
        return self._read(roster.generation)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self, generation: int) -> Roster:
        return Roster.of(json.loads((self.folder / str(generation)).read_bytes()))


def _prefix() -> str:
    return f"{_PREFIX}{os.environ.get(env.JOB_UID, '')}-{os.environ.get(env.ATTEMPT, '')}-"
