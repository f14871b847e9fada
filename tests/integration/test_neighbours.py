"""Beside Kueue and Kubeflow Trainer. Neither runs here: Kueue has a stand-in, and the Job that a
TrainJob comes to is made by the test."""

import pytest

from tests.integration import kueue
from tests.integration.space import ONE_GPU, nodes_of
from tests.integration.test_chart import render
from tests.integration.test_gangs import A100, bound, waiting
from tests.support import eventually


def queued(space, **options):
    job = space.manifest(**options)
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "research"}
    space.api.create("trainingjobs", job)


def made(space, attempt):
    return eventually(lambda: len(pods := space.pods(attempt=attempt)) == 2 and pods)


def test_kueue_admits_a_job_as_one_group_and_its_preemption_spends_no_retry(plane, space):
    space.node("fast", gpus=2, model=A100)
    cheap = space.node("cheap", gpus=2, flavour="cheap")
    with kueue.stand_in(plane, space) as stand_in:
        queued(space, minWorkers=1, runPolicy={"backoffLimit": 0})
        space.condition("Scheduled", "False", saying="for Kueue to admit it to the queue research")
        first = stand_in.admit(made(space, 0), flavour="cheap")
        pods = space.running(2)
        assert nodes_of(pods) == [cheap] * 2
        stand_in.preempt(pods)
        space.condition("Restarting", saying="Kueue stopped it: Preempted")
        for pod in pods:
            space.exit(pod, 143)
        # The old pods still have their finalizers.
        assert stand_in.admit(made(space, 1)) != first
        for pod in space.running(2, attempt=1):
            space.exit(pod, 0)
        space.condition("Succeeded")


def test_a_job_that_kueue_deactivates_is_suspended(plane, space):
    space.node("a", gpus=2)
    with kueue.stand_in(plane, space) as stand_in:
        queued(space)
        stand_in.admit(made(space, 0))
        stand_in.preempt(space.running(2), "DeactivatedDueToMaximumExecutionTimeExceeded")
        assert space.condition("Suspended", saying="Kueue stopped it")["reason"] == "Deactivated"
        assert space.job()["spec"]["runPolicy"]["suspend"] and not space.pods(attempt=1)


def test_the_workload_of_a_lost_nodes_attempt_is_deleted_once_the_survivor_has_ended(plane, space):
    lost, _ = space.node("a"), space.node("b")
    with kueue.stand_in(plane, space) as stand_in, kueue.workloads(plane, space) as workloads:
        queued(space)
        _, group = stand_in.admit(made(space, 0))
        workloads.create(group)
        workloads.create("another")
        (survivor,) = (pod for pod in space.running(2) if pod["spec"]["nodeName"] != lost)
        unknown = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
        space.api.patch(f"nodes/{lost}/status", {"status": unknown})
        eventually(lambda: all("deletionTimestamp" in p["metadata"] for p in space.pods(attempt=0)))
        assert workloads.names() == {group, "another"}
        space.exit(survivor, 143)
        eventually(lambda: workloads.names() == {"another"})


def test_a_job_says_so_if_kueue_does_not_take_it(space):
    queued(space)
    space.condition("Created", saying="the quota of the queue research does not apply")


def start_the_runtimes_job(space):
    objects = render("--set=kubeflow.enabled=true")
    (runtime,) = (each for each in objects if each["kind"] == "ClusterTrainingRuntime")
    (replicated,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    job = replicated["template"]
    job["metadata"]["name"] = "train-node-0"
    job["spec"] |= {"completionMode": "Indexed", "completions": 3, "parallelism": 3}
    pod = job["spec"]["template"]["spec"]
    pod["nodeSelector"] = {"pool": space.name}
    pod["containers"][0] |= ONE_GPU
    space.node("a", gpus=2)
    space.api.create("jobs", job)
    waiting(space, "2 of 3 workers fit")
    space.node("b")
    return bound(space, 3)


def test_the_job_of_the_kubeflow_runtime_is_one_gang(space):
    notes = [pod["metadata"]["annotations"] for pod in start_the_runtimes_job(space)]
    assert [each["paceline.dev/world-size"] for each in notes] == ["3"] * 3


@pytest.mark.long  # the Job controller backs off
def test_the_job_of_the_kubeflow_runtime_outlives_an_eviction(space):
    for pod in (pods := start_the_runtimes_job(space)):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": pod["metadata"]}
        space.api.create(f"pods/{pod['metadata']['name']}/eviction", eviction)
        space.exit(pod, 143)
    space.finish_deleting(pods)
    old = {pod["metadata"]["uid"] for pod in pods}
    eventually(lambda: old.isdisjoint(pod["metadata"]["uid"] for pod in bound(space, 3)))
    assert not space.api.get("jobs/train-node-0")["status"].get("failed")
