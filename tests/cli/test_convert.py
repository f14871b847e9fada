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
            "Master": replica(1, TORCHRUN, resources={"limits": {"cpu": 1}}),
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

JOBSET = {
    "kind": "JobSet",
    "metadata": {"name": "a"},
    "spec": {
        "failurePolicy": {"maxRestarts": 2},
        "replicatedJobs": [
            {
                "name": "workers",
                "template": {
                    "spec": {
                        "parallelism": 3,
                        "completions": 3,
                        "template": replica(
                            1,
                            ["sh", "-c", "train $JOB_COMPLETION_INDEX $FIRST"],
                            env=[{"name": "FIRST", "value": "a-workers-0-0.a"}],
                        )["template"],
                    }
                },
            }
        ],
    },
}
TRAINJOB = {
    "kind": "TrainJob",
    "metadata": {"name": "a"},
    "spec": {
        "runtimeRef": {"name": "torch-distributed"},
        "trainer": {
            "image": "image",
            "command": ["torchrun", "t.py"],
            "numNodes": 2,
            "resourcesPerNode": {"limits": {"nvidia.com/gpu": 4}},
        },
    },
}
VOLCANO = {
    "apiVersion": "batch.volcano.sh/v1alpha1",
    "kind": "Job",
    "metadata": {"name": "a"},
    "spec": {
        "maxRetry": 5,
        "plugins": {"pytorch": ["--master=first"]},
        "volumes": [{"mountPath": "/data", "volumeClaimName": "data"}],
        "tasks": [
            {"name": "rest", **replica(2, ["python", "t.py"])},
            {"name": "first", **replica(1, ["python", "t.py"])},
        ],
    },
}


def converted(folder, *documents):
    (folder / "jobs").write_text("\n---\n".join(map(json.dumps, documents)))
    return convert_file(folder / "jobs")


def test_a_pytorch_job_carries_over_and_each_loss_is_named(tmp_path):
    (other, job), warnings = converted(tmp_path, {"kind": "ConfigMap"}, PYTORCH)
    spec = job["spec"]
    assert other == {"kind": "ConfigMap"}
    assert job["metadata"] == {"name": "a", "labels": PYTORCH["metadata"]["labels"]}
    assert (spec["workers"], spec["minWorkers"], spec["processesPerWorker"]) == (5, 2, 4)
    assert spec["runPolicy"] == {"backoffLimit": 7, "ttlSecondsAfterFinished": 60}
    (trainer,) = spec["template"]["spec"]["containers"]
    assert trainer["command"] == ["torchrun", "--tee=3", "t.py", "--nnodes=x"]
    lost = ["RANK", "--nnodes 3", "c10d", "Master", "size", "metrics", "managedBy", "novelty"]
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
    st.sampled_from([PYTORCH, MPI, JOBSET, TRAINJOB, VOLCANO]),
    st.integers(0),
    st.sampled_from([None, "x", 1, [], {}, True]),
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


def spec_of(folder, job):
    spec = converted(folder, job)[0][0]["spec"]
    return spec, spec["template"]["spec"]["containers"][0]


def pytorch(elastic=None, **replicas):
    spec = {"pytorchReplicaSpecs": replicas, **({"elasticPolicy": elastic} if elastic else {})}
    return {"kind": "PyTorchJob", "metadata": {"name": "a"}, "spec": spec}


def from_label(name, label):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{label}']"}}}


INDEX = from_label("INDEX", "training.kubeflow.org/replica-index")


def test_a_job_set_keeps_its_index_and_its_first_hosts_name(tmp_path):
    spec, trainer = spec_of(tmp_path, JOBSET)
    assert (spec["workers"], spec["runPolicy"]) == (3, {"backoffLimit": 2})
    assert trainer["env"] == [
        from_label("JOB_COMPLETION_INDEX", "paceline.dev/index"),
        {"name": "FIRST", "value": "$(MASTER_ADDR)"},
    ]


def test_a_job_sets_placement_is_not_kept_as_if_it_held(tmp_path):
    key = "alpha.jobset.sigs.k8s.io/exclusive-topology"
    job = JOBSET | {"metadata": JOBSET["metadata"] | {"annotations": {key: "rack"}}}
    [ours], warnings = converted(tmp_path, job)
    assert "annotations" not in ours["metadata"]
    assert any(f"{key} is dropped" in warning for warning in warnings)


def test_a_train_job_gets_a_process_for_each_gpu(tmp_path):
    spec, trainer = spec_of(tmp_path, TRAINJOB)
    assert (spec["workers"], spec["processesPerWorker"]) == (2, 4)
    assert trainer["command"] == ["torchrun", "t.py"]


def test_a_volcano_jobs_tasks_become_one_gang_with_its_volumes(tmp_path):
    spec, trainer = spec_of(tmp_path, VOLCANO)
    assert (spec["workers"], spec["runPolicy"]) == (3, {"backoffLimit": 5})
    (volume,), (mount,) = spec["template"]["spec"]["volumes"], trainer["volumeMounts"]
    assert volume == {"name": mount["name"], "persistentVolumeClaim": {"claimName": "data"}}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("torchrun --nproc_per_node=1 --nnodes=3 t.py", "torchrun --nproc_per_node=1 t.py"),
        (
            "cd x && torchrun \\\n --nnodes 3 \\\n t.py --nnodes=1",
            "cd x && torchrun \\\n t.py --nnodes=1",
        ),
        (
            'python -m torch.distributed.run --node_rank="$(a b)" t',
            "python -m torch.distributed.run t",
        ),
    ],
)
def test_a_launchers_flags_go_from_a_shell_string_too(tmp_path, before, after):
    worker = replica(3, ["bash", "-c", before], env=[INDEX])
    spec, trainer = spec_of(tmp_path, pytorch({"minReplicas": 1, "maxReplicas": 36}, Worker=worker))
    assert (spec["workers"], trainer["command"][2]) == (36, after)
    assert trainer["env"] == [from_label("INDEX", "paceline.dev/index")]


def test_a_volcano_job_that_finds_its_hosts_in_a_list_needs_the_list_no_more(tmp_path):
    script = 'torchrun --rdzv-id=$RUN --local_addr=$(cut -d, -f$N <<< "$VC_NODE_HOSTS") t.py'
    path = "metadata.annotations['scheduling.k8s.io/group-name']"
    run = {"name": "RUN", "valueFrom": {"fieldRef": {"fieldPath": path}}}
    task = {"name": "node", **replica(2, ["sh", "-c", script], env=[run])}
    [job], warnings = converted(tmp_path, changed(VOLCANO, plugins={"svc": []}, tasks=[task]))
    (trainer,) = job["spec"]["template"]["spec"]["containers"]
    assert trainer["command"][2] == "torchrun t.py"
    assert {"name": "RUN", "value": job["metadata"]["name"]} in trainer["env"]
    assert any("group-name becomes the job's name" in warning for warning in warnings)


def test_labels_that_the_template_or_the_cluster_sets_are_still_read(tmp_path):
    env = [from_label("A", "team"), from_label("B", "topology.kubernetes.io/zone")]
    worker = replica(2, ["sh", "-c", "echo $HOSTNAME | tee log; t"], env=env)
    worker["template"]["metadata"] = {"labels": {"team": "speech"}}
    assert spec_of(tmp_path, pytorch(Worker=worker))[1]["env"] == env


def with_volume(**source):
    worker = replica(2, ["t"])
    worker["template"]["spec"]["volumes"] = [{"name": "v", **source}]
    return pytorch(Worker=worker)


INDEX_FILE = {"downwardAPI": {"items": [{"path": "index", **INDEX["valueFrom"]}]}}
POD = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}


def with_master(command, **more):
    return pytorch(Master=replica(1, command, **more), Worker=replica(2, command, **more))


def changed(job, **spec):
    return job | {"spec": job["spec"] | spec}


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (pytorch(Master=replica(1, ["serve"]), Worker=replica(2, ["train"])), "their command"),
        (with_master(["t"], env=[INDEX]), "INDEX is read from"),
        (with_master(["t"], env=[from_label("I", "replica-index")]), "I is read from"),
        (with_master(["t"], env=[from_label("Q", "scheduling.volcano.sh/q")]), "Q is read from"),
        (with_volume(**INDEX_FILE), "the file index is read from"),
        (with_volume(projected={"sources": [INDEX_FILE]}), "the file index is read from"),
        (with_master(["sh", "-c", "t --rank ${HOSTNAME##*-}"]), "its pod's name"),
        (with_master(["sh", "-c", "t --rank $(hostname | cut -d- -f3)"]), "its pod's name"),
        (with_master(["sh", "-c", '[[ "$POD" == *master* ]] && t'], env=[POD]), "its pod's name"),
        (with_master(["t", "--peer=a-worker-1"]), "names the host a-worker-1"),
        (with_master(["torchrun", "--standalone", "t.py"]), "trains alone"),
        (with_master(["sh", "-c", "accelerate launch --num_machines 2 t.py"]), "--num_machines 2"),
        (changed(TRAINJOB, runtimeRef={"name": "ours"}), "kubectl get clustertrainingruntime ours"),
        (changed(TRAINJOB, initializer={"model": {}}), "initializers"),
        (changed(VOLCANO, plugins={"ssh": []}), "plugin ssh"),
    ],
)
def test_what_would_not_run_as_it_did_is_refused_with_the_cause(tmp_path, job, cause):
    with pytest.raises(CliError, match=f"cannot be converted: .*{cause}"):
        converted(tmp_path, job)
