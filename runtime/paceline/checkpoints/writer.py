"""Writing checkpoints on another thread, so that training never waits for the disk."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from paceline.checkpoints.format import Contents, Written
from paceline.checkpoints.store import Draft, Store, SupersededError
from paceline.common.log import logger
from paceline.reporting.progress import Progress

Arriving = Callable[[], Contents | Written]
"""Waits until a snapshot has reached the host, and returns it."""


class Writer:
    """Holds at most two snapshots: a newer one replaces one that is still waiting its turn."""

    def __init__(
        self,
        store: Store,
        progress: Progress,
        *,
        keep: int,
        on_saved: Callable[[], None] = lambda: None,
    ) -> None:
        self._store, self._progress, self.keep, self._on_saved = store, progress, keep, on_saved
        self._thread = ThreadPoolExecutor(1, "paceline-checkpoint")
        self._last: Future[None] | None = None
        self.superseded: SupersededError | None = None
        self.failure: str | None = None
        """Why the last save failed."""

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def draft(self) -> Draft:
        """For a checkpoint with shards. It waits its turn, so that no draft is ever replaced."""
        self.wait()
        return self._store.draft()

    def retry(self, draft: Draft, error: OSError, step: int) -> bool:
        """Some rank could not write its shard: whether room was made for another try."""
        shutil.rmtree(draft.folder, ignore_errors=True)
        try:
            if self._store.make_room(error):
                return True
            self._note_failure(error, step)
        except (OSError, SupersededError) as later:
            self._note_failure(later, step)
        return False

    def submit(self, contents: Arriving, step: int) -> None:
        if self._last is not None:
            self._last.cancel()
        # A cancelled call stays in the executor's queue, so it must not hold its snapshot.
        box = [contents]
        self._last = self._thread.submit(lambda: self.write_now(box[0], step, None))
        self._last.add_done_callback(lambda _: box.clear())

    def wait(self) -> None:
        if self._last is not None:
            self._last.result()

    def write_now(self, contents: Arriving, step: int, draft: Draft | None) -> None:
        ranks = len(self._progress.seats or ()) or self._progress.world_size
        try:
            self._store.add(contents(), step=step, world_size=ranks, keep=self.keep, draft=draft)
        except Exception as error:  # A failed write must not cost the training that it protects.
            self._note_failure(error, step)
        else:
            self._progress.saved_step, self.failure = step, None
            self._on_saved()

    def _note_failure(self, error: Exception, step: int) -> None:
        if isinstance(error, SupersededError):
            self.superseded = error
            return
        usable = describe_usable(self._progress.saved_step)
        self.failure = f"could not save step {step} in {self._store.root}: {error}. {usable}"
        logger.error("%s", self.failure)


def describe_usable(step: int | None) -> str:
    if step is None:
        return "There is no checkpoint yet."
    return f"The checkpoint of step {step} is still usable."
