"""Pods as real templates and clusters make them, after the API server has filled in its part."""

import pytest

from lab.paths import OTHER_KUBERNETES
from tests.integration.space import nodes_of
from tests.integration.test_sharing import add_claim
from tests.support import eventually

since_1_34 = pytest.mark.skipif(OTHER_KUBERNETES == "1.33", reason="1.33 drops this field")


def cpu(amount):
    return {"resources": {"requests": {"cpu": amount}}}


def test_a_sidecar_that_never_exits_goes_and_the_job_stays_finished(space):
    space.node("a")
    job = space.manifest(workers=1)
    job["spec"]["template"]["spec"]["containers"].append({"name": "sidecar", "image": "image"})
    space.api.create("trainingjobs", job)
    (pod,) = space.running(1)
    space.exit(pod, 0, phase="Running")
    space.condition("Succeeded")
    status = space.job()["status"]
    space.finish_deleting([pod])
    space.apply("later", workers=1)
    space.bound(1, "later")
    assert space.job()["status"] == status and not space.pods()


@pytest.mark.parametrize(
    ("trainer", "pod"),
    [
        (cpu("45e-1"), {}),
        (cpu(1), {"initContainers": [{"name": "i", "image": "i", **cpu("4500m")}]}),
        (
            cpu(3),
            {
                "initContainers": [
                    {"name": "s", "image": "i", "restartPolicy": "Always", **cpu(1.5)}
                ]
            },
        ),
        pytest.param(cpu(1), cpu("4.5"), marks=since_1_34),
        ({"resources": {"limits": {"cpu": "0.0045k"}}}, {}),
    ],
    ids=["an exponent", "an init container", "a native sidecar", "for the pod", "a limit alone"],
)
def test_a_pod_is_booked_as_kube_scheduler_books_it(space, trainer, pod):
    space.node("a")  # of 8 cores
    space.apply(trainer=trainer, pod=pod)
    space.condition("Scheduled", "False", saying="1 of 2 workers fit")
    space.node("b")
    assert len(set(nodes_of(space.bound(2)))) == 2


def test_tainted_and_cordoned_nodes_are_not_planned_on(space):
    taint = {"taints": [{"key": "kept", "effect": "NoSchedule"}]}
    for name, spec in {"tainted": taint, "cordoned": {"unschedulable": True}}.items():
        space.api.patch(f"nodes/{space.node(name, gpus=2)}", {"spec": spec})
    space.apply()
    space.condition("Scheduled", "False", saying="0 of 2 workers fit")
    space.apply("tolerant", pod={"tolerations": [{"key": "kept", "operator": "Exists"}]})
    assert set(nodes_of(space.bound(2, "tolerant"))) == {f"{space.name}-tainted"}


def test_a_small_gang_does_not_take_the_room_that_a_large_one_waits_for(space):
    space.node("a", gpus=2)
    space.apply("first", workers=1)
    (first,) = space.running(1, "first")
    space.apply("large")
    space.condition("Scheduled", "False", name="large", saying="Room is reserved")
    space.apply("small", workers=1)
    space.condition("Scheduled", "False", name="small", saying="Place in the queue: 2")
    space.exit(first, 0)
    space.bound(2, "large")


def test_a_missing_secret_is_named_and_so_is_a_lack_of_memory(space):
    space.node("a")
    space.apply(workers=1, runPolicy={"backoffLimit": 0})
    (pod,) = space.bound(1)
    waiting = {"reason": "CreateContainerConfigError", "message": 'secret "key" not found'}
    space.report(pod, "Pending", {"waiting": waiting})
    space.condition("Running", "False", saying='secret "key" not found')
    space.exit(pod, 137, reason="OOMKilled")
    assert space.condition("Failed", saying="worker 0")["reason"] == "OutOfMemory"


def test_a_large_worker_gets_what_it_needs_and_a_warning_about_its_idle_gpus(space):
    space.node("a", gpus=8)
    trainer = {
        "resources": {"limits": {"nvidia.com/gpu": 8}, "requests": {"cpu": 8}},
        "env": [{"name": "PET_SHUTDOWN_TIMEOUT", "value": "7"}],
    }
    space.apply(workers=1, trainer=trainer, checkpoint=add_claim(space, "ReadWriteMany"))
    (pod,) = eventually(space.pods)
    (container,) = pod["spec"]["containers"]
    values = {each["name"]: each.get("value") for each in container["env"]}
    assert (values["OMP_NUM_THREADS"], values["PET_SHUTDOWN_TIMEOUT"]) == ("1", "7")
    assert pod["spec"]["terminationGracePeriodSeconds"] == 300
    assert "/dev/shm" in {mount["mountPath"] for mount in container["volumeMounts"]}
    space.api.delete("trainingjobs/job")
    space.node("b", gpus=8)  # If its pod was bound by now, no kubelet ends it.
    space.apply("idle", workers=1, trainer=trainer)
    space.running(1, "idle")
    space.condition("Running", name="idle", saying="use `torchrun`")
