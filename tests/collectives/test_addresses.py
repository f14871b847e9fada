"""Hosts whose own name leads to loopback, as on Debian and Ubuntu."""

import os

import pytest
import torch
import torch.distributed as dist

from bench import ranks
from paceline import collectives
from paceline.job import session


@pytest.mark.skipif(not ranks.available(), reason="several hosts need root and iproute2")
def test_our_groups_connect_beside_a_group_of_the_scripts_own():
    with ranks.cluster([ranks.Node(), ranks.Node()]) as nodes:
        env = {"PACELINE_BACKEND": "gloo", "CUDA_VISIBLE_DEVICES": ""}
        assert nodes.run(["-m", __name__], env=env, timeout=100) == [2, 2]


def main():
    if os.environ["RANK"] == "0":
        os.environ["MASTER_ADDR"] = "127.0.1.1"
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]  # A group of NCCL's would not have needed it.
    session.init(timeout=30)
    ranks.report(collectives.all_reduce(torch.ones(1)).item())


if __name__ == "__main__":
    main()
