"""TeamQuotas, and the queue as users see it."""

import json

import pytest

from lab import jobs
from lab.api import RefusedError
from tests.integration.space import ONE_GPU
from tests.integration.test_chart import may
from tests.support import eventually


def status(space, name):
    return space.api.get(f"teamquotas/{name}").get("status", {})


def test_an_owner_shrinks_a_borrower_that_has_a_budget_and_the_queue_shows_the_rest(
    space, guest, quota, command
):
    space.node("a", gpus=4, model="NVIDIA-L40S")
    quota("vision", space.name, guaranteed=[{"model": "L40S", "count": 2}], limit=[{"count": 2}])
    guest.apply(workers=4, minWorkers=1, runPolicy={"backoffLimit": 0})
    lent = guest.running(4)
    budget = {"metadata": {"name": "all"}, "spec": {"selector": {}, "minAvailable": 4}}
    guest.api.create("poddisruptionbudgets", budget)
    for pod in lent:  # the API server lets pods that are not ready go anyway
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        guest.api.patch(f"pods/{pod['metadata']['name']}/status", ready)
    guest.apply("behind", workers=2)
    guest.condition("Scheduled", "False", name="behind", saying="Place in the queue")
    space.apply("own")
    guest.condition("Restarting", saying="guaranteed its devices asks for them, and starts again")
    guest.finish_deleting(lent)
    space.running(2, "own")
    guest.running(2, attempt=1)

    space.apply("more", workers=1)

    def listed(*flags):
        return {each["name"]: each for each in json.loads(command("queue", "-ojson", *flags))}

    eventually(lambda: listed()["more"]["team"] == "vision", every=1)
    assert listed().keys() == {"more"} and listed("-A").keys() == {"more", "behind"}
    assert "past its limit of 2" in command("queue")
    assert "Expected start: unknown, from place" in command("explain", "more")
    found = status(space, "vision")
    assert [found[key] for key in ("used", "borrowed", "waiting")] == [2, 0, 1]


def test_a_quota_that_cannot_hold_says_why_by_name(space, quota):
    space.node("a", gpus=4, model="NVIDIA-L40S")
    quota("first", space.name, guaranteed=[{"model": "L40S", "count": 3}])
    quota("second", space.name, guaranteed=[{"model": m, "count": 2} for m in ("L40S", "B200")])
    expected = [
        f"the team first also names the namespace {space.name}, which counts for first",
        "no node has the model B200",
        "5 devices are guaranteed to first, second, but the cluster has 4 of NVIDIA L40S",
    ]

    def validity():
        return jobs.condition({"status": status(space, "second")}, "Valid")

    assert eventually(validity)["message"].split("; ") == expected
    with pytest.raises(RefusedError, match="count"):
        quota("third", "other", guaranteed=[{"count": -1}])


def test_only_administrators_write_a_quota(plane, space):
    plane.kubectl("create", "clusterrolebinding", space.name, "--clusterrole=admin", "--user=lead")
    assert may(plane, "lead", space.name, "create", "trainingjobs")
    assert not may(plane, "lead", space.name, "create", "teamquotas")


def test_a_teams_maximum_ends_a_job_that_is_already_running(space, quota):
    space.node("a", gpus=2)
    space.apply()
    pods = space.running(2)
    quota("brief", space.name, maxTimeSeconds=1)
    assert space.condition("Failed", saying="the team brief")["reason"] == "TimeLimitExceeded"
    space.finish_deleting(pods)


def test_a_notebook_with_a_budget_gives_a_guaranteed_gpu_back(space, guest, quota):
    node = space.node("a")
    container = {"name": "notebook", "image": "image", **ONE_GPU}
    metadata = {"name": "notebook", "labels": {"app": "notebook"}}
    spec = {"nodeName": node, "containers": [container]}
    notebook = guest.api.create("pods", {"metadata": metadata, "spec": spec})
    guest.api.patch("pods/notebook/status", {"status": {"phase": "Running"}})
    budget = {"maxUnavailable": 0, "selector": {"matchLabels": metadata["labels"]}}
    guest.api.create("poddisruptionbudgets", {"metadata": {"name": "keep"}, "spec": budget})
    space.apply(workers=1)
    space.condition("Scheduled", "False", saying="In its way: 1 pod of other namespaces")
    quota("owners", space.name, guaranteed=[{"count": 1}])
    guest.finish_deleting([notebook])
    space.bound(1)
