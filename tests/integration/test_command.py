"""The `paceline` command against a real API server."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from lab.api import Api
from lab.paths import BIN, ROOT
from paceline_cli.convert import convert_file
from paceline_cli.output import as_yaml
from paceline_core.contract import device_profiles
from paceline_core.contract.device_profiles import DeviceProfile, with_profile
from tests.cli.test_convert import MPI, PYTORCH, converted
from tests.cli.test_run import PACELINE
from tests.support import public_data


def test_a_submitted_job_is_listed_and_its_wait_explained(command, space):
    script = ROOT / "examples/digits/train.py"
    job = json.loads(command("submit", script, "--image=i", "--workers=2", "--gpus=99", "-ojson"))
    name = job["metadata"]["name"]
    space.condition("Scheduled", "False", name=name, saying="0 of 2")
    assert command("jobs", "--context=lab").splitlines()[1].split()[1:4] == [name, "Queued", "0/2"]
    assert command("explain", name).startswith("Waiting: 0 of 2 workers fit")
    assert "no worker" in command("logs", name)


@pytest.mark.parametrize(
    ("words", "env", "named"),
    [
        (["explain", "absent"], {}, "there is no job absent"),
        (["report", '../x"} or up{'], {}, "is not the name of a job"),
        (["logs", "job", "--sweep=s"], {}, "either a job, or a sweep"),
        (["jobs", "--context=absent"], {}, "absent"),
        (["jobs"], {"KUBECONFIG": "/absent"}, "set KUBECONFIG"),
        (["nodes"], {}, "PACELINE_PROMETHEUS_URL"),
    ],
)
def test_a_mistake_gets_a_message(command, words, env, named):
    assert named in command(*words, code=2, **env)


def test_the_doctor_says_what_is_missing(command):
    results = {each["check"]: each for each in json.loads(command("doctor", "-ojson", code=1))}
    assert results["TrainingJob resource"]["outcome"] == "ok"
    assert "no pods in the namespace paceline" in results["Operator"]["advice"]
    assert results["Measurements"]["outcome"] == "unknown"


def test_the_doctor_neither_trusts_pods_that_are_leaving_nor_blames_new_ones(command, space):
    node = space.node("a")
    for part in ("operator", "agent"):
        labels = {"app.kubernetes.io/name": "paceline", "app.kubernetes.io/component": part}
        spec = {"nodeName": node, "containers": [{"name": part, "image": "image"}]}
        space.api.create("pods", {"metadata": {"name": part, "labels": labels}, "spec": spec})
    space.api.delete("pods/operator")
    printed = command("doctor", "-ojson", code=1, PACELINE_NAMESPACE=space.name)
    results = {each["check"]: each for each in json.loads(printed)}
    assert "there are no pods" in results["Operator"]["advice"]
    assert "first measurements" in results["Measurements"]["advice"]


def test_kubectls_options_may_stand_before_the_command(plane, space):
    space.apply("early")
    env = os.environ | {"KUBECONFIG": str(plane.kubeconfig)}
    argv = [PACELINE, "-n", space.name, "--context=lab", "jobs"]
    assert "early" in subprocess.check_output(argv, env=env, text=True)
    assert "early" not in subprocess.check_output([*argv, "-n", "default"], env=env, text=True)


def test_kubectl_finds_the_command_as_a_plugin():
    env = {"PATH": str(PACELINE.parent)}
    assert "doctor" in subprocess.check_output(
        [BIN / "kubectl", "paceline", "--help"], env=env, text=True
    )


@pytest.mark.parametrize("source", ["written here", "published"])
def test_converted_jobs_pass_a_server_side_dry_run(plane, space, tmp_path, source):
    if source == "published":
        files = sorted(public_data("manifests").glob("*.yaml"))
        jobs = [job for file in files for job in convert_file(file)[0]]
    else:
        jobs, _ = converted(tmp_path, PYTORCH, MPI)
    pods = [{"apiVersion": "v1", "kind": "Pod", **job["spec"]["template"]} for job in jobs]
    objects = [each | {"metadata": {"name": f"n{n}"}} for n, each in enumerate(jobs + pods)]
    apply = ["apply", "--dry-run=server", f"--namespace={space.name}", "--filename=-"]
    answer = plane.kubectl(*apply, stdin=as_yaml(objects))
    assert answer.count("server dry run") == len(objects) > 0


def test_labels_and_a_profile_give_the_command_and_the_scheduler_one_view(command, space, plane):
    space.node("nvidia", gpus=3, model="NVIDIA-H100-80GB-HBM3")
    nodes = {}
    for model in ("MI300X", "MI210"):
        nodes[model] = space.node(model.lower(), gpus=0, **{"amd.com/gpu.product-name": model})
        room = {"amd.com/gpu": "4"}
        status = {"capacity": room, "allocatable": room}
        space.api.patch(f"nodes/{nodes[model]}/status", {"status": status})

    def listed():
        return " ".join(command("nodes").split())

    def placed(name):
        space.apply(name, workers=1, trainer={"resources": {"limits": {"amd.com/gpu": 1}}})
        return space.bound(1, name)[0]["spec"]["nodeName"]

    before = listed()
    assert "3 NVIDIA H100 80GB HBM3 5.5 (table)" in before and "4 MI300X 5.5 (table)" in before
    assert "Prometheus cannot be read" in before
    assert placed("before") == nodes["MI300X"]
    rates = {"matmul_flops": 45e12, "memory_bandwidth": 400e9}
    slow = DeviceProfile(model="MI300X", device_type="cuda", dtype="bfloat16", **rates)
    home, name = Api(plane, "paceline"), device_profiles.CONFIG_MAP
    cores = replace(slow, model="cpu", device_type="cpu", node=space.node("cpu", gpus=0))
    data = {device_profiles.KEY: with_profile(with_profile(None, slow), cores)}
    home.create("configmaps", {"metadata": {"name": name}, "data": data})
    try:
        after = listed()
        assert "4 MI300X 0.5 (measured)" in after and "45000 GFLOP/s (measured)" in after
        assert placed("after") == nodes["MI210"]
        home.patch(f"configmaps/{name}", {"data": {device_profiles.KEY: "damaged"}})
        assert placed("damaged") == nodes["MI300X"]
    finally:
        home.delete(f"configmaps/{name}")


def test_nodes_shows_free_gpus_and_cordons(command, space):
    node = space.node("a", gpus=4)
    space.apply(workers=3)
    space.exit(space.running(3)[0], 0)
    space.api.patch(f"nodes/{node}", {"spec": {"unschedulable": True}})
    (row,) = (line for line in command("nodes").splitlines() if line.startswith(node))
    assert row.split()[-2:] == ["2", "cordoned"]


def test_a_job_gets_the_gpu_model_that_it_names_or_says_why_it_waits(command, space):
    space.node("fast", model="NVIDIA-A100-SXM4-40GB")
    slow = space.node("slow")
    words = ROOT / "examples/digits/train.py", "--image=i", f"--node-selector=pool={space.name}"
    for model in ("t4", "a10"):
        command("submit", *words, "--gpus=1", f"--gpu-model={model}", f"--name={model}")
    assert space.bound(1, "t4")[0]["spec"]["nodeName"] == slow
    space.condition("Scheduled", "False", name="a10", saying="not devices.model")


def test_a_time_limit_does_not_count_the_queue(command, space):
    words = ROOT / "examples/digits/train.py", "--image=i", f"--node-selector=pool={space.name}"
    command("submit", *words, "--gpus=1", "--time=1s", "--name=job")
    space.condition("Scheduled", "False", saying="0 of 1 workers fit")
    command("submit", *words, "--gpus=9", "--name=clock")
    space.api.patch("trainingjobs/clock", {"spec": {"runPolicy": {"activeDeadlineSeconds": 3}}})
    space.condition("Failed", name="clock")
    assert space.job()["status"]["state"] == "Queued"
    space.node("a")
    assert space.condition("Failed")["reason"] == "TimeLimitExceeded"


def test_a_balanced_job_starts_on_mixed_models_though_it_has_never_run(command, space):
    nodes = [space.node("fast", model="NVIDIA-A100-SXM4-40GB"), space.node("slow")]
    words = ROOT / "examples/digits/train.py", "--image=i", f"--node-selector=pool={space.name}"
    command("submit", *words, "--gpus=1", "--workers=2", "--balance", "--name=job")
    assert sorted(pod["spec"]["nodeName"] for pod in space.bound(2)) == nodes
