"""What several tiers of tests share. Importing it needs only pytest, as a GPU machine has."""

import os
import socket
import time
from pathlib import Path

import pytest

from lab import programs

# What Pod Security `restricted` asks of a container, and of its pod.
LOCKED_DOWN = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
UNPRIVILEGED = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def training_job(*args, **kwargs):
    from lab import jobs  # It needs pydantic.

    return jobs.manifest(*args, **kwargs)


def skip_tier(reason):
    """In CI a tier that cannot run is a failure, or it could stop running unnoticed."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def need_programs(*packages):
    if missing := programs.missing_conda(packages):
        skip_tier(f"this tier needs {', '.join(missing)}, which `make setup` installs on Linux")


def promtool():
    return programs.promtool() or skip_tier("this needs promtool: `make setup` gets it on Debian")


def public_data(name):
    path = Path(os.environ.get("PACELINE_DATA", "")) / name
    if "PACELINE_DATA" not in os.environ or not path.exists():
        pytest.skip(f"set PACELINE_DATA to a folder that holds the public data set {name}")
    return path


def eventually(probe, timeout=60, every=0.1):
    """Return the probe's first true answer. An assertion that fails in it counts as not yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            answer = probe()
            assert answer, f"{probe} still answers {answer!r} after {timeout} s"
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(every)
        else:
            return answer


def one_a_node(name):
    term = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"paceline.dev/job": name}},
    }
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
