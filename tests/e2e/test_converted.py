"""What published manifests convert to runs on the lab, with a stand-in for each one's script."""

import json
import re

import pytest

from lab import images, jobs
from paceline_cli.convert import convert_file
from tests.support import public_data

pytestmark = pytest.mark.long

SCRIPT = "/stand-in/train.py"
STAND_IN = """
import os
if "PMI_RANK" in os.environ:
    from mpi4py.MPI import COMM_WORLD as world
    print("met", world.allreduce(1))
else:
    import torch, torch.distributed as dist
    # On the host's network Gloo would look up the node's name, which the lab's DNS lacks.
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo")
    dist.all_reduce(ones := torch.ones(1))
    print("met", int(ones))
    dist.destroy_process_group()
"""


def for_the_lab(job, name):
    """Only the image, the script and the hardware change. The launcher and its flags stay."""
    spec, pod = job["spec"], job["spec"]["template"]["spec"]
    trainer = pod["containers"][0]
    # The lines before the launcher would download and install things.
    command = [re.sub(r"(?s)\A.*\n(?=torchrun)", "", word) for word in trainer.get("command", ())]
    command = [re.sub(r"\S+\.py\b", SCRIPT, word) for word in command]
    if not any(SCRIPT in word for word in command):
        command = ["python", SCRIPT]  # It was the image's entry point, or a compiled program.
    mount = {"name": "stand-in", "mountPath": "/stand-in"}
    trainer.update(image=images.TARGETS["train"], imagePullPolicy="Never", command=command)
    trainer.update(resources={}, securityContext={}, volumeMounts=[mount])
    pod["volumes"] = [{"name": "stand-in", "configMap": {"name": "stand-in"}}]
    spec.get("runPolicy", {}).pop("ttlSecondsAfterFinished", None)
    return job | {"metadata": {"name": name}}


def test_the_ranks_of_each_converted_job_meet(user):
    user.create("v1", "ConfigMap", "stand-in", data={"train.py": STAND_IN})
    names = []
    for path in sorted(public_data("manifests").glob("*.yaml")):
        (job,) = (each for each in convert_file(path)[0] if each["kind"] == "TrainingJob")
        names.append(re.sub(r"[^a-z0-9]+", "-", path.stem.lower())[-40:].strip("-"))
        user.kubectl("apply", "--filename=-", stdin=json.dumps(for_the_lab(job, names[-1])))
    for name in names:
        job = user.wait(name, "Succeeded")
        launched = job["spec"]["template"]["spec"]["containers"][0]["command"][0] != "python"
        each = job["spec"].get("processesPerWorker", 1) if launched else 1
        ranks = len(jobs.workers(job)) * each
        assert f"met {ranks}\n" in user.logs(job), name
