"""`launcher: mpi` across nodes, in a namespace that enforces Pod Security `restricted`."""

import shutil

import pytest

from lab import jobs, mpi
from lab.faults import endure
from lab.trial import Trial
from lab.user import CLAIM
from tests.support import LOCKED_DOWN, UNPRIVILEGED, one_a_node

SUM = """
import os, sys
from mpi4py import MPI
total = MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)
places = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK")]
os.write(1, f"{MPI.get_vendor()[0]} {total} {' '.join(places + sys.argv[1:])}\\n".encode())
"""
FAILING = """
import os, time
if os.environ["RANK"] == "1":
    raise ValueError("no such data set")
time.sleep(600)
"""


@pytest.fixture(params=["MPICH", "Open MPI"])
def library(request, user):
    """Its name, and what makes a trainer use it. The image has MPICH; a claim brings the other."""
    user.kubectl(
        "label", "namespace", user.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    trainer = {"securityContext": LOCKED_DOWN | {"readOnlyRootFilesystem": True}}
    if request.param == "Open MPI":
        shutil.copytree(mpi.OPEN_MPI.prefix, user.add_claim() / "mpi", symlinks=True)
        prefix = "/paceline/checkpoints/mpi"
        values = {"PATH": f"{prefix}/bin:/usr/local/bin:/usr/bin", "MPI4PY_LIBMPI": f"{prefix}/lib"}
        trainer["env"] = [{"name": name, "value": value} for name, value in values.items()]
    return request.param, trainer


def apply(user, name, command, trainer, **spec):
    pod = {"affinity": one_a_node(name), "securityContext": UNPRIVILEGED}
    if "env" in trainer:
        spec["checkpoint"] = {"claimName": CLAIM}
    spec |= {"workload": {"gradientSize": "1Ki"}, "runPolicy": {"backoffLimit": 0}}
    user.apply(name, command, 2, trainer, pod, launcher="mpi", **spec)


def test_ranks_meet_and_print_to_their_own_pods_and_a_failure_is_traced(user, library):
    vendor, trainer = library
    apply(user, "sum", ["python", "-c", SUM, ":", "$HOME;"], trainer, processesPerWorker=2)
    apply(user, "failing", ["python", "-c", FAILING], trainer)
    job = user.wait("sum", "Succeeded")
    for index in range(2):
        lines = sorted(line for line in user.logs(job, index).splitlines() if vendor in line)
        assert lines == [f"{vendor} 10 {2 * index + n} 4 {n} {index} : $HOME;" for n in range(2)]
    message = jobs.condition(user.wait("failing", "Failed"), "Failed")["message"]
    assert message.startswith("worker 1") and "no such data set" in message


@pytest.mark.long
def test_ranks_save_when_a_pod_is_deleted(user, library):
    scratch = {"volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}]}
    pod = {"securityContext": UNPRIVILEGED, "volumes": [{"name": "tmp", "emptyDir": {}}]}
    trial = Trial(user, pod, trainer=library[1] | scratch, launcher="mpi")
    endure(trial, "pod_deleted")
    trial.finish()
    steps = (trial.folder / "steps").read_text().splitlines()
    assert len(steps) == trial.job()["status"]["progress"]["totalSteps"], "some were done twice"
    user.kubectl("label", "namespace", user.namespace, "pod-security.kubernetes.io/enforce-")
    assert trial.leaks() == []
