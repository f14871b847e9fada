"""Each test here runs over Gloo on the CPU in `make test`, and over NCCL in `make test-gpu`.

A test sends a function to the ranks of a job, and compares their results with one plain process's.
"""

import pytest

from lab.mpi import OPEN_MPI
from tests.devices.jobs import Job, Platform, Pods

PLATFORMS = {
    "cpu": Platform("gloo", "cpu"),
    "cpu-long": Platform("gloo", "cpu"),
    "nccl": Platform("nccl", "cuda"),
    "gloo-gpu": Platform("gloo", "cuda"),
    "mpi-gpu": Platform("mpi", "cuda"),
}
_MARKS = {"cpu": [], "cpu-long": [pytest.mark.long]}


def pytest_generate_tests(metafunc):
    """A test that is marked `platforms(...)` names its own."""
    if "platform" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("platforms")
        params = [
            pytest.param(PLATFORMS[name], id=name, marks=_MARKS.get(name, [pytest.mark.gpu]))
            for name in (marker.args if marker else ("cpu", "nccl"))
        ]
        metafunc.parametrize("platform", params)


@pytest.fixture(scope="package")
def jobs():
    started = {}
    yield started
    for job in started.values():
        job.stop()


@pytest.fixture
def ranks(jobs, platform):
    """`ranks(n)` is a job of n ranks that all tests share. Keywords are its environment."""
    if platform.backend == "mpi":
        pytest.importorskip("mpi4py")
        if not OPEN_MPI.installed:
            pytest.skip("Open MPI is not installed: `make setup` gets it")

    def job(size, **env):
        key = platform, size, *env.items()
        return jobs.setdefault(key, Job(platform, size, env))

    return job


@pytest.fixture
def pods(platform):
    """`pods(0, 0, 1)` is a job for this test alone: two ranks in one pod, and one in another."""
    started = []

    def job(*numbers, **env):
        started.append(Pods(platform, numbers, env))
        return started[-1]

    yield job
    for each in started:
        each.stop()


@pytest.fixture
def one_process(jobs, platform):
    """Runs a function in a single process on the same kind of device, and gives its result."""
    alone = PLATFORMS["cpu" if platform.device == "cpu" else "nccl"]
    job = jobs.setdefault((alone, 1), Job(alone, 1, {}))
    return lambda function, *args: job.run(function, *args)[0]
