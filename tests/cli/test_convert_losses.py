"""`convert` keeps each setting, or names it as dropped."""

import copy
import json

import pytest

from paceline_cli.errors import CliError
from paceline_core.mpi import mpiexec
from tests.cli.test_convert import (
    JOBSET,
    MPI,
    PYTORCH,
    TRAINJOB,
    VOLCANO,
    changed,
    converted,
    places,
    replica,
)

NODE = {"name": "node", "template": {"spec": {"template": replica(1, ["t"])["template"]}}}
NODE["template"]["spec"]["template"]["spec"]["containers"][0]["name"] = "node"
RUNTIME = {
    "kind": "ClusterTrainingRuntime",
    "metadata": {"name": "torch-distributed"},
    "spec": {"mlPolicy": {"torch": {}}, "template": {"spec": {"replicatedJobs": [NODE]}}},
}
PATCH = {"manager": "me", "trainingRuntimeSpec": {"template": {"spec": {}}}}
PATCHED = changed(TRAINJOB, runtimePatches=[PATCH])
NETWORKED = changed(JOBSET, network={"enableDNSHostnames": True}, successPolicy={"operator": "All"})


@pytest.mark.parametrize(
    "documents",
    [[PYTORCH], [MPI], [NETWORKED], [PATCHED, RUNTIME], [VOLCANO]],
    ids=lambda documents: documents[0]["kind"],
)
def test_a_setting_at_any_depth_is_kept_or_named(tmp_path, documents):
    def holders(documents):
        """Each mapping in a spec, with its key."""
        found = [(h[k], k) for h, k in places([each["spec"] for each in documents])]
        return [(each, key) for each, key in found if isinstance(each, dict)]

    # The first is only looked up, and the others go whole, under their own name.
    skipped = ("runtimeRef", "readinessProbe", "tcpSocket", "resources", "limits")
    for place in range(len(holders(documents))):
        spoilt = json.loads(json.dumps(documents))
        holder, key = holders(spoilt)[place]
        # Variables go whole too, and the keys of the last are roles.
        if key not in skipped and "value" not in holder and key != "pytorchReplicaSpecs":
            holder["unheardOf"] = 7
            try:
                said = json.dumps(converted(tmp_path, *spoilt))
            except CliError as refusal:
                said = str(refusal)
            assert "unheardOf" in said, (key, holder)


def in_job(**settings):
    job = copy.deepcopy(JOBSET)
    job["spec"]["replicatedJobs"][0]["template"]["spec"] |= settings
    return job


def mpi_job(launcher, worker=None):
    return changed(
        MPI, mpiReplicaSpecs={"Launcher": launcher, "Worker": worker or replica(2, None)}
    )


MPIRUN = ["mpirun", "t"]


@pytest.mark.parametrize(
    ("job", "named"),
    [
        (changed(JOBSET, successPolicy={"operator": "Any"}), "successPolicy.operator"),
        (changed(JOBSET, coordinator={"replicatedJob": "workers", "podIndex": 1}), "podIndex"),
        (in_job(backoffLimit=4), "backoffLimit"),
        (changed(VOLCANO, policies=[{"event": "TaskCompleted"}]), "policies"),
        (changed(VOLCANO, plugins={"pytorch": ["--port=1"]}), "--port=1"),
        (changed(PYTORCH, runPolicy={"backoffLimit": 1}), "maxRestarts"),
        (changed(PYTORCH, runPolicy={"suspend": True}), "suspend"),
        (PYTORCH, "Master.spec.containers[pytorch].resources"),
        (mpi_job(replica(1, MPIRUN, image="other")), "containers[pytorch].image"),
        (mpi_job(replica(1, MPIRUN, envFrom=[{"secretRef": {"name": "s"}}])), "envFrom"),
        (mpi_job(replica(1, MPIRUN), replica(2, ["sh", "-c", "pip install a; sshd"])), "pip"),
        (mpi_job(replica(1, MPIRUN, env=[{"name": "PATH", "value": "/mpi/bin"}])), "/mpi/bin"),
    ],
)
def test_a_setting_that_changes_how_the_job_runs_is_named(tmp_path, job, named):
    assert named in "\n".join(converted(tmp_path, job)[1])


def test_what_paceline_does_anyway_gets_no_warning(tmp_path):
    job = in_job(backoffLimit=0, completionMode="Indexed")
    assert not converted(tmp_path, NETWORKED)[1] and not converted(tmp_path, job)[1]


def trainer_and_warnings(folder, job):
    (ours,), warnings = converted(folder, job)
    return ours["spec"]["template"]["spec"]["containers"][0], "\n".join(warnings)


@pytest.mark.parametrize("start", ["{}/bin/mpirun", "mpirun --prefix {}"])
def test_a_worker_finds_the_mpirun_that_the_launcher_named(tmp_path, monkeypatch, start):
    (program := tmp_path / "bin/mpirun").parent.mkdir()
    program.write_text("#!/bin/sh\necho Open MPI")
    program.chmod(0o755)
    command = [*start.format(tmp_path).split(), "-x", "PATH", "train"]
    launcher = replica(1, command, env=[{"name": "PATH", "value": "$PATH:/fabric/bin"}])
    trainer, warnings = trainer_and_warnings(tmp_path, mpi_job(launcher))
    (variable,) = trainer["env"]
    monkeypatch.setenv(variable["name"], variable["value"])
    assert mpiexec.find()(["a"], 1)[0][0] == str(program)
    assert "PATH=$PATH:/fabric/bin is dropped" in warnings


def test_the_ranks_start_where_they_did_and_no_flag_swallows_the_program(tmp_path):
    command = "mpirun --np=4 -wdir run --bind-to=none --timestamp-output python t.py"
    job = mpi_job(replica(1, command.split(), workingDir="/app"))
    trainer, _ = trainer_and_warnings(tmp_path, job)
    assert (trainer["workingDir"], trainer["command"]) == ("/app/run", ["python", "t.py"])
