"""No fault loses a job, changes its result or leaves anything behind."""

import json

import pytest

from lab.faults import FAULTS, IN_PLACE, endure
from lab.trial import NAME, Trial, fill_the_cluster, most_of_a_node
from lab.user import CLAIM
from tests.support import eventually
from tests.unmodified import SCRIPTS

QUICK = ["pod_deleted"]


@pytest.mark.parametrize(
    "faults",
    [QUICK, *(pytest.param([name], marks=pytest.mark.long) for name in FAULTS if [name] != QUICK)],
    ids="+".join,
)
def test_a_job_ends_as_if_nothing_had_happened(user, faults):
    trial = Trial(user)
    for name in faults:
        endure(trial, name)
    trial.finish()
    assert trial.leaks() == []


@pytest.mark.long
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_job_that_regroups_gets_over_it_within_its_attempt(user, name):
    trial = Trial(user, in_place=True)
    endure(trial, name)
    trial.finish()
    assert trial.attempt() == 0 and trial.leaks() == []


@pytest.mark.long
def test_an_elastic_job_is_scaled_up_and_down_within_its_attempt(user):
    trial = Trial(user, in_place=True, minWorkers=2)
    trial.settle()
    for workers, departures in (3, 0), (2, 1):
        user.kubectl("scale", "trainingjob", NAME, f"--replicas={workers}")
        trial.wait_for_members(workers, departures)
    trial.settle()
    trial.finish()
    assert trial.attempt() == 0 and trial.leaks() == []


@pytest.mark.long
def test_a_hang_costs_no_step_and_the_status_has_its_rank_and_stack(user):
    trial = Trial(user)
    assert endure(trial, "worker_hung").steps_lost == 0
    (attempt,) = trial.job()["status"]["history"]
    assert (attempt["reason"], attempt["worker"]) == ("ProgressDeadlineExceeded", 1)
    assert "rank 1" in attempt["message"] and "in suffer" in attempt["message"]


@pytest.mark.long
def test_an_unmodified_trainer_resumes_from_its_own_checkpoints_after_preemption(user):
    folder = user.add_claim()
    script = (SCRIPTS / "huggingface.py").read_text()
    command = ["python", "-c", script, "$(PACELINE_CHECKPOINT_DIR)", "300"]
    options = {"checkpoint": {"claimName": CLAIM}, "runPolicy": {"backoffLimit": 0}}
    user.apply("hf", command, 2, most_of_a_node(user), workload={"gradientSize": "1Ki"}, **options)
    eventually(lambda: any(folder.glob("hf-*/checkpoint-*/trainer_state.json")), timeout=240)
    fill_the_cluster(user, priorityClassName=user.add_priority_class())
    job = user.wait("hf", "Succeeded")
    assert job["status"]["attempt"]["number"] == 1
    result = json.loads(user.logs(job).rpartition("RESULT ")[2].splitlines()[0])
    assert result["steps"] == 300 and "checkpoint-" in result["resumed"]
