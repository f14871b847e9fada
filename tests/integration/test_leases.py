"""Leading through a Lease, while the API server is slow or silent."""

import asyncio
import signal
import uuid

import pytest

from paceline_core.kube import connect
from paceline_core.lease import Lease, LeaseTimes
from tests.integration.space import SCHEDULER_FLAGS
from tests.support import eventually

SHORT = ["--lease-duration-seconds=4", "--renew-deadline-seconds=3", "--retry-period-seconds=1"]
FLAGS = {"operator": [], "scheduler": SCHEDULER_FLAGS}


def restart(services, *flags):
    for part, own in FLAGS.items():
        services.stop(part)
        services.start(part, *own, *flags, wait=part == "scheduler")


@pytest.mark.long
def test_both_services_stand_by_when_they_lose_their_leases_and_then_lead_again(
    plane, services, space
):
    def said(text):
        return [services.log(part).read_text().count(text) for part in FLAGS]

    def says_again(text, before):
        eventually(lambda: all(new > old for new, old in zip(said(text), before, strict=True)))

    led, lost = said("leading as"), said("standing by")
    restart(services, *SHORT)
    try:
        says_again("leading as", led)
        plane.processes["kube-apiserver"].send_signal(signal.SIGSTOP)
        try:
            says_again("standing by", lost)
        finally:
            plane.processes["kube-apiserver"].send_signal(signal.SIGCONT)
        space.node("a", gpus=2)
        space.apply()
        space.bound(2)
        assert [services.processes[part].poll() for part in FLAGS] == [None, None]
    finally:
        restart(services)


def test_a_restarted_container_takes_back_its_own_lease_and_no_other_pod_does(plane, monkeypatch):
    async def holds(pod):
        monkeypatch.setenv("PACELINE_POD_UID", pod)
        async with connect("test") as kube:
            return await Lease(kube, "default", name, LeaseTimes())._try() is not None

    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    name = uuid.uuid4().hex
    assert [asyncio.run(holds(pod)) for pod in "aba"] == [True, False, True]
