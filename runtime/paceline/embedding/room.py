"""Where a rank keeps its rows, and which of a table's rows those are."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from paceline.common.arguments import check_whole
from paceline.common.log import logger
from paceline.embedding.division import Capacity, Division
from paceline.embedding.index import MOST_ROWS
from paceline.embedding.store import Allowance, own_host_memory, shared_allowance
from paceline.job import speed_probe
from paceline.job.session import Session

_SPARE = 0.05
"""The part of a device's memory by which a cache may exceed what the script asked for."""
_WIDEST_ELEMENT = 12
"""A float32 weight with Adam's two moments. The optimiser is made after the table."""


@dataclass(frozen=True)
class Room:
    cache_rows: int
    allowance: Allowance
    directory: Path | None
    division: Division


def agree_on_room(
    session: Session,
    dim: int,
    cache_rows: int,
    memory_bytes: int | None,
    directory: str | os.PathLike[str] | None,
) -> Room:
    """Collective."""
    check_whole("cache_rows", cache_rows, 1, most=MOST_ROWS)
    if memory_bytes is not None:
        check_whole("memory_bytes", memory_bytes, 0)
    folder = None if directory is None else Path(directory).absolute()
    if folder:  # It may not be needed for hours, so try it now.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    allowance = session.part(shared_allowance) if memory_bytes is None else Allowance(memory_bytes)
    spare = session.part(_Spare)
    spare_rows = min(spare.nbytes // (_WIDEST_ELEMENT * dim), MOST_ROWS - cache_rows)
    own = Capacity(session.part(speed_of), allowance.total, cache_rows, spare_rows)
    ranks = session.peers.gather(own)
    division = Division.among(ranks)
    rows = division.cache_rows(ranks)[session.peers.rank]
    spare.nbytes -= (rows - cache_rows) * _WIDEST_ELEMENT * dim
    if division != Division.even(len(ranks)) and session.peers.rank == 0:
        percent = ", ".join(f"{part:.0%}" for part in division.parts[:16])
        logger.info("a table's rows are divided by speed and memory: %s", percent)
    return Room(rows, allowance, folder, division)


def speed_of(session: Session) -> float:
    """A part of the session, so a model of many tables is timed once."""
    return speed_probe.of(session.device, session.peers) if session.peers.size > 1 else 1.0


class _Spare:
    """A part of the session: what is left for its tables' larger caches."""

    def __init__(self, session: Session) -> None:
        self.nbytes = int(_SPARE * (session.device.capacity() or own_host_memory(session)))
