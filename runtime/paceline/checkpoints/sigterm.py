"""Catching SIGTERM, so that any thread can tell that it came."""

import contextlib
import functools
import os
import signal
import socket
import threading
from types import FrameType
from typing import Any

import torch

from paceline.common.log import logger

_TORCHRUN_SECONDS = 30


@functools.cache
def _warn_of_early_kill() -> None:
    granted = os.environ.get("PET_SHUTDOWN_TIMEOUT", "")
    first_under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") == "0"
    if not (first_under_torchrun and granted.isdecimal() and int(granted) > _TORCHRUN_SECONDS):
        return
    from torch.distributed.launcher.api import LaunchConfig

    if not hasattr(LaunchConfig, "shutdown_timeout"):
        logger.warning(
            "the torchrun of torch %s kills its workers %d s after SIGTERM, so a save has that "
            "long, and not the job's %s s. If that is too short, upgrade torch.",
            *(torch.__version__, _TORCHRUN_SECONDS, granted),
        )


class Sigterm:
    def __init__(self) -> None:
        self.came = False
        self._pid = os.getpid()
        self._previous_handler: Any = None
        self._wakeup: tuple[socket.socket, socket.socket] | None = None

    def catch(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            logger.warning("training is not on the main thread, so SIGTERM will not cause a save")
            return
        _warn_of_early_kill()
        self._previous_handler = signal.signal(signal.SIGTERM, self._handle)
        self._wakeup = socket.socketpair()
        for end in self._wakeup:
            end.setblocking(False)
        others = signal.set_wakeup_fd(self._wakeup[1].fileno(), warn_on_full_buffer=False)
        if others != -1:  # An event loop has it, and needs it more.
            signal.set_wakeup_fd(others)
            self._close()
        os.register_at_fork(after_in_child=self._stop_waking)

    def came_while_stuck(self) -> bool:
        """Python runs a handler only once the main thread has come back from a collective."""
        if wakeup := self._wakeup:
            with contextlib.suppress(OSError):
                self.came |= signal.SIGTERM in wakeup[0].recv(4096)
        return self.came

    def release(self) -> None:
        if self._previous_handler is not None:
            self._stop_waking()
            signal.signal(signal.SIGTERM, self._previous_handler)
            self._previous_handler = None

    def _stop_waking(self) -> None:
        if self._wakeup:
            present = signal.set_wakeup_fd(-1)
            if present != self._wakeup[1].fileno():
                signal.set_wakeup_fd(present)
            self._close()

    def _close(self) -> None:
        ends, self._wakeup = self._wakeup, None
        for end in ends or ():
            end.close()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self.came = True
        else:  # A forked child inherits the handler, and its parent must be able to end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
