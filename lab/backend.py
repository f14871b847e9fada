"""The small interface behind which a lab's nodes are made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from lab.shape import Limits
from lab.shell import Argv

KILL = ("--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL")
"""Arguments for containerd's `ctr`, before a container's id."""


class Backend(Protocol):
    name: str
    chart_values: dict[str, str]
    """Where this back end's third-party images are, if not where the chart expects them."""

    def obstacle(self) -> str | None:
        """Why it cannot run on this machine."""

    def will_install(self) -> list[str]:
        """What `install` would add to the machine, in words."""

    def install(self) -> None: ...

    def build_images(self, targets: Sequence[str]) -> None:
        """These targets of the Dockerfile, and the third-party images."""

    def run_in_base(self, script: str, folder: Path) -> None:
        """Run a shell script on the images' Python, with pip's settings and `folder` as /out."""

    def start(self, targets: Sequence[str]) -> None:
        """Return with the standard nodes registered and holding the images."""

    def is_started(self) -> bool: ...

    def stop(self) -> None:
        """Remove whatever `start` left, even if it crashed half-way."""

    def limit(self, node: str, limits: Limits) -> None: ...

    def cut_off(self, node: str, cut: bool) -> None:
        """Drop all of a node's traffic, or stop doing so. Its processes run on."""

    def kill(self, node: str, container: str) -> None:
        """SIGKILL for the container with this id."""

    def restart_api_server(self) -> None:
        """Kill it. It comes back by itself, in its own time."""

    def stall_api_server(self, seconds: float) -> None:
        """Freeze it for this long. Requests wait, and are answered afterwards."""

    def command(self, argv: Argv) -> list[str]:
        """Turn a command into one that can reach the API server."""
