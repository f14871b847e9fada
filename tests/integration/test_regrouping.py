"""Workers that come and go within one attempt. The test plays the kubelets and Prometheus."""

import pytest

from paceline_core.contract import env, gang
from paceline_core.contract.worker import Outcome, Summary
from tests.integration import kueue, readings
from tests.integration.space import SCHEDULER_FLAGS
from tests.integration.test_sizes import set_quota
from tests.operator.test_manifests import environment
from tests.support import eventually

LEFT = Summary(outcome=Outcome.LEFT).encode()


class Control:
    """The operator and the scheduler, reading what the test says of the workers."""

    def __init__(self, services, prometheus):
        self._services, self._prometheus = services, prometheus

    def restart(self, *, heard=True):
        flags = self._prometheus.flags if heard else []
        hasty = ["--restart-seconds=1"] if heard else []
        for part, own in (("operator", []), ("scheduler", [*SCHEDULER_FLAGS, *hasty])):
            self._services.stop(part)
            self._services.start(part, *flags, *own)

    def train(self, *pods):
        self._prometheus.said = readings.of_members(pods)


@pytest.fixture(scope="module")
def control(services):
    with readings.stand_in() as prometheus:
        control = Control(services, prometheus)
        control.restart()
        yield control
        control.restart(heard=False)


def name(pod):
    return pod["metadata"]["name"]


def apply(space, labels=None, **options):
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    claim["storageClassName"] = "shared"
    space.api.create("persistentvolumeclaims", {"metadata": {"name": "c"}, "spec": claim})
    job = space.manifest(checkpoint={"claimName": "c"}, **options)
    job["metadata"]["labels"] = labels or {}
    space.api.create("trainingjobs", job)


def training(space, control, count):
    pods = space.running(count)
    control.train(*pods)
    eventually(lambda: space.job()["status"]["attempt"].get("regroups"))
    return pods


def newcomer(space, index, generation=1, *, bound=True):
    def probe():
        found = [pod for pod in space.pods() if name(pod).endswith(f"-0-{index}-{generation}")]
        assert found and (not bound or found[0]["spec"].get("nodeName")), space.job()["status"]
        return found[0]

    return eventually(probe)


def join(space, control, pod, *members):
    space.report(pod, "Running", {"running": {}})
    control.train(*members)

    def probe():
        status = space.job()["status"]
        listed = [each["pod"] for each in status["attempt"]["workers"] if "presence" not in each]
        assert listed == [name(each) for each in members], status
        return status["active"] == len(members)

    eventually(probe)


def leave(space, pod):
    eventually(lambda: "deletionTimestamp" in space.api.get(f"pods/{name(pod)}")["metadata"])
    space.exit(pod, 143, LEFT)
    space.api.delete(f"pods/{name(pod)}", gracePeriodSeconds="0")


def succeed(space, *pods):
    for pod in pods:
        assert "deletionTimestamp" not in space.api.get(f"pods/{name(pod)}")["metadata"]
        space.exit(pod, 0)
    space.condition("Succeeded")
    status = space.job()["status"]
    assert status["attempt"]["number"] == 0
    return status


def test_an_elastic_job_loses_a_worker_grows_and_is_shrunk_in_one_attempt(
    space,
    guest,
    quota,
    control,
    command,
):
    space.node("a", gpus=2)
    quota("vision", space.name, guaranteed=[{"count": 1}])
    apply(guest, workers=3, minWorkers=1)
    zero, one = training(guest, control, 2)
    assert environment(zero)[env.IN_PLACE] == "1"

    guest.exit(zero, 137)
    control.train(one)
    zero = newcomer(guest, 0)
    assert environment(zero)[env.JOINS_AS] == "0/2"
    join(guest, control, zero, zero, one)

    space.node("b")
    two = newcomer(guest, 2)
    assert environment(two)[env.JOINS_AS] == "2/2"
    join(guest, control, two, zero, one, two)

    space.apply("own", workers=1)
    leave(guest, two)
    (own,) = space.running(1, "own")
    guest.condition(
        "Running", saying="2 of 3 workers have started. It does not grow, since no idle"
    )
    space.exit(own, 0)
    late = newcomer(guest, 2, 2)
    guest.exit(late, 143, LEFT)
    status = succeed(guest, zero, one)
    assert status["failures"] == 1 and "Reclaimed" in status["departures"][1]["message"]
    assert "exited with code 137" in command("explain", "job", "-n", guest.api.namespace)


def test_a_lost_node_is_replaced_across_restarts_of_both_services_without_prometheus(
    space, control
):
    space.node("a"), space.node("b")
    apply(space)
    zero, one = training(space, control, 2)
    control.restart(heard=False)
    try:
        unknown = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
        space.api.patch(f"nodes/{one['spec']['nodeName']}/status", {"status": unknown})
        newcomer(space, 1, bound=False)
        spare = space.node("c")
        one = newcomer(space, 1)
    finally:
        control.restart()
    assert one["spec"]["nodeName"] == spare
    join(space, control, one, zero, one)
    assert not succeed(space, zero, one).get("failures")


def test_a_full_resource_quota_takes_the_replacement_once_the_old_pod_has_gone(space, control):
    space.node("a", gpus=3)
    set_quota(space, 2)
    apply(space)
    zero, one = training(space, control, 2)
    space.api.delete(f"pods/{name(one)}")
    eventually(lambda: space.job()["status"].get("departures"))
    leave(space, one)
    one = newcomer(space, 1)
    join(space, control, one, zero, one)
    succeed(space, zero, one)


def test_a_replacement_takes_its_place_in_kueues_group(plane, space, control):
    space.node("a", gpus=3)
    with kueue.stand_in(plane, space) as stand_in:
        apply(space, {"kueue.x-k8s.io/queue-name": "research"})
        group = stand_in.admit(eventually(lambda: len(pods := space.pods()) == 2 and pods))
        zero, one = training(space, control, 2)
        space.api.delete(f"pods/{name(one)}")
        eventually(lambda: space.job()["status"].get("departures"))
        assert len(space.pods()) == 2
        space.exit(one, 143, LEFT)
        assert (
            stand_in.admit([space.api.get(f"pods/{name(zero)}"), newcomer(space, 1, bound=False)])
            == group
        )
        one = newcomer(space, 1)
        join(space, control, one, zero, one)
        stand_in.preempt([one])
        space.condition("Restarting", saying="Kueue stopped it")


def test_workers_move_to_faster_gpus_while_the_job_trains(space, control):
    space.node("slow", gpus=2)
    apply(space, workers=2)
    olds = training(space, control, 2)
    fast = space.node("fast", gpus=2, model="NVIDIA-H100-80GB-HBM3")
    news = [newcomer(space, index) for index in range(2)]
    for old, new in zip(olds, news, strict=True):
        asked = space.api.get(f"pods/{name(old)}")["metadata"]
        assert asked["annotations"][gang.MOVE_TO].startswith(fast)
        assert "deletionTimestamp" not in asked and new["spec"]["nodeName"] == fast
    for old, new in zip(olds, news, strict=True):
        space.report(new, "Running", {"running": {}})
        space.exit(old, 143, LEFT)
    join(space, control, news[1], *news)
    assert [each["reason"] for each in succeed(space, *news)["departures"]] == ["Moved"] * 2
