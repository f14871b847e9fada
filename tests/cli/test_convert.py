import contextlib
import copy
import json
import re
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from paceline_cli.convert import convert_file
from paceline_cli.errors import CliError
from tests.cli.test_run import PACELINE


def replica(count, command, **more):
    container = {"name": "pytorch", "image": "image", "command": command, **more}
    return {"replicas": count, "template": {"spec": {"containers": [container]}}}


TORCHRUN = ["torchrun", "--nnodes", "3", "--rdzv_backend=c10d", "--tee=3", "t.py", "--nnodes=x"]
PYTORCH = {
    "kind": "PyTorchJob",
    "metadata": {"name": "a", "uid": "u", "labels": {"kueue.x-k8s.io/queue-name": "q", "b": "c"}},
    "spec": {
        "nprocPerNode": "4",
        "novelty": 1,
        "elasticPolicy": {"minReplicas": 2, "maxReplicas": 5, "maxRestarts": 7, "metrics": []},
        "runPolicy": {"ttlSecondsAfterFinished": "60", "managedBy": "x"},
        "pytorchReplicaSpecs": {
            "Master": replica(1, ["other"]),
            "Worker": replica("2", TORCHRUN, env=[{"name": "RANK", "value": "0"}]),
        },
    },
}
MPIRUN = (
    "mpirun -np 4 --allow-run-as-root -x A=b=c -x D -mca btl ^ib -bind-to core python t.py -n 1"
)
MPI = {
    "kind": "MPIJob",
    "metadata": {"name": "a"},
    "spec": {
        "slotsPerWorker": 2,
        "mpiReplicaSpecs": {
            "Launcher": replica(1, MPIRUN.split(), env=[{"name": "D", "value": "e"}]),
            "Worker": replica(2, None, args=["sshd"], readinessProbe={"tcpSocket": {"port": 22}}),
        },
    },
}


def converted(folder, *documents):
    (folder / "jobs").write_text("\n---\n".join(map(json.dumps, documents)))
    return convert_file(folder / "jobs")


def test_a_pytorch_job_carries_over_and_each_loss_is_named(tmp_path):
    (other, job), warnings = converted(tmp_path, {"kind": "ConfigMap"}, PYTORCH)
    spec = job["spec"]
    assert other == {"kind": "ConfigMap"} and job["metadata"] == {"name": "a", "labels": {"b": "c"}}
    assert (spec["workers"], spec["minWorkers"], spec["processesPerWorker"]) == (5, 2, 4)
    assert spec["runPolicy"] == {"backoffLimit": 7, "ttlSecondsAfterFinished": 60}
    (trainer,) = spec["template"]["spec"]["containers"]
    assert trainer["command"] == ["torchrun", "--tee=3", "t.py", "--nnodes=x"]
    lost = [
        "queue-name",
        "Master",
        "RANK",
        "--nnodes 3",
        "c10d",
        "size",
        "metrics",
        "managedBy",
        "novelty",
    ]
    assert all(word in warning for word, warning in zip(lost, warnings, strict=True))


def test_an_mpi_jobs_command_moves_to_its_workers(tmp_path):
    (job,), warnings = converted(tmp_path, MPI)
    (trainer,) = job["spec"]["template"]["spec"]["containers"]
    assert (job["spec"]["launcher"], job["spec"]["processesPerWorker"]) == ("mpi", 2)
    assert trainer["command"] == ["python", "t.py", "-n", "1"] and "args" not in trainer
    variables = {each["name"]: each["value"] for each in trainer["env"]}
    assert variables == {"A": "b=c", "D": "e", "OMPI_MCA_btl": "^ib"}
    lost = ["python3", "readinessProbe", "-bind-to core"]
    assert all(word in warning for word, warning in zip(lost, warnings, strict=True))


def test_a_file_with_no_such_job_is_refused(tmp_path):
    with pytest.raises(CliError, match="no PyTorchJob or MPIJob"):
        converted(tmp_path, {"kind": "TFJob"})


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@given(
    st.sampled_from([PYTORCH, MPI]), st.integers(0), st.sampled_from([None, "x", 1, [], {}, True])
)
def test_a_spoilt_job_converts_or_gets_a_message(tmp_path_factory, job, where, value):
    job = copy.deepcopy(job)
    found = list(places(job))
    holder, key = found[where % len(found)]
    holder[key] = value
    with contextlib.suppress(CliError):
        assert converted(tmp_path_factory.getbasetemp(), job)[0][0]["kind"] == "TrainingJob"


AS_WRITTEN = """\
kind: PyTorchJob
metadata: {name: a}
spec:
  runPolicy:
    backoffLimit: 2
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      template:
        spec:
          hostNetwork: true
          securityContext:
            runAsUser: 1000
            supplementalGroups: [5, 6]
          containers:
            - name: pytorch
              image: image
              args: ["10"]
              ports:
                - containerPort: 80
              resources:
                limits: {cpu: 2}
    Worker: *replica
"""


def from_text(folder, text):
    (folder / "jobs").write_text(text)
    return convert_file(folder / "jobs")


def test_quotes_around_any_number_or_truth_change_nothing(tmp_path):
    quoted = re.sub(r"(?<!cpu: )(?<![\d\"])(\d+|true)", r'"\1"', AS_WRITTEN)
    assert quoted.count('"') == 16
    assert from_text(tmp_path, quoted) == from_text(tmp_path, AS_WRITTEN)


@pytest.mark.parametrize("form", ["YAML", "JSON"])
@pytest.mark.parametrize(
    ("field", "right", "wrong"),
    [
        ("backoffLimit", "Limit: 2", "Limit: two"),
        ("replicas", "replicas: 1", "replicas: 1.5"),
        ("hostNetwork", "true", "perhaps"),
        ("runAsUser", "1000", "1,000"),
        ("containerPort", "80", "http"),
        ("args", '"10"', "1.10"),
        ("image", "image: image", 'image: ""'),
        ("cpu", "cpu: 2", "cpu: two"),
    ],
)
def test_a_wrong_value_is_named_with_its_line(tmp_path, form, field, right, wrong):
    text = AS_WRITTEN.replace(right, wrong)
    if form == "JSON":
        text = json.dumps(yaml.safe_load(text), indent="\t")
    with pytest.raises(CliError, match=field) as error:
        from_text(tmp_path, text)
    line = int(re.search(r", line (\d+): ", str(error.value))[1])
    assert field in text.splitlines()[line - 1]


def test_what_kubectl_lists_converts_from_a_pipe():
    listed = json.dumps({"kind": "List", "items": [PYTORCH, MPI]})
    printed = subprocess.check_output([PACELINE, "convert", "-"], input=listed, text=True)
    assert [job["kind"] for job in yaml.safe_load_all(printed)] == ["TrainingJob"] * 2
