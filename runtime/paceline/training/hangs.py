"""Naming the rank that the others wait for.

A rank whose step takes long posts where it is, in the process group's store. Whoever has waited too
long reads all the posts. Neither needs the main thread, which may be the one that hangs.
"""

import json
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from paceline.job.peers import Peers
from paceline.reporting.progress import Hang

_FRAMES = 12
_SECONDS_TO_READ = 2.0
_PACKAGE = Path(__file__).parents[1]
_WAITS_IN = tuple(
    str(_PACKAGE / name)
    for name in ("collectives", "job/members.py", "job/peers.py", "job/waiting.py")
)


class Sighting(NamedTuple):
    step: int
    waits: bool
    """For other ranks."""
    stack: str


def sight_main_thread(step: int, *, clock_waits: bool | None) -> Sighting:
    """`clock_waits` is None if the step's clock cannot tell."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    if clock_waits is None:
        clock_waits = any(frame.filename.startswith(_WAITS_IN) for frame in frames)
    return Sighting(step, clock_waits, "".join(traceback.format_list(frames[-_FRAMES:])))


def blame(sightings: Sequence[Sighting | None]) -> Hang | None:
    """A rank that is silent, or else one that does not wait, or else the odd one out."""
    seen = {rank: each for rank, each in enumerate(sightings) if each}
    if len(seen) < len(sightings):
        return Hang(sightings.index(None), None)
    odd = [rank for rank, each in seen.items() if not each.waits]
    if not odd:
        usual, count = Counter(seen.values()).most_common(1)[0]
        odd = [rank for rank, each in seen.items() if each != usual and 2 * count > len(seen)]
    rank = min(odd, key=lambda rank: seen[rank].step, default=None)
    return None if rank is None else Hang(rank, seen[rank].stack)


class Board:
    """Each rank's latest sighting, in the store. Constructing it is collective."""

    def __init__(self, peers: Peers) -> None:
        self._rank = peers.rank
        self._keys = [f"sighting/{rank}" for rank in range(peers.size)]
        self._posted: Sighting | None = None
        self.is_gone = False
        try:
            self._store = peers.own_store()
            self._store.set(self._keys[self._rank], "null")
        except RuntimeError:  # A store that is written in Python, such as etcd's, has no `clone`.
            self.is_gone = True
        peers.gather(None)

    def post(self, sighting: Sighting | None) -> None:
        if sighting != self._posted and not self.is_gone:
            self._posted = sighting
            try:
                self._store.set(self._keys[self._rank], json.dumps(sighting))
            except RuntimeError:
                self.is_gone = True

    def find_hang(self) -> Hang | None:
        """From any thread. The store is on rank 0's machine, so its silence is that rank's."""
        answers: list[list[bytes]] = []

        def read() -> None:
            try:
                answers.append(self._store.multi_get(self._keys))
            except RuntimeError:
                self.is_gone = True

        reader = threading.Thread(target=read, daemon=True)
        if not self.is_gone:
            reader.start()
            reader.join(_SECONDS_TO_READ)
        if not answers:
            return Hang(0, None) if self._rank and not self.is_gone else None
        return blame([post and Sighting(*post) for post in map(json.loads, answers[0])])
