"""Writing a divided state: each rank its own chunks, in the background."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

from paceline.checkpoints import chunks, shards
from paceline.checkpoints.divided import Division
from paceline.checkpoints.writer import Arriving, Writer
from paceline.peers import Peers
from paceline.session import Session


class DividedWriter:
    """Constructing it is collective. Only rank 0 has a `writer`."""

    def __init__(self, session: Session, writer: Writer | None) -> None:
        self._peers, self._writer = Peers(session.world), writer
        self._thread = ThreadPoolExecutor(1, "paceline-chunks")
        self._last: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def wait(self) -> None:
        """Before each snapshot too, so that a rank never holds two."""
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def submit(self, division: Division, contents: Arriving, step: int) -> None:
        """Collective."""
        self._last = self._thread.submit(self._write, division, contents, step)

    def _write(self, division: Division, contents: Arriving, step: int) -> None:
        own = functools.partial(chunks.write, chunks=division.chunks(), peers=self._peers)
        draft = shards.write_together(own, self._peers, self._writer, step)
        if self._writer and draft:
            self._writer.write_now(contents, step, draft)
