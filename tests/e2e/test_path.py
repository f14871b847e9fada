import re

import pytest

from lab import jobs
from lab.paths import ROOT
from lab.shape import STANDARD
from tests.support import eventually, one_a_node

TEN_MEBIBYTES = {"gradientSize": "10Mi"}
FAILING = """
import os, time
if os.environ["RANK"] == "1":
    raise ValueError("no such data set")
time.sleep(600)
"""
ALLREDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print("sum", total.item(), "of", dist.get_world_size())
"""


def nodes_chosen(user, name, **pod):
    user.apply(name, ["true"], pod=pod, workload=TEN_MEBIBYTES)
    return {worker["node"] for worker in jobs.workers(user.wait(name, "Succeeded"))}


def measured(lab, metric):
    return {labels["node"]: value for labels, value in lab.query(f"max by (node) ({metric})")}


def wait_until_measured(lab, shape):
    """Until Prometheus shows the limits, within wide margins, and the scheduler has read them."""

    def probe():
        cores = measured(lab, "max_over_time(paceline_node_cpu_usable_cores[6s])")
        least = measured(lab, "min_over_time(paceline_node_cpu_usable_cores[6s])")
        link = "max_over_time(paceline_link_bandwidth_bytes_per_second[6s])"
        links = measured(lab, link)
        sent = measured(lab, f'label_replace(max by (peer) ({link}), "node", "$1", "peer", "(.*)")')
        busy = measured(lab, "rate(paceline_node_cpu_busy_seconds_total[8s])")
        for name, limits in shape.items():
            if limits.cores:
                assert 0.75 * limits.cores < least[name] <= cores[name] < 1.25 * limits.cores, name
                assert 0.6 < max(links[name], sent[name]) * 8 / limits.bits_per_second < 1.5, name
                assert busy[name] < 0.1, name
        return True

    eventually(probe, timeout=180, every=1)


def test_the_agents_find_the_differences_by_measuring(lab):
    wait_until_measured(lab, STANDARD)
    assert measured(lab, "paceline_node_memory_available_bytes").keys() == STANDARD.keys()
    assert not lab.query('paceline_agent_collector_up == 0 or up{job!="paceline-worker"} == 0')


def test_a_job_with_large_gradients_avoids_slow_and_far(lab, user):
    wait_until_measured(lab, STANDARD)
    assert nodes_chosen(user, "apart", affinity=one_a_node("apart")) == {"fast", "medium"}
    wait_until_measured(lab, STANDARD)  # Or the nodes of that job may still look busy.
    assert nodes_chosen(user, "free") <= {"fast", "medium"}


@pytest.mark.long
def test_the_choice_follows_when_the_limits_move(lab, user):
    swapped = {"fast": "far", "far": "fast", "medium": "slow", "slow": "medium"}
    shape = {name: STANDARD[other] for name, other in swapped.items()}
    lab.reshape(shape)
    try:
        wait_until_measured(lab, shape)
        assert nodes_chosen(user, "apart", affinity=one_a_node("apart")) == {"far", "slow"}
    finally:
        lab.reshape(STANDARD)


def test_a_gang_that_does_not_fit_binds_no_pod(user):
    user.apply("large", ["true"], workers=5, pod={"affinity": one_a_node("large")})
    user.wait("large", "Scheduled", "False", saying="4 of 5 workers fit")
    pods = user.get("pods")["items"]
    assert len(pods) == 5 and not any("nodeName" in pod["spec"] for pod in pods)


def test_a_failing_script_ends_as_failed_with_its_reason(user):
    user.apply("failing", ["python", "-c", FAILING], runPolicy={"backoffLimit": 1})
    job = user.wait("failing", "Failed")
    failed = jobs.condition(job, "Failed")
    assert failed["reason"] == "WorkerFailed" and job["status"]["failures"] == 2
    assert "worker 1" in failed["message"] and "ValueError: no such data set" in failed["message"]
    eventually(lambda: len(user.get("pods")["items"]) == 1, every=1)
    assert "no such data set" in user.logs(job, 1)


def test_an_image_that_is_missing_shows_in_the_status(user):
    user.apply(
        "typo",
        ["true"],
        workers=1,
        trainer={"image": "localhost/absent:1", "imagePullPolicy": "Never"},
    )
    user.wait("typo", "Running", "False", saying="localhost/absent:1")


def test_an_unmodified_script_runs_under_torchrun_with_two_processes_a_pod(user):
    command = ["torchrun", "--no-python", "python", "-c", ALLREDUCE]
    pod = {"affinity": one_a_node("plain")}
    user.apply("plain", command, processesPerWorker=2, pod=pod, workload={"gradientSize": "1Ki"})
    assert "sum 10 of 4" in user.logs(user.wait("plain", "Succeeded"), 1)


def test_the_example_trains_on_three_nodes_in_shares_that_follow_speed(lab, user):
    wait_until_measured(lab, STANDARD)
    user.kubectl("apply", "-f", ROOT / "examples/digits/job.yaml")
    user.wait("digits", "Running")

    def progress_shows():
        status = user.get("trainingjob", "digits")["status"]
        return status["state"] == "Running" and status.get("progress", {}).get("done")

    eventually(progress_shows, timeout=180, every=1)
    job = user.wait("digits", "Succeeded")
    shares = {worker["node"]: worker["share"] for worker in jobs.workers(job)}
    assert shares.keys() == {"fast", "medium", "far"}
    assert shares["fast"] > shares["medium"] and sum(shares.values()) == pytest.approx(1, abs=0.01)
    assert float(re.search(r"test accuracy: (\S+)", user.logs(job))[1]) >= 0.97
