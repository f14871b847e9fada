"""Gangs whose size is not simply the one that they state."""

import pytest

from tests.integration.test_gangs import bound, pod_spec
from tests.support import eventually


def set_quota(space, gpus, act="create"):
    body = {"metadata": {"name": "team"}, "spec": {"hard": {"requests.nvidia.com/gpu": str(gpus)}}}
    getattr(space.api, act)("resourcequotas" if act == "create" else "resourcequotas/team", body)
    eventually(lambda: space.api.get("resourcequotas/team")["status"].get("used"))


def test_an_elastic_job_runs_at_the_size_that_its_quota_allows(space, command):
    space.node("a", gpus=4)
    set_quota(space, 2)
    space.apply(workers=4, minWorkers=2)
    pods = space.running(2)
    assert {pod["metadata"]["annotations"]["paceline.dev/world-size"] for pod in pods} == {"2"}
    assert "does not grow, since the quota team had no room" in command("explain", "job")
    for pod in pods:
        space.exit(pod, 0)
    space.condition("Succeeded")


@pytest.mark.long
def test_a_waiting_job_takes_up_quota_that_has_come_free(space):
    set_quota(space, 2)
    space.apply(workers=4, minWorkers=2)
    space.condition("Created", saying="created 2 pods, since the quota team has no room for 4")
    set_quota(space, 3, "patch")
    space.condition("Created", saying="created 3 pods")
    space.node("a", gpus=4)
    for pod in space.running(3):
        space.exit(pod, 0)
    space.condition("Succeeded", saying="all 3 workers")


def test_a_job_that_could_not_resume_says_why_it_stays_small(space):
    space.node("a")
    space.apply(workers=2, minWorkers=1)
    space.running(1)
    space.condition("Running", saying="does not grow, since it has not reported a checkpoint")


@pytest.mark.parametrize("mode", ["Indexed", "NonIndexed"])
def test_a_job_that_makes_its_pods_in_waves_and_fewer_at_the_end_completes(space, mode):
    space.node("a", gpus=2)
    metadata = {
        "labels": {"paceline.dev/gang": "waves"},
        "annotations": {"paceline.dev/gang-size": "2"},
    }
    spec = pod_spec(space, restartPolicy="Never", schedulingGates=[{"name": "paceline.dev/gang"}])
    job = {"completionMode": mode, "completions": 5, "parallelism": 2}
    job["template"] = {"metadata": metadata, "spec": spec}
    space.api.create("jobs", {"metadata": {"name": "waves"}, "spec": job})
    for so_far, size in ((2, 2), (4, 2), (5, 1)):
        wave = [pod for pod in bound(space, so_far) if pod["status"]["phase"] == "Pending"]
        sizes = [pod["metadata"]["annotations"]["paceline.dev/world-size"] for pod in wave]
        assert sizes == [str(size)] * size
        for pod in wave:
            space.exit(pod, 0)
    eventually(lambda: space.api.get("jobs/waves")["status"].get("succeeded") == 5)
