"""Leaving out of a step's compute the time that the script waits in collectives of its own.

A quick rank would otherwise look as slow as the one that it waits for.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from paceline import _compat
from paceline.session import Session


class OwnCollectives:
    """A part of the session. From now on, torch.distributed's calls pause the running clock."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._plain = {(o, name): vars(o)[name] for o, name in _compat.calls_that_wait_for_peers()}
        for owner, name in self._plain:
            setattr(owner, name, self._pausing(getattr(owner, name)))

    def close(self) -> None:
        for (owner, name), method in self._plain.items():
            setattr(owner, name, method)

    def _pausing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            clock = self._session.clock
            # What other threads and backward's hooks send travels beside the compute.
            if clock is None or clock.thread != threading.get_ident() or _compat.in_backward():
                return method(*args, **kwargs)
            with clock.pause():
                return method(*args, **kwargs)

        return call
