"""The runtime's one exit handler. What was registered last runs first."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable

_callbacks: dict[Callable[[], object], int] = {}
"""Each with its process, since a forked child must not run its parent's."""


def at_exit(callback: Callable[[], object]) -> Callable[[], object]:
    _callbacks[callback] = os.getpid()
    return callback


def cancel(callback: Callable[[], object]) -> None:
    _callbacks.pop(callback, None)


def crash() -> BaseException | None:
    """The exception that is ending the process, if one is."""
    return getattr(sys, "last_value", None)


@atexit.register
def run() -> None:
    with contextlib.ExitStack() as stack:
        for callback, pid in _callbacks.items():
            if pid == os.getpid():
                stack.callback(callback)
        _callbacks.clear()
