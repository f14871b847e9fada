"""Restarts an agent whose container was made before the node had its NVIDIA driver.

The container runtime adds the driver's library only when it creates a container, and a process
keeps the library that it first loaded. So only a restart brings a new or upgraded driver into view.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

from paceline_core.gpu_resources import offers_nvidia_gpus
from paceline_core.pods import Json

_log = logging.getLogger(__name__)
# How long the container must have run before each restart. After the last, the runtime is taken
# not to supply the library at all, and the agent stays up for its other measurements.
_UPTIMES = (0, 300)
_CHECK_SECONDS = 2


class MissingLibraryError(OSError):
    """The agent stops, so that the kubelet makes its container again."""


class RestartPolicy:
    """Counts its restarts in `file`, which must outlive the container."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._given_up = False

    async def run(
        self, node: Callable[[], Json | None], lacks_library: Callable[[], bool | None]
    ) -> None:
        """Each callable gives None while it does not know yet."""
        started = time.monotonic()
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if (known := node()) and (lacks := lacks_library()) is not None:
                self.check(known, lacks, time.monotonic() - started)

    def check(self, node: Json, lacks_library: bool, uptime: float) -> None:
        """Raises `MissingLibraryError` if it is time to restart."""
        # The device plugin offers GPUs only once the driver works.
        try:
            due = self._count_restart(lacks_library and offers_nvidia_gpus(node), uptime)
        except OSError as error:  # restarts that cannot be counted would never end
            self._give_up(f"restarts cannot be counted: {error}")
            return
        if due:
            raise MissingLibraryError(
                "the node has NVIDIA GPUs, but this container lacks their driver's library;"
                " restarting to get it"
            )

    def _count_restart(self, needed: bool, uptime: float) -> bool:
        if not needed:
            self._file.unlink(missing_ok=True)
            return False
        restarts = self._file.stat().st_size if self._file.exists() else 0
        if restarts >= len(_UPTIMES):
            self._give_up("restarts did not bring it; set the chart's agent.runtimeClassName")
        elif uptime >= _UPTIMES[restarts]:
            self._file.write_text("." * (restarts + 1))
            return True
        return False

    def _give_up(self, why: str) -> None:
        if not self._given_up:
            _log.warning("going on without NVIDIA's library, as %s", why)
        self._given_up = True
