"""Limits on the time that a job holds nodes, and what Kueue asks of a running job."""

from dataclasses import replace

import pytest

from paceline_operator.builders import manifests
from paceline_operator.model.team import Team, team_of
from paceline_operator.planning.plan import plan
from paceline_operator.planning.records import Observed
from tests.operator.world import World, job_of, running
from tests.support import training_job

ON_GPUS = {"trainer": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}


def test_only_time_on_nodes_counts_and_it_adds_up_over_attempts():
    world = World(runPolicy={"timeLimitSeconds": 100})
    world.wait(5000)
    world.start()
    world.wait(60)
    world.delete(world.gang[0])
    world.settle()
    world.restart()
    world.wait(5000)
    world.start()
    world.wait(39)
    assert world.status.state == "Running"
    world.wait(1)
    assert world.condition("Failed").reason == "TimeLimitExceeded"
    assert world.status.service_seconds == 100


def test_the_workers_are_stopped_with_their_whole_grace_whatever_the_cleaning_policy():
    world = running(runPolicy={"timeLimitSeconds": 9, "cleanPodPolicy": "None"})
    world.wait(9)
    assert all(pod.gone_by for pod in world.gang) and world.plan.grace_seconds is None


@pytest.mark.parametrize(("own", "ends"), [(None, 50), (80, 50), (20, 20)])
def test_a_teams_maximum_caps_the_jobs_own_limit(own, ends):
    world = World(runPolicy={"timeLimitSeconds": own})
    world.team = Team("vision", max_seconds=50)
    world.start()
    world.wait(500)
    assert world.status.service_seconds == ends
    assert ("the team vision" in world.condition("Failed").message) == (ends == 50)


def test_a_namespace_belongs_to_the_oldest_team_that_names_it():
    teams = [Team(name, made, frozenset("n")) for name, made in (("a", "2026"), ("b", "2025"))]
    assert (team_of("n", teams).name, team_of("other", teams).name) == ("b", "")


def idle_for(world, seconds, nodes=("n0", "n1")):
    world.idle_nodes = set(nodes)
    world.settle()
    world.wait(seconds)
    world.settle()


def test_a_job_is_suspended_once_all_its_gpus_have_been_idle_for_the_teams_time():
    world = running(**ON_GPUS)
    world.team = Team("vision", idle_seconds=600)
    idle_for(world, 500)
    idle_for(world, 900, ["n0"])
    idle_for(world, 599)
    assert world.status.state == "Running"
    idle_for(world, 1)
    assert (world.status.state, world.condition("Suspended").reason) == ("Suspended", "Idle")
    world.reap()
    world.edit(runPolicy={"suspend": False})
    assert world.status.state == "Queued" and not world.status.failures


@pytest.mark.parametrize(("options", "seconds"), [(ON_GPUS, None), ({}, 600)])
def test_it_is_left_alone_by_default_and_if_it_has_no_gpus(options, seconds):
    world = running(**options)
    world.team = Team("vision", idle_seconds=seconds)
    idle_for(world, 9000)
    assert world.status.state == "Running"


def test_a_job_that_kueue_deactivates_is_suspended_even_if_the_operator_dies_in_between():
    world = running()
    world.change(world.gang[1], disruption="Kueue stopped it: too long", deactivated=True)
    pods = list(world.pods.values())
    stored = replace(world.job, status=plan(world.job, Observed(pods), world.now).status)
    assert plan(stored, Observed(), world.now + 900).suspend
    world.settle()
    suspended = world.condition("Suspended")
    assert (suspended.reason, suspended.message) == ("Deactivated", "Kueue stopped it: too long")


def test_the_group_of_a_lost_node_is_given_up_once_the_survivors_have_saved():
    world = World()
    world.start(in_kueue=True)
    survivor = world.gang[0]
    world.lost.add("n1")
    world.settle()
    assert not world.plan.abandoned_groups
    world.change(survivor, stopped=True)
    world.settle()
    assert world.plan.abandoned_groups == [world.job.gang_name(0)]


def test_kueue_is_told_each_pods_rank_and_the_jobs_longest_time():
    body = training_job()
    body["metadata"]["labels"] = {"kueue.x-k8s.io/max-exec-time-seconds": "60"}
    job = job_of(body)
    labels = manifests.pod(job, job.spec, 0, 1)["metadata"]["labels"]
    assert labels["kueue.x-k8s.io/max-exec-time-seconds"] == "60"
    assert labels["kueue.x-k8s.io/pod-group-pod-index"] == "1"


def test_a_template_may_not_join_a_native_pod_group():
    job = job_of(training_job(pod={"schedulingGroup": {"podGroupName": "mine"}}))
    assert job.spec is None and "remove schedulingGroup" in job.mistake
