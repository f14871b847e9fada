"""What the namespace back end needs of the machine itself.

It imports only the standard library, so that `make demo` can run it while `.venv` is being filled.
"""

import os
import shutil
import sys
from contextlib import suppress

from lab import cgroups, images, programs
from lab.shell import LabError, succeeds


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


def docker_runs() -> bool:
    return bool(shutil.which("docker")) and succeeds("docker", "info")


def prepare() -> None:
    programs.install_debian()
    images.build_base()


if __name__ == "__main__" and not docker_runs() and not obstacle():
    with suppress(LabError):  # the lab tries again, and then says what went wrong
        prepare()
