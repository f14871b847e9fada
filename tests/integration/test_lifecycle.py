"""The operator against a real API server."""

import pytest

from lab import jobs
from paceline_core.contract.worker import Outcome, RankSummary, Summary
from tests.integration.space import nodes_of
from tests.support import LOCKED_DOWN, UNPRIVILEGED, eventually

NO_RETRY = {"runPolicy": {"backoffLimit": 0}}


def test_a_job_goes_from_created_to_succeeded(space):
    space.node("a", gpus=2)
    space.apply()
    pods = space.running(2)
    (service,) = space.api.items("services")
    assert {pod["spec"]["subdomain"] for pod in pods} == {service["metadata"]["name"]}
    assert {pod["metadata"]["annotations"]["paceline.dev/world-size"] for pod in pods} == {"2"}
    ranks = (RankSummary(0, 0.75, 30), RankSummary(1, 0.25, 10))
    for pod in pods:
        space.exit(
            pod, 0, Summary(outcome=Outcome.FINISHED, world_size=2, step=5, ranks=ranks).encode()
        )
    space.condition("Succeeded")
    job = space.job()
    assert [worker["share"] for worker in jobs.workers(job)] == [0.75, 0.25]
    assert [c["type"] for c in job["status"]["conditions"] if c["status"] == "True"] == [
        "Created",
        "Scheduled",
        "Succeeded",
    ]
    assert job["status"]["observedGeneration"] == 1 and "finalizers" not in job["metadata"]
    reasons = ["Placed", "PodsCreated", "WorkersRunning", "WorkersSucceeded"]
    eventually(lambda: sorted(e["reason"] for e in events(space)) == reasons)


def events(space):
    return space.api.items("events", fieldSelector="involvedObject.kind=TrainingJob")


def test_a_failure_stops_the_others_and_keeps_the_failed_pod(space):
    space.node("a", gpus=2)
    space.apply(**NO_RETRY)
    healthy, failing = space.running(2)
    space.exit(failing, 3, "Traceback\nValueError: bad batch")
    failed = space.condition("Failed", saying="ValueError: bad batch")
    assert failed["reason"] == "WorkerFailed" and "worker 1" in failed["message"]
    space.finish_deleting([healthy])
    assert [pod["metadata"]["name"] for pod in space.pods()] == [failing["metadata"]["name"]]


def test_a_long_error_reaches_the_condition_whole_from_a_summary_or_a_log(space):
    error = "RuntimeError: " + "\n".join(['no GPU can be used: see "/usr/local/nvidia".'] * 14)
    frames = '  File "/usr/lib/python3/site-packages/paceline/world.py", line 1\n    init()\n' * 9
    text = f"Traceback (most recent call last):\n{frames}{error}"
    messages = {"summary": Summary(outcome=Outcome.FAILED, error=text).encode(), "log": text}
    space.node("a", gpus=2)
    for name, message in messages.items():
        space.apply(name, workers=1, **NO_RETRY)
        space.exit(space.running(1, name)[0], 1, message)
    for name in messages:
        assert space.condition("Failed", name=name)["message"].endswith(error)


def test_a_deleted_pod_restarts_the_gang_once_and_spends_no_retry(space):
    space.node("a", gpus=2)
    space.apply(**NO_RETRY)
    pods = space.running(2)
    space.exit(pods[0], 1, "Connection closed by peer")  # the survivor's exit arrives first
    space.api.delete(f"pods/{pods[1]['metadata']['name']}")
    assert space.condition("Restarting")["reason"] == "Disrupted"
    space.finish_deleting(pods)
    space.running(2, attempt=1)
    assert "failures" not in space.job()["status"]


def test_a_lost_node_is_left_behind_without_waiting_for_its_pod(space):
    first = space.node("a")
    space.apply(workers=1)
    space.running(1)
    second = space.node("b")
    unknown = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
    space.api.patch(f"nodes/{first}/status", {"status": unknown})
    assert nodes_of(space.bound(1, attempt=1)) == [second]
    assert "deletionTimestamp" in space.pods(attempt=0)[0]["metadata"]


def test_a_quota_that_fits_part_of_a_gang_leaves_no_pod_until_it_fits_all(space):
    space.node("a", gpus=3)
    space.api.create(
        "resourcequotas", {"metadata": {"name": "few"}, "spec": {"hard": {"pods": "2"}}}
    )
    eventually(lambda: space.api.get("resourcequotas/few")["status"].get("used"))
    space.apply(workers=3, **NO_RETRY)
    space.condition("Created", "False", saying="exceeded quota: few")
    eventually(lambda: not space.pods())
    space.api.delete("resourcequotas/few")
    space.bound(3)


@pytest.mark.parametrize(
    ("trainer", "named"),
    [
        ({"resource": {}}, "resource"),
        ({"volumeMounts": [{"name": "absent", "mountPath": "/x"}]}, "absent"),
        ({"env": [{"name": "MASTER_PORT", "value": "any"}]}, "MASTER_PORT"),
        ({"resources": {"limits": {"cpu": "lots"}}}, "lots"),
    ],
)
def test_a_template_that_only_later_proves_wrong_fails_the_job_with_the_cause(
    space, trainer, named
):
    space.apply(trainer=trainer)
    assert space.condition("Failed", saying=named)["reason"] == "InvalidSpec"
    assert not space.pods()


@pytest.mark.parametrize("name", ["1.starts.with.a-digit", "n" * 63, "n" * 39 + "-" + "n" * 9])
def test_any_name_that_is_accepted_can_run(space, name):
    space.node("a")
    space.apply(name, workers=1)
    space.bound(1, name)


def test_suspending_removes_the_pods_and_resuming_brings_a_new_gang(space):
    space.node("a", gpus=2)
    space.apply(runPolicy={"backoffLimit": 0, "ttlSecondsAfterFinished": 0})
    pods = space.running(2)
    space.api.patch("trainingjobs/job", {"spec": {"runPolicy": {"suspend": True}}})
    space.condition("Suspended")
    space.finish_deleting(pods)
    space.api.patch("trainingjobs/job", {"spec": {"runPolicy": {"suspend": False}}})
    for pod in space.running(2, attempt=1):
        space.exit(pod, 0)
    eventually(lambda: not space.api.items("trainingjobs"))


def test_kubectl_scale_restarts_the_gang_at_the_new_size(plane, space):
    space.node("a", gpus=3)
    space.apply()
    pods = space.running(2)
    plane.kubectl("scale", "tj/job", "--replicas=3", f"--namespace={space.name}")
    space.finish_deleting(pods)
    space.bound(3, attempt=1)


def test_a_deadline_ends_a_job_that_nothing_else_touches(space):
    space.apply(runPolicy={"activeDeadlineSeconds": 2})
    assert space.condition("Failed")["reason"] == "DeadlineExceeded"
    eventually(lambda: not space.pods())


def test_workers_are_admitted_under_restricted_pod_security(space):
    enforce = {"pod-security.kubernetes.io/enforce": "restricted"}
    space.api.patch(f"namespaces/{space.name}", {"metadata": {"labels": enforce}})
    space.node("a")
    trainer, pod = {"securityContext": LOCKED_DOWN}, {"securityContext": UNPRIVILEGED}
    space.apply(workers=1, trainer=trainer, pod=pod)
    (worker,) = space.bound(1)
    assert not any("projected" in volume for volume in worker["spec"]["volumes"])


def test_a_standby_takes_over_and_sees_what_happened_meanwhile(services, space):
    space.node("a", gpus=2)
    space.apply()
    pods = space.running(2)
    services.start("operator", name="standby")
    assert services.stop("operator") == 0
    services.processes["operator"] = services.processes.pop("standby")
    services.ports["operator"] = services.ports.pop("standby")
    for pod in pods:
        space.exit(pod, 0)
    space.condition("Succeeded")
    assert space.job()["status"]["attempt"]["number"] == 0
