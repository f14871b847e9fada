"""`python -m lab`: what the Makefile and `lab/exec` call."""

import argparse
import os
import sys
from contextlib import suppress

from lab import cluster, programs
from lab.images import TARGETS
from lab.namespaces import Namespaces
from lab.shell import LabError


def setup() -> None:
    """Install what every tier of tests that this machine allows needs."""
    with suppress(cluster.NoBackendError):
        cluster.choose().backend.install()
    if sys.platform == "linux":
        programs.install_conda(programs.CONTROL_PLANE)
        optional = {
            "promtool": programs.install_promtool,
            "cc": programs.install_compiler,
            "Grafana's packages": programs.install_grafana_packages,
            "a browser": programs.install_browser,
        }
        for name, install in optional.items():
            try:
                install()
            except LabError as error:
                print(f"Going on without {name}: {error}", file=sys.stderr)


def conda() -> None:
    """Ahead of the demo, while the machine is still being prepared."""
    with suppress(cluster.NoBackendError):
        if isinstance(backend := cluster.choose().backend, Namespaces):
            backend.install_conda()


def images() -> None:
    """Ahead of the tests, so that the build can overlap the rest of the set-up."""
    with suppress(cluster.NoBackendError):
        cluster.choose().backend.build_images(list(TARGETS))


def up(gpus: str) -> None:
    if gpus not in ("", "simulated"):
        raise LabError(f"GPUS is {gpus!r}; it must be 'simulated', or unset for a lab without GPUs")
    cluster.choose().up(simulated_gpus=bool(gpus))
    if gpus:
        print("The lab is up, with simulated GPUs. Try: lab/exec paceline nodes")
    else:
        print("The lab is up. Try: lab/exec kubectl get nodes")


def down() -> None:
    with suppress(cluster.NoBackendError):
        cluster.choose().down()
    print("The lab is down.")


def execute(command: list[str]) -> None:
    lab = cluster.choose()
    if not lab.backend.is_started():
        raise LabError("the lab is not up; run `make lab-up`")
    argv = lab.backend.command(command or [os.environ.get("SHELL", "sh")])
    try:
        os.execvpe(argv[0], argv, {**os.environ, **lab.environment})
    except OSError as error:
        raise LabError(f"cannot run {argv[0]}: {error.strerror}") from None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lab")
    parser.add_argument("--gpus", default="", help="'simulated' makes `up` add simulated GPUs")
    parser.add_argument("action", choices=["setup", "conda", "images", "up", "down", "exec"])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    try:
        if arguments.action == "exec":
            execute(arguments.command)
        elif arguments.action == "up":
            up(arguments.gpus)
        else:
            {"setup": setup, "conda": conda, "images": images, "down": down}[arguments.action]()
    except LabError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. `make lab-down` removes whatever was started.")


if __name__ == "__main__":
    main()
