"""The manual's commands that need a cluster with nodes."""

import re

from lab import images
from tests import manual


def test_a_first_job_goes_as_the_readme_says(lab, tmp_path):
    stand_ins = {
        "$REGISTRY/paceline-train:0.1.0": f"{images.TARGETS['train']} -- --epochs=2",
        "trainingjob/example": "trainingjob/digits",
        "job=example": "job=digits",
    }
    printed = {}
    try:
        for command in manual.commands("lab"):
            output = manual.run(command, tmp_path, stand_ins, lab.environment, lab.backend.command)
            printed[" ".join(command.split()[:2])] = output
    finally:
        lab.run("kubectl", "delete", "trainingjob", "digits", "--ignore-not-found")
    # The live view is drawn again and again, until the job has ended.
    assert re.search(r"Running.*COMMUNICATION.*Succeeded", printed["paceline top"], re.DOTALL)
    assert "s a step" in printed["paceline explain"]
    assert "[0] test accuracy" in printed["paceline logs"]
    assert "test accuracy" in printed["kubectl logs"]
