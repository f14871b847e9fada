from contextlib import ExitStack

import pytest

import paceline
from tests.collectives.ranks import forked
from tests.runtime.scripts import shuffle_shares


def join():
    paceline.init(timeout=60)
    shuffle_shares()


@pytest.fixture(scope="package")
def ranks():
    """`ranks(n)` is a job of n ranks, which all tests share."""
    jobs = {}
    with ExitStack() as stack:

        def job(size):
            if size not in jobs:
                jobs[size] = stack.enter_context(forked(size))
                jobs[size].run(join)
            return jobs[size]

        yield job
