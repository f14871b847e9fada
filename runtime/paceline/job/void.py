"""A step that has lost a peer, and runs to its end only so that the script asks for another batch.

An error would end the script's loop. So none is raised, no optimiser changes anything, and the
survivors then take the step again.
"""

import contextlib
from collections.abc import Callable, Iterator


class Void:
    def __init__(self) -> None:
        self.cause: RuntimeError | None = None
        """Set for as long as the step in hand does not count."""
        self.updates = 0
        """Those that the script has asked for in such steps."""
        self.accepts: Callable[[RuntimeError], bool] | None = None
        """Whether training can go on after this error. If it says so, it has made ready to."""

    @contextlib.contextmanager
    def absorbing(self) -> Iterator[None]:
        """Around calls to peers. What follows must do without their result."""
        try:
            yield
        except RuntimeError as error:
            if not (self.cause or (self.accepts and self.accepts(error))):
                raise
            self.cause = self.cause or error
