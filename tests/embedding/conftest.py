from contextlib import ExitStack

import pytest

import paceline
from paceline.job import speed_probe
from tests.collectives.ranks import forked
from tests.runtime.scripts import shuffle_shares


def join(ratio=1):
    speed_probe.of = lambda device, peers: ratio**peers.rank  # A test must not rest on a timing.
    paceline.init(timeout=60)
    shuffle_shares()


@pytest.fixture(scope="package")
def ranks():
    """`ranks(n)` is a job of n ranks, which all tests share. Those of `ranks(n, 4)` own rows as if
    each were four times as fast as the last."""
    jobs = {}
    with ExitStack() as stack:

        def job(size, ratio=1):
            if (size, ratio) not in jobs:
                jobs[size, ratio] = stack.enter_context(forked(size))
                jobs[size, ratio].run(join, ratio)
            return jobs[size, ratio]

        yield job
