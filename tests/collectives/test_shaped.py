"""The tuner on real shaped links. The slow link is so slow that load cannot hide it."""

import os

import pytest
import torch

from bench import ranks
from paceline import collectives
from paceline.collectives import tuner
from paceline.collectives.communicator import shared
from paceline.collectives.survey import settle
from paceline.job import session

SLOW = 200e6


@pytest.mark.skipif(not ranks.available(), reason="shaping links needs root and iproute2")
def test_the_tuner_finds_a_slow_link_and_follows_when_it_moves():
    with ranks.cluster([ranks.Node(), ranks.Node(), ranks.Node(link=SLOW)]) as nodes:
        env = {"PACELINE_BACKEND": "gloo", "CUDA_VISIBLE_DEVICES": ""}
        first, *others = nodes.run(["-m", __name__], env=env, timeout=200)
    assert all(other == first for other in others)
    assert [found["slowest"] for found in first] == [2, 0]
    assert [found["generation"] for found in first] == [0, 1]


def main():
    del os.environ["GLOO_SOCKET_IFNAME"]  # `init` must find the interface
    rank = session.init(timeout=60).rank
    tuner._SECONDS_BETWEEN_LOOKS = 0
    comm = shared(False)

    def call():
        assert (collectives.all_reduce(torch.ones(128 << 10)) == 3).all()

    def state():
        settle(comm, call)
        ports = comm.tuner.links().ports
        slowest = ports.index(min(ports))
        return {
            "slowest": slowest,
            "plan": str(comm.last_plan),
            "generation": comm.tuner.generation,
        }

    before = state()
    for _ in range(6):  # the tuner learns the usual time
        call()
    ranks.shape_own_link(SLOW / 2 if rank == 0 else None)
    for _ in range(100):
        call()
        if comm.tuner.generation:
            break
    ranks.report([before, state()])


if __name__ == "__main__":
    main()
