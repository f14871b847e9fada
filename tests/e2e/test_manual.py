"""The manual's commands that need a cluster with nodes."""

import re

import pytest

from lab import images, jobs
from lab.shape import STANDARD
from tests import manual
from tests.support import eventually


def kill_a_worker_in_training(lab):
    eventually(lambda: "'loss'" in lab.run("paceline", "logs", "lm"), timeout=240, every=3)
    pod = lab.get("pod", jobs.workers(lab.get("trainingjob", "lm"))[1]["pod"])
    (trainer,) = pod["status"]["containerStatuses"]
    lab.backend.kill(pod["spec"]["nodeName"], trainer["containerID"].partition("//")[2])


def test_a_project_goes_as_the_readme_says_though_a_worker_is_killed(lab, tmp_path):
    stand_ins = {
        "$REGISTRY/paceline-train:0.1.0": images.TARGETS["train"],
        "$HF_TOKEN": "hunter2",
        # Or it would depend on the moment of the kill whether the job restarts.
        "--secret hub": "--secret hub --env PACELINE_IN_PLACE=0",
        "trainingjob/example": "trainingjob/lm",
        "job=example": "job=lm",
    }
    printed = {}
    try:
        for command in manual.commands("lab"):
            if re.match("paceline (suspend|resume)", command):  # test_outputs.py runs these
                continue
            output = manual.run(command, tmp_path, stand_ins, lab.environment, lab.backend.command)
            printed[" ".join(command.split()[:2])] = output
            if command.startswith("paceline submit"):
                kill_a_worker_in_training(lab)
        job = lab.get("trainingjob", "lm")
    finally:
        lab.run("kubectl", "delete", "trainingjob/lm", "secret/hub", "--ignore-not-found")
    # The live view is drawn again and again, until the job has ended.
    assert re.search(r"Running.*COMMUNICATION.*Succeeded", printed["paceline top"], re.DOTALL)
    assert "s per step" in printed["paceline explain"]
    assert "[0] A token for the Hub is set." in printed["paceline logs"]
    assert "Trained for 150 steps." in printed["kubectl logs"]
    killed, last = job["status"]["history"]
    assert killed["savedStep"] > 0 and last["outcome"] == "Succeeded"
    slower, faster = sorted(jobs.workers(job), key=lambda worker: STANDARD[worker["node"]].cores)
    assert slower["share"] + faster["share"] == pytest.approx(1, abs=0.01)
    if STANDARD[slower["node"]].cores < STANDARD[faster["node"]].cores:
        assert slower["share"] < faster["share"]
    report = (tmp_path / "lm.html").read_text()
    assert "as attempt 1 ended" in report and "Saved over even shares" in report
    assert "Padding saved" in report and "saved as padding" in printed["paceline top"]
    assert any(tmp_path.glob("results/output/*/model.safetensors"))
    assert "hunter2" not in report + str(job)
