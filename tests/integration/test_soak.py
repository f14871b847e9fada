"""A thousand random faults. The seed fixes their kinds and order, but not what they hit."""

import os
import random

import pytest

from lab import programs
from lab.control_plane import on_loopback
from lab.services import Services
from tests.integration import readings
from tests.integration.soak.cluster import SERVICES, Cluster
from tests.integration.soak.faults import FAULTS, WEIGHTS
from tests.support import eventually, need_programs

COUNT = 1000
SEED = int(os.environ.get("SOAK_SEED", "0"))
AT_EXIT = "closing of asynchronous generator <async_generator object infinite_watch"
"""asyncio closes kopf's nested generators in any order as the process ends."""


def soak(cluster, script):
    """A fault lasts for some ticks, and the next strikes meanwhile."""
    mends, ticks = [], 0

    def tick():
        nonlocal ticks
        ticks += 1
        for due, mend in [each for each in mends if each[0] <= ticks]:
            mends.remove((due, mend))
            mend()
        cluster.tick()

    for fault in script.choices(FAULTS, WEIGHTS, k=COUNT):
        while not cluster.kubelets.training:
            tick()
        if mend := fault(cluster, cluster.chance.choice(cluster.kubelets.training)):
            mends.append((ticks + script.randint(1, 60), mend))
        for _ in range(script.randint(1, 6)):
            tick()
    for _, mend in mends:
        mend()
    while cluster.unfinished:
        cluster.tick(refill=False)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_no_job_is_lost_or_stuck_no_node_overbooked_and_no_attempts_overlap(tmp_path):
    need_programs(*programs.CONTROL_PLANE)
    with on_loopback(tmp_path) as plane, readings.stand_in() as prometheus:
        services = Services(plane)
        try:
            services.install_chart()
            cluster = Cluster(plane, services, prometheus, random.Random(SEED))
            soak(cluster, random.Random(SEED))
            eventually(lambda: cluster.tick(refill=False) or not cluster.api.items("pods"))
            assert [services.processes[name].poll() for name in SERVICES] == [None] * len(SERVICES)
        finally:
            services.stop_all()
    assert cluster.succeeded >= 20 and len(cluster.rejoined) >= 20
    for name in SERVICES:
        lines = services.log(name).read_text().splitlines()
        assert not [line for line in lines if '"exception"' in line and AT_EXIT not in line]
