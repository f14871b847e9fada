"""Sweeps, and a job's life from the command line, against a real API server."""

import os
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from lab.paths import ROOT
from lab.shell import LabError
from paceline_core.contract import submission, sweep
from paceline_core.contract.worker import Outcome, RankSummary, Summary
from tests.cli.test_run import PACELINE
from tests.support import eventually

PROJECT = ROOT / "examples/project"


def projects(space):
    return space.api.items("configmaps", labelSelector="paceline.dev/project")


def holders(space):
    return space.api.items("configmaps", labelSelector="paceline.dev/project-holder")


def test_a_sweep_shares_its_code_and_is_listed_and_cancelled_together(command, space):
    assert "no Secret hub" in command("submit", PROJECT, "--image=i", "--secret=hub", code=2)
    command("submit", PROJECT, "--image=i", "--gpus=99", "--name=s", "--sweep=lr=0.1,0.2")
    space.condition("Created", name="s-1")
    (part,), (holder,) = projects(space), holders(space)
    assert len(holder["metadata"]["ownerReferences"]) == 2
    command("cancel", "--sweep=s")
    for name in ("s-0", "s-1"):
        assert space.condition("Failed", name=name)["reason"] == "Cancelled"
    rows = [line.split() for line in command("jobs", "--sweep=s").splitlines()[1:]]
    assert [(row[2], row[-1]) for row in rows] == [("Cancelled", "lr=0.1"), ("Cancelled", "lr=0.2")]
    assert "paceline rerun s-0" in command("resume", "s-0", code=2)
    command("rerun", "s-0", "--name=again")
    space.condition("Created", name="again")
    assert len(holders(space)[0]["metadata"]["ownerReferences"]) == 3
    assert projects(space) == [part]


def test_a_sweep_is_made_whole_or_not_at_all(command, space):
    space.apply("s-1")
    words = "submit", PROJECT, "--image=i", "--name=s", "--sweep=lr=1,2,3"
    assert "s-1 already exists" in command(*words, code=2)
    assert [job["metadata"]["name"] for job in space.api.items("trainingjobs")] == ["s-1"]
    assert not projects(space)


def interrupted_sweep(plane, space, number):
    values = ",".join(map(str, range(256)))
    argv = [PACELINE, "submit", PROJECT, "-n", space.name, "--image=i", f"--sweep=seed={values}"]
    with subprocess.Popen(
        argv,
        env=os.environ | {"KUBECONFIG": str(plane.kubeconfig)},
        # Under nohup or in the background, the tests' own process ignores these.
        preexec_fn=lambda: [
            signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)
        ],
    ) as process:
        eventually(lambda: len(space.api.items("trainingjobs")) > 1, every=0.02)
        process.send_signal(number)
    return process.returncode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM])
def test_an_interrupted_sweep_leaves_nothing(plane, space, number):
    assert interrupted_sweep(plane, space, number) == 128 + number
    assert not space.api.items("trainingjobs") and not projects(space)


LONG_AGO = {submission.OPEN_UNTIL: "2020-01-01T00:00:00Z"}


def test_the_operator_undoes_a_sweep_whose_command_was_killed(plane, space):
    interrupted_sweep(plane, space, signal.SIGKILL)
    assert all(job["spec"]["runPolicy"]["suspend"] for job in space.api.items("trainingjobs"))

    def none_is_left_once_the_time_is_up():
        expire = [f"{key}={value}" for key, value in LONG_AGO.items()]
        words = ["annotate", "--overwrite", f"--namespace={space.name}", "trainingjobs", "--all"]
        with suppress(LabError):  # the operator may be deleting them already
            plane.kubectl(*words, *expire)
        return not space.api.items("trainingjobs")

    eventually(none_is_left_once_the_time_is_up)


def test_the_operator_finishes_a_sweep_that_had_begun_to_start(space):
    for name, notes in (("first", {}), ("second", LONG_AGO)):
        job = space.manifest(name, runPolicy={"suspend": bool(notes)})
        job["metadata"] |= {"labels": {submission.ID: "a"}, "annotations": notes}
        space.api.create("trainingjobs", job)
    space.condition("Created", name="second")
    assert "annotations" not in space.job("second")["metadata"]


def summary(outcome, step, loss, **metrics):
    """With even shares the slower rank would take 0.5 s, and not 0.25."""
    ranks = RankSummary(0, 0.75, 300), RankSummary(1, 0.25, 100)
    figures = {"step": step, "loss": loss, "step_seconds": 0.25, "global_batch": 100}
    figures["metrics"] = metrics
    return Summary(outcome=outcome, world_size=2, balanced=True, ranks=ranks, **figures).encode()


def test_a_report_has_the_loss_across_attempts_without_prometheus(command, space, tmp_path):
    space.node("a", gpus=2)
    space.apply()
    pods = space.running(2)
    command("suspend", "job")
    eventually(lambda: all("deletionTimestamp" in pod["metadata"] for pod in space.pods()))
    space.exit(pods[0], 143, summary(Outcome.INTERRUPTED, 30, 1.5))
    eventually(lambda: "loss" in space.job()["status"]["history"][0])
    space.finish_deleting(pods)
    space.condition("Suspended")
    command("resume", "job")
    for pod in space.running(2, attempt=1):
        space.exit(pod, 0, summary(Outcome.FINISHED, 80, 0.25))
    space.condition("Succeeded")
    command("report", "job", f"--file={tmp_path / 'page'}")
    page = (tmp_path / "page").read_text()
    assert "1.5 at step 30, as attempt 0 ended\n0.25 at step 80, as attempt 1 ended" in page
    assert "about 50%" in page and "Prometheus cannot be read" in page


def test_a_workers_last_words_do_not_drive_the_terminal(command, space):
    space.node("a", gpus=1)
    space.apply(workers=1, runPolicy={"backoffLimit": 0})
    space.exit(space.running(1)[0], 1, "out of\x1b]52;c;aGk=\x07\x1b[2J luck")
    space.condition("Failed")
    said = command("explain", "job")
    assert "out of luck" in said and "\x1b" not in said


def test_a_sweep_is_ranked_by_loss_or_a_metric_in_the_list_and_the_report(command, space, tmp_path):
    space.node("a", gpus=3)
    for name, loss, f1 in (("s-0", float("nan"), 0.1), ("s-1", 0.5, 0.90002), ("s-2", -2.0, 0.9)):
        job = space.manifest(name, workers=1)
        notes = {sweep.VALUES: f"<b>={name[-1]}"}
        job["metadata"] |= {"labels": {sweep.NAME: "s"}, "annotations": notes}
        space.api.create("trainingjobs", job)
        space.exit(space.running(1, name)[0], 0, summary(Outcome.FINISHED, 80, loss, f1=f1))
        space.condition("Succeeded", name=name)
    rows = [line.split() for line in command("jobs", "--sweep=s").splitlines()[1:]]
    assert [(row[1], row[-2]) for row in rows] == [("s-2", "-2"), ("s-1", "0.5"), ("s-0", "-")]
    command("report", "--sweep=s", f"--file={tmp_path / 'page'}")
    page = (tmp_path / "page").read_text()
    assert re.findall(r"<tr><td>(.*?)<", page) == ["s-2", "s-1", "s-0"]
    assert "s-2, with -2: &lt;b&gt;=2" in page and "<b>" not in page
    rows = [line.split() for line in command("jobs", "--sweep=s", "--highest=f1").splitlines()]
    assert [row[-2] for row in rows] == ["F1", "0.90002", "0.9", "0.1"]
    command("report", "--sweep=s", "--lowest=f1", f"--file={tmp_path / 'page'}")
    assert "Lowest f1</dt><dd>s-0, with 0.1" in (tmp_path / "page").read_text()
    assert "they have: f1, loss" in command("jobs", "--sweep=s", "--highest=F1", code=2)


def test_a_job_starts_after_one_that_succeeds_and_expires_at_once(command, space):
    space.node("a", gpus=1)
    space.apply("first", workers=1, runPolicy={"ttlSecondsAfterFinished": 0})
    command("submit", PROJECT, "--image=i", "--gpus=99", "--name=second", "--after=first")
    space.condition("Created", "False", name="second", saying="first must succeed")
    space.exit(space.running(1, "first")[0], 0)
    space.condition("Created", name="second")
    eventually(lambda: len(space.api.items("trainingjobs")) == 1)
    command("rerun", "second", "--name=again")
    space.condition("Created", name="again")


def test_a_chain_of_jobs_fails_when_its_first_is_deleted(command, space):
    for name, after in (("a", {}), ("b", {"after": "a"}), ("c", {"after": "b"})):
        space.apply(name, **after)
    space.condition("Created", "False", name="c", saying="b must succeed")
    space.api.delete("trainingjobs/a")
    space.condition("Failed", name="b", saying="was deleted")
    assert space.condition("Failed", name="c", saying="job b")["reason"] == "PredecessorFailed"
    assert "b has failed" in command("submit", PROJECT, "--image=i", "--after=b", code=2)


def test_top_names_every_job_whose_workers_do_not_answer(command, space):
    space.node("a", gpus=2)
    for name in ("one", "two"):
        space.apply(name, workers=1)
        space.running(1, name)
    assert "No worker of one, two answers" in command("top")
