"""What the back ends need of the machine itself.

It imports only the standard library, so that `make demo` can run it while `.venv` is being filled.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from lab import cgroups, images, programs
from lab.shell import LabError, run, succeeds, tail

INOTIFY = Path("/proc/sys/fs/inotify")
# What kind's own documentation advises for clusters of many nodes.
_INOTIFY_LIMITS = {"max_user_watches": 524288, "max_user_instances": 512}


def obstacle() -> str | None:
    if sys.platform != "linux":
        return "this is not Linux"
    if os.geteuid() != 0:
        return "you are not root"
    if not cgroups.available():
        return "there is no writable version 1 cgroup tree"
    if not shutil.which("apt-get"):
        return "this is neither Debian nor Ubuntu"
    if not succeeds("unshare", "--net", "--mount", "true"):
        return "this machine does not allow new namespaces"
    return None


def docker_obstacle() -> str | None:
    if not shutil.which("docker"):
        return "Docker is not installed"
    try:
        _docker_security()
    except LabError as error:
        return f"Docker cannot be used ({' '.join(tail(str(error), 5).split())})"
    return None


def docker_is_rootless() -> bool:
    return "rootless" in _docker_security()


def _docker_security() -> str:
    # With a format, `docker info` prints little beside its error.
    return run("docker", "info", "--format={{json .SecurityOptions}}", timeout=20)


def inotify_remedies() -> list[str]:
    """A command for each limit that is too low for kind. Only Linux has them."""
    return [
        f"sudo sysctl fs.inotify.{name}={wanted}"
        for name, wanted in _INOTIFY_LIMITS.items()
        if (INOTIFY / name).exists() and int((INOTIFY / name).read_text()) < wanted
    ]


def prepare() -> None:
    programs.install_debian()
    images.build_base()


if __name__ == "__main__" and docker_obstacle() and not obstacle():
    with suppress(LabError):  # the lab tries again, and then says what went wrong
        prepare()
