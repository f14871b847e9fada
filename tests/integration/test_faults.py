"""Blocked starts and bad nodes, with the real operator and scheduler."""

import json
import time
from urllib.request import urlopen

import pytest

from lab.api import Api, RefusedError
from paceline_core.times import format_time
from tests.integration.space import Space, nodes_of
from tests.support import eventually


def backdate(space, **fields):
    """Spares the test a wait: the status is all that the operator remembers."""
    space.api.patch("trainingjobs/job/status", {"status": fields})


def test_a_mount_that_only_events_explain_is_named_and_holds_no_node_until_it_can_work(space):
    space.node("a")
    space.apply(workers=1, pod={"volumes": [{"name": "v", "configMap": {"name": "settings"}}]})
    (pod,) = space.bound(1)
    about = {"kind": "Pod"} | {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
    text = 'MountVolume.SetUp failed for volume "v" : configmap "settings" not found'
    event = {"involvedObject": about, "type": "Warning", "reason": "FailedMount", "message": text}
    space.api.create("events", {"metadata": {"name": "mount"}, **event})
    space.condition("Running", "False", saying="starting")
    past = format_time(time.time() - 600)
    backdate(space, startTime=past, attempt={"releaseTime": past})
    assert space.condition("Running", "False", saying=text)["reason"] == "CannotStart"
    backdate(space, attempt={"troubleTime": past})
    space.condition("Restarting", saying=text)
    space.finish_deleting([pod])
    backdate(space, attempt={"verdict": {"time": past}})
    space.condition("Created", "False", saying="the ConfigMap settings does not exist")
    assert not space.pods()
    space.api.create("configmaps", {"metadata": {"name": "settings"}})
    space.bound(1, attempt=1)


def test_an_exit_code_cannot_be_both_final_and_free(space):
    with pytest.raises(RefusedError, match="cannot be in both"):
        space.apply(runPolicy={"finalExitCodes": [1, 2], "freeExitCodes": [2]})


def reject(space, pod):
    why = {"reason": "UnexpectedAdmissionError", "message": "Pod was rejected: no healthy devices"}
    space.api.patch(
        f"pods/{pod['metadata']['name']}/status", {"status": {"phase": "Failed", **why}}
    )


def test_jobs_leave_a_bad_node_and_put_it_under_suspicion_until_it_is_cleared(
    plane, services, space, command
):
    def listed():
        return {each["name"]: each for each in json.JSONDecoder().raw_decode(nodes("-ojson"))[0]}

    def nodes(*words, **options):
        return command("nodes", *words, **options)

    def metrics():
        with urlopen(f"http://127.0.0.1:{services.ports['operator']}/metrics") as answer:
            return answer.read().decode()

    def placed(name):
        space.apply(name, workers=1)
        return nodes_of(space.bound(1, name))

    bad, good = space.node("bad", gpus=2, model="A100"), space.node("good", gpus=4)
    other = Space(Api(plane, "default"))
    other.name = space.name
    try:
        for each in (space, other):
            each.apply(workers=1, runPolicy={"backoffLimit": 0})
        first, second = space.running(1) + other.bound(1)
        assert nodes_of([first, second]) == [bad, bad]
        space.exit(first, 1, "CUDA error: uncorrectable ECC error encountered")
        reject(other, second)
        for each, reason in ((space, "NodeFailed"), (other, "PodRejected")):
            assert nodes_of(each.bound(1, attempt=1)) == [good]
            status = each.job()["status"]
            assert "failures" not in status and status["history"][0]["reason"] == reason
    finally:
        other.api.delete("trainingjobs")
        other.api.delete("pods", gracePeriodSeconds="0")
    eventually(lambda: f'paceline_suspect_node{{evidence="jobs",name="{bad}"}} 1' in metrics())
    assert "default/job" in listed()[bad]["suspicion"]["message"]
    assert placed("while-suspected") == [good]
    nodes("--clear", bad)
    assert "no node called" in nodes("--clear", bad, code=2)
    eventually(lambda: bad not in metrics())
    assert placed("cleared") == [bad]
