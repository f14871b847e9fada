"""Leaving out of a step's compute the time that the script waits in collectives of its own.

A quick rank would otherwise look as slow as the one that it waits for.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from paceline.compat import internals

if TYPE_CHECKING:
    from paceline.job.session import Session


class OwnCollectives:
    """A part of the session. From now on, torch.distributed's calls pause the running clock."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._listeners: list[weakref.WeakMethod[Callable[..., None]]] = []
        """Each is told the group and the arguments of any call that starts, in any thread."""
        self.on_error: Callable[[RuntimeError], None] | None = None
        """Sees what any call raises, in any thread."""
        self._plain = {
            (o, name): vars(o)[name] for o, name in internals.calls_that_wait_for_peers()
        }
        for owner, name in self._plain:
            setattr(owner, name, self._pausing(name, getattr(owner, name)))
        if session.obstacles.are_sought:
            self._watch_size()

    def listen(self, method: Callable[..., None]) -> None:
        """For as long as its object lives."""
        self._listeners = [
            *(each for each in self._listeners if each()),
            weakref.WeakMethod(method),
        ]

    def forget_listeners(self) -> None:
        self._listeners = []

    def close(self) -> None:
        for (owner, name), method in self._plain.items():
            setattr(owner, name, method)

    def _watch_size(self) -> None:
        plain, see = dist.ProcessGroup.size, self._session.obstacles.see_size
        self._plain[dist.ProcessGroup, "size"] = vars(dist.ProcessGroup)["size"]

        def size(group: dist.ProcessGroup) -> int:
            see(sys._getframe(1))
            return plain(group)

        dist.ProcessGroup.size = size  # type: ignore[method-assign, assignment]

    def _pausing(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        starts, obstacles = name != "wait", self._session.obstacles

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            clock = self._session.clock
            package = _package_of(sys._getframe(1)) if starts and obstacles.are_sought else None
            if package not in (None, "paceline"):
                obstacles.see_call(name, package)
            for listener in self._listeners if starts else ():
                if tell := listener():
                    tell(*args)
            try:
                # What other threads and backward's hooks send travels beside the compute.
                if (
                    clock is None
                    or clock.thread != threading.get_ident()
                    or internals.in_backward()
                ):
                    return method(*args, **kwargs)
                with clock.pause():
                    return method(*args, **kwargs)
            except RuntimeError as error:
                if self.on_error:
                    self.on_error(error)
                raise

        return call


def _package_of(frame: FrameType | None) -> str:
    while frame and frame.f_globals.get("__name__", "").startswith("torch.distributed"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")).partition(".")[0] if frame else ""
