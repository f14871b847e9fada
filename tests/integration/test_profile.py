"""`paceline profile` with a real API server, scheduler and Prometheus. Tests play the kubelet."""

import asyncio
import json
import os
import signal
import subprocess
from urllib.request import urlopen

import pytest
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from lab.api import Api
from lab.control_plane import free_ports
from lab.paths import BIN, NAMESPACE
from lab.shell import spawn
from paceline_cli.profile.store import store
from paceline_core.contract import gang, node
from paceline_core.contract.device_profiles import CONFIG_MAP, KEY, parse_profiles, read_profile
from paceline_core.kube import connect
from tests.cli.test_profile import FIGURES
from tests.cli.test_run import PACELINE
from tests.support import LOCKED_DOWN, UNPRIVILEGED, eventually, need_programs

# What the agents of these nodes see of their one GPU: the model, its utilisation and memory in use.
AGENTS = {
    "seen-idle": ("NVIDIA L4", 0, 600 << 20),
    "seen-computing": ("NVIDIA A10", 0.9, 600 << 20),
    "seen-loaded": ("NVIDIA A40", 0, 9 << 30),
}


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    need_programs("prometheus")
    registry, folder = CollectorRegistry(), tmp_path_factory.mktemp("prometheus")
    labels = ["node", node.GPU_LABEL]
    info = Gauge(
        node.GPU_INFO, "", [*labels, node.MODEL_LABEL, node.DRIVER_LABEL], registry=registry
    )
    use = Gauge(node.GPU_UTILISATION, "", labels, registry=registry)
    memory = Gauge(node.GPU_MEMORY_USED, "", labels, registry=registry)
    for name, (model, utilisation, used) in AGENTS.items():
        info.labels(name, "0", model, "580.1").set(1)
        use.labels(name, "0").set(utilisation)
        memory.labels(name, "0").set(used)
    server, _ = start_http_server(0, "127.0.0.1", registry)
    targets = [{"targets": [f"127.0.0.1:{server.server_port}"]}]
    job = {"job_name": "paceline-agent", "scrape_interval": "1s", "static_configs": targets}
    (folder / "config.json").write_text(json.dumps({"scrape_configs": [job]}))
    address = "127.0.0.1:{}".format(*free_ports(1))
    flags = [f"--config.file={folder}/config.json", f"--storage.tsdb.path={folder}/data"]
    process = spawn([BIN / "prometheus", *flags, f"--web.listen-address={address}"], folder / "log")

    def scraped():
        try:
            with urlopen(f"http://{address}/api/v1/query?query={node.GPU_INFO}") as answer:
                return json.load(answer)["data"]["result"]
        except OSError:
            return False

    try:
        eventually(scraped, every=0.3)
        yield f"http://{address}"
    finally:
        process.kill()
        process.wait()
        server.shutdown()


@pytest.fixture
def home(plane, services):
    home = Api(plane, NAMESPACE)
    yield home
    home.delete(f"configmaps/{CONFIG_MAP}")


@pytest.fixture
def start(plane, space, home, prometheus):
    """Starts the command, with its pods in a namespace that admits only `restricted` ones."""
    enforce = {"pod-security.kubernetes.io/enforce": "restricted"}
    space.api.patch(f"namespaces/{space.name}", {"metadata": {"labels": enforce}})
    started = []

    def start(*words, kubeconfig=plane.kubeconfig):
        env = os.environ | {"KUBECONFIG": str(kubeconfig), "PACELINE_PROMETHEUS_URL": prometheus}
        nodes = space.api.items("nodes", labelSelector=f"pool={space.name}")
        words += tuple(f"--node={each['metadata']['name']}" for each in nodes)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen([PACELINE, "profile", "-n", space.name, *words], env=env, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, code):
    out, errors = process.communicate(timeout=120)
    assert process.returncode == code and "Traceback" not in errors, out + errors
    return out or errors


def results(process, code=0):
    return {each["model"]: each for each in json.loads(finish(process, code))}


def measuring(space, name):
    """The profiling pod, once Paceline's scheduler has bound it to this node."""
    pods = eventually(lambda: space.api.items("pods", fieldSelector=f"spec.nodeName={name}"))
    return pods[0]


def end(space, pod, report):
    ended = {"exitCode": int("error" in report), "message": json.dumps(report)}
    container = {"name": "measure", "image": "i", "imageID": "", "ready": False, "restartCount": 0}
    status = {
        "phase": "Failed" if ended["exitCode"] else "Succeeded",
        "containerStatuses": [container | {"state": {"terminated": ended}}],
    }
    space.api.patch(f"pods/{pod['metadata']['name']}/status", {"status": status})


def add_pod(space, name, annotations=None, resource=gang.GPU_RESOURCE, **spec):
    container = {"name": "a", "image": "a", "securityContext": LOCKED_DOWN}
    container["resources"] = {"limits": {resource: 1}}
    spec |= {"containers": [container], "securityContext": UNPRIVILEGED, "schedulerName": "none"}
    space.api.create("pods", {"metadata": {"name": name, "annotations": annotations}, "spec": spec})


def stored(home):
    return parse_profiles(home.get(f"configmaps/{CONFIG_MAP}")["data"][KEY])


def test_each_model_is_stored_or_fails_alone(space, home, services, start):
    space.api.add_node("seen-idle", gpus=1, labels={"pool": space.name})
    sliced = space.node("mig", model="NVIDIA-A100-SXM4-40GB-MIG-1g.5gb")
    taint = {"key": gang.GPU_RESOURCE, "value": "present", "effect": "NoSchedule"}
    space.api.patch(f"nodes/{sliced}", {"spec": {"taints": [taint]}})
    broken, deceiving = space.node("broken"), space.node("deceiving", model="NVIDIA-H200")
    process = start("-ojson")
    pod = measuring(space, broken)
    assert pod["spec"]["containers"][0]["image"] == "localhost/paceline-train:dev"
    end(space, pod, {"error": "CUDA cannot start"})
    end(space, measuring(space, deceiving), FIGURES | {"device_type": "cpu"})
    end(space, measuring(space, sliced), FIGURES)
    add_pod(space, "next", nodeName=sliced)  # it waited for the slice, and spoils nothing
    end(space, measuring(space, "seen-idle"), FIGURES)
    found = results(process, code=1)
    assert found["Tesla T4"]["reason"] == f"{broken}: CUDA cannot start"
    assert found["NVIDIA H200"]["outcome"] == "failed"
    assert [pod["metadata"]["name"] for pod in space.api.items("pods")] == ["next"]
    services.install_chart()  # a `helm upgrade`
    assert {(profile.model, profile.driver) for profile in stored(home)} == {
        ("NVIDIA L4", "580.1"),
        ("NVIDIA A100 SXM4 40GB MIG 1g.5gb", ""),
    }


def test_devices_in_use_get_no_pod(space, start):
    for name in ("seen-computing", "seen-loaded"):
        space.api.add_node(name, gpus=1, labels={"pool": space.name})
    replicas = {"nvidia.com/gpu.replicas": "4"}
    add_pod(space, "sibling", nodeName=space.node("a", gpus=4, model="Tesla-T4-SHARED", **replicas))
    add_pod(space, "planned", {gang.PLANNED_NODE: space.node("b", gpus=2, model="NVIDIA-H200")})
    add_pod(space, "urgent")
    nominated = {"nominatedNodeName": space.node("c", model="NVIDIA-B200")}
    space.api.patch("pods/urgent/status", {"status": nominated})
    cordoned = space.node("d", model="NVIDIA-L40S")
    space.api.patch(f"nodes/{cordoned}", {"spec": {"unschedulable": True}})
    add_pod(space, "service", nodeName=space.node("e", gpus=0))
    lines = finish(start(), code=0).splitlines()
    expected = [
        ("NVIDIA A10, driver 580.1", "its agent sees 1 of its GPUs at work"),
        ("NVIDIA A40, driver 580.1", "its agent sees 1 of its GPUs at work"),
        ("NVIDIA B200", "/urgent is about to start there"),
        ("NVIDIA H200", "/planned is about to start there"),
        ("NVIDIA L40S", "it is cordoned"),
        ("Tesla T4", "/sibling has a time-sliced replica there"),
        ("cpu 8 cores", f"it runs the pod {space.name}/service"),
    ]
    for line, (model, reason) in zip(lines, expected, strict=True):
        assert line.startswith(f"skipped {model}: ") and line.endswith(reason)
    assert len(space.api.items("pods")) == 4


def test_the_pod_gives_way_to_one_that_takes_a_sibling_replica(space, start):
    name = space.node("a", gpus=4, **{"nvidia.com/gpu.replicas": "4"})
    process = start("-ojson")
    pod = measuring(space, name)
    add_pod(space, "sibling", nodeName=name)
    space.finish_deleting([pod])
    assert results(process)["Tesla T4"]["outcome"] == "skipped"


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.long)],
)
def test_an_interrupted_run_deletes_its_pod_and_keeps_what_it_had(space, home, start, number, code):
    done, slow = space.node("done"), space.node("slow", model="NVIDIA-L4")
    process = start()
    end(space, measuring(space, done), FIGURES)
    pod = measuring(space, slow)
    eventually(lambda: home.items("configmaps", fieldSelector=f"metadata.name={CONFIG_MAP}"))
    process.send_signal(number)
    space.finish_deleting([pod])
    finish(process, code)
    assert [profile.model for profile in stored(home)] == ["Tesla T4"]


@pytest.mark.long
def test_two_runs_take_turns_on_a_node(space, start):
    name = space.node("a", gpus=2)
    first = start("-ojson")
    pod = measuring(space, name)
    second = start("-ojson")
    assert "measuring" in second.stderr.readline()
    end(space, pod, FIGURES)
    assert results(first)["Tesla T4"]["outcome"] == "stored"
    end(space, measuring(space, name), FIGURES)
    assert results(second)["Tesla T4"]["outcome"] == "stored"


@pytest.mark.long
def test_a_model_that_is_skipped_while_it_waits_leaves_its_neighbours_pod_alone(space, start):
    name, resources = (
        space.node("a", model="NVIDIA-A30"),
        [gang.GPU_RESOURCE, "nvidia.com/mig-1g.6gb"],
    )
    room = dict.fromkeys(resources, "1")
    space.api.patch(f"nodes/{name}/status", {"status": {"capacity": room, "allocatable": room}})
    process = start("-ojson")
    pod = measuring(space, name)
    (other,) = room.keys() - pod["spec"]["containers"][0]["resources"]["limits"].keys()
    add_pod(space, "job", resource=other, nodeName=name)
    assert any(line.startswith("skipped") for line in process.stderr)
    end(space, pod, FIGURES)
    assert sorted(each["outcome"] for each in results(process).values()) == ["skipped", "stored"]


def test_writers_that_race_lose_nothing(plane, home, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    profiles = {read_profile(FIGURES | {"model": f"model {n}"}) for n in range(8)}

    async def race():
        async with connect("test") as kube:
            await asyncio.gather(*(store(kube, NAMESPACE, profile) for profile in profiles))

    asyncio.run(race())
    assert set(stored(home)) == profiles


def test_missing_rights_are_all_named(plane, space, start):
    token = plane.kubectl("create", "token", "default", f"--namespace={space.name}").strip()
    message = finish(start(kubeconfig=plane.write_kubeconfig(space.name, token)), code=2)
    assert "list nodes in the whole cluster" in message
    assert f"create pods in the namespace {space.name}" in message
    assert f"update configmaps/{CONFIG_MAP} in the namespace {NAMESPACE}" in message
