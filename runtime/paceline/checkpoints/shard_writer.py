"""Writing a state of which each rank holds a part: each its own, in the background."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.store import Draft, Store
from paceline.checkpoints.writer import Arriving, Writer
from paceline.job.peers import Peers
from paceline.job.session import Session


class OwnPart(Protocol):
    """This rank's part of one checkpoint. Training no longer changes it."""

    def write(self, folder: Path, peers: Peers) -> dict[str, str] | OSError:
        """Collective. The checksum of each file. After a failure it may be called again."""

    def close(self) -> None: ...


def check_shared(store: Store, peers: Peers) -> None:
    """Collective. A rank that cannot write its shard should say so now, not at the first save."""
    own = store.own
    if not all(seen := peers.gather(own.exists())):
        raise CheckpointError(
            f"rank {seen.index(False)} cannot see what rank 0 writes in {own.parent}. All ranks "
            "must share the folder, since each writes its own part of the state."
        )


class ShardWriter:
    """Constructing it is collective."""

    def __init__(self, session: Session) -> None:
        self._peers = Peers(session.world)
        self._thread = ThreadPoolExecutor(1, "paceline-shards")
        self._last: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def wait(self) -> None:
        """Before each snapshot too, so that a rank never holds two."""
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def submit(
        self, writer: Writer | None, part: OwnPart, contents: Arriving | None, step: int
    ) -> None:
        """Collective. Only rank 0 has a `writer`, and needs `contents`."""
        self._last = self._thread.submit(self._write, writer, part, contents, step)

    def _write(
        self, writer: Writer | None, part: OwnPart, contents: Arriving | None, step: int
    ) -> None:
        with contextlib.closing(part):
            draft = fill_draft(self._peers, writer, part.write, step)
        if writer and contents and draft:
            writer.write_now(contents, step, draft)


def fill_draft(
    peers: Peers,
    writer: Writer | None,
    write: Callable[[Path, Peers], dict[str, str] | OSError],
    step: int,
) -> Draft | None:
    """Collective. None if some rank failed, which rank 0's writer has then reported."""
    while True:
        draft = peers.from_first(writer.draft() if writer else Draft(Path()))
        outcomes = peers.gather(write(draft.folder, peers))
        errors = [outcome for outcome in outcomes if isinstance(outcome, OSError)]
        if not errors:
            for outcome in outcomes:
                assert isinstance(outcome, dict)
                draft.shards.update(outcome)
            return draft
        if not peers.from_first(writer is not None and writer.retry(draft, errors[0], step)):
            return None
