"""Simulated GPUs, from the device plugin and the agents to the scheduler and the command."""

import csv
import itertools
import time

import pytest

from lab import jobs
from lab.faults import endure
from lab.gpus.driver import VERSION
from lab.gpus.models import H100, SIMULATED
from lab.gpus.simulation import RESOURCE, Simulation
from lab.shell import LabError
from lab.trial import NAME, Trial
from lab.user import new_user
from paceline_core.api import API_VERSION
from tests.e2e.test_watching import empty_panels
from tests.support import eventually

_numbers = itertools.count()


@pytest.fixture(scope="module")
def simulation(lab):
    try:
        simulation = Simulation(lab)
    except LabError as error:
        pytest.skip(str(error))
    try:
        simulation.add()
        eventually(simulation.are_measured, timeout=120, every=0.5)
        yield simulation
    finally:
        simulation.remove()


@pytest.fixture
def h100s(simulation, user):
    """The devices of `medium`, once the scheduler prefers them again after the last test."""
    wait_for_placement(user, "medium")
    return simulation.node("medium").driver.gpus


def apply(user, command, gpus=1, pod=None):
    name = f"job-{next(_numbers)}"
    trainer = {"resources": {"limits": {RESOURCE: gpus}}}
    user.apply(name, command, 1, trainer, pod, runPolicy={"backoffLimit": 0})
    return name


def wait_for_placement(user, node, gpus=1):
    """Return the first job that runs on the node. The scheduler reads Prometheus now and then, so
    the jobs before it may have been placed by older measurements."""

    def run_one():
        job = user.wait(apply(user, ["printenv", "NVIDIA_VISIBLE_DEVICES"], gpus), "Succeeded")
        assert jobs.workers(job)[0]["node"] == node, jobs.condition(job, "Scheduled")["message"]
        return job

    return eventually(run_one)


def wait_for_metric(lab, query, expected):
    """`expected` has a value for each node and device index."""

    def probe():
        rows = lab.query(query)
        assert {(labels["node"], int(labels["gpu"])): value for labels, value in rows} == expected
        return True

    eventually(probe, every=0.5)


def listed(lab):
    """The lines of `paceline nodes`, by node."""
    lines = lab.run("paceline", "nodes").splitlines()[1:]
    return {line.split()[0]: line for line in lines if "under suspicion" not in line}


def test_the_agents_find_the_models_on_nodes_without_labels(lab, simulation):
    reported = {
        (labels["node"], int(labels["gpu"])): (labels["model"], labels["driver_version"])
        for labels, _ in lab.query('paceline_gpu_info{job="paceline-agent"}')
    }
    assert reported == {
        (node, index): (model.name, VERSION)
        for node, models in SIMULATED.items()
        for index, model in enumerate(models)
    }
    labels = [label for node in lab.get("nodes")["items"] for label in node["metadata"]["labels"]]
    assert not [label for label in labels if "gpu" in label]
    lines = listed(lab)
    assert {node for node, line in lines.items() if "simulated" in line} == SIMULATED.keys()
    for node, models in SIMULATED.items():
        assert f"{len(models)} {models[0].name}" in lines[node]
        assert "(table)" in lines[node], "the model was not recognised"


def test_a_job_gets_devices_of_the_fastest_model(simulation, user):
    job = wait_for_placement(user, "medium", gpus=2)
    given = user.logs(job).strip().split(",")
    assert sorted(given) == [gpu.uuid for gpu in simulation.node("medium").driver.gpus]


@pytest.mark.long
def test_a_team_gives_back_just_the_guaranteed_devices_and_loses_no_step(lab, simulation, user):
    def on(node, **more):
        return {"nodeSelector": {"kubernetes.io/hostname": node}, **more}

    since, one = time.time(), {"resources": {"limits": {RESOURCE: 1}}}
    with new_user(lab) as owner:
        spec = {"namespaces": [owner.namespace], "guaranteed": [{"model": "A100", "count": 2}]}
        owner.create(API_VERSION, "TeamQuota", "owners", spec=spec)
        try:
            # The devices are simulated, so the script is told to train on the CPU.
            trainer = one | {"env": [{"name": "PACELINE_GPUS", "value": "0"}]}
            trial = Trial(user, on("fast"), trainer=trainer, runPolicy={"backoffLimit": 0})
            user.apply(
                "other", ["sleep", "600"], 1, one, on("far", terminationGracePeriodSeconds=1)
            )
            user.wait("other", "Running")
            computing = "paceline_team_computing_device_seconds_total > 0"
            eventually(lambda: lab.query(computing), every=1)
            owner.apply("own", ["sleep", "8"], 2, one, on("fast"))
            owner.wait("own", "Succeeded")
            trial.finish()
            assert trial.steps_lost(0) == 0
            (stopped, _) = user.get("trainingjob", NAME)["status"]["history"]
            assert "Reclaimed" in stopped["message"]
            assert user.get("trainingjob", "other")["status"]["attempt"]["number"] == 0
            assert empty_panels(user, since, "teams") == []
        finally:
            owner.kubectl("delete", "teamquota", "owners")

    def hours_on_a100s(namespace):
        printed = lab.run("paceline", "usage", f"--namespace={namespace}", "--since=20m", "-ocsv")
        return next((r for r in csv.DictReader(printed.splitlines()) if "A100" in r["model"]), None)

    lent = hours_on_a100s(user.namespace)
    own = eventually(lambda: hours_on_a100s(owner.namespace), every=1)
    assert (
        float(lent["borrowed_hours"])
        == float(lent["device_hours"])
        > float(lent["computing_hours"])
    )
    assert (own["team"], float(own["borrowed_hours"])) == ("owners", 0)


@pytest.mark.long
def test_an_elastic_job_loses_regains_and_gives_back_a_worker_in_one_attempt(lab, simulation, user):
    fast = {"nodeSelector": {"kubernetes.io/hostname": "fast"}}
    one = {"resources": {"limits": {RESOURCE: 1}}}
    with new_user(lab) as owner:
        spec = {"namespaces": [owner.namespace], "guaranteed": [{"model": "A100", "count": 1}]}
        owner.create(API_VERSION, "TeamQuota", "owners", spec=spec)
        try:
            trainer = one | {"env": [{"name": "PACELINE_GPUS", "value": "0"}]}
            trial = Trial(user, fast, in_place=True, trainer=trainer, minWorkers=1)
            endure(trial, "worker_killed")
            owner.apply(
                "own", ["sleep", "600"], 1, one, fast | {"terminationGracePeriodSeconds": 1}
            )
            owner.wait("own", "Running")
            trial.wait_for_members(1, departures=2)
            trial.finish()
        finally:
            owner.kubectl("delete", "teamquota", "owners")
    killed, reclaimed = trial.job()["status"]["departures"]
    assert (trial.attempt(), killed["outcome"], reclaimed["outcome"]) == (0, "Failed", "Disrupted")
    assert "rejoinTime" in killed and "Reclaimed" in reclaimed["message"]


def test_a_job_that_cannot_use_its_gpu_fails_and_says_so(simulation, user):
    name = apply(user, ["python", "-c", "import paceline; paceline.init()"])
    message = jobs.condition(user.wait(name, "Failed"), "Failed")["message"]
    assert "was given 1 GPU" in message and "can use none" in message


def test_jobs_avoid_hot_devices(lab, user, h100s):
    with h100s[0].overheated(), h100s[1].overheated():
        hot = {("medium", 0): 1, ("medium", 1): 1}
        wait_for_metric(lab, 'paceline_gpu_throttled{reason="thermal"} > 0', hot)
        assert "(throttled)" in listed(lab)["medium"]
        wait_for_placement(user, "fast")


def test_jobs_avoid_a_device_with_memory_errors(lab, user, h100s):
    with h100s[1].with_memory_errors(3):
        wait_for_metric(lab, "paceline_gpu_uncorrected_errors_total > 0", {("medium", 1): 3})
        assert "(memory errors)" in listed(lab)["medium"]
        wait_for_placement(user, "fast", gpus=2)


def test_a_device_that_falls_off_the_bus_is_given_to_no_job(lab, user, h100s):
    with h100s[0].off_the_bus():
        wait_for_metric(lab, "paceline_gpu_up == 0", {("medium", 0): 0})
        eventually(lambda: lab.get("node", "medium")["status"]["allocatable"][RESOURCE] == "1")
        assert f"1 {H100.name}, 1 lost" in listed(lab)["medium"]
        wait_for_placement(user, "fast", gpus=2)
        eventually(lambda: "medium is under suspicion" in lab.run("paceline", "nodes"), every=1)
        pinned = {"nodeSelector": {"kubernetes.io/hostname": "medium"}}
        name = apply(user, ["printenv", "NVIDIA_VISIBLE_DEVICES"], pod=pinned)
        assert user.logs(user.wait(name, "Succeeded")).strip() == h100s[1].uuid


@pytest.mark.long
def test_an_agent_that_is_older_than_the_driver_restarts_once_to_get_it(lab, simulation):
    simulation.remove(["fast"])
    wait_for_metric(lab, 'paceline_gpu_up{node="fast"}', {})
    simulation.install(["fast"])
    eventually(simulation.are_measured, timeout=180, every=0.5)
    assert "A100" in listed(lab)["fast"]
    (agent,) = simulation.agents(["fast"])
    assert agent["status"]["containerStatuses"][0]["restartCount"] == 1
