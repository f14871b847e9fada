"""Blocked starts and bad nodes, with the real operator and scheduler."""

import time

import pytest

from lab.api import RefusedError
from paceline_core.times import format_time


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
