"""The chart and the command under the constraints of other platforms, as far as they can be had."""

import asyncio
import json

from paceline_core.kube import connect
from tests.integration.test_chart import pod_specs, render
from tests.support import eventually


def test_argo_cd_gives_no_patch_number():
    containers = pod_specs(render("--kube-version=v1.34"))["paceline-scheduler"]["containers"]
    assert containers[1]["image"].endswith("kube-scheduler:v1.34.0")


def test_an_umbrella_chart_may_switch_it_on():
    assert render("--set=enabled=true,global.team=a") == render()


def test_openshift_chooses_the_user_and_finds_each_image_by_its_full_name():
    flags = "--api-versions=security.openshift.io/v1", "--set=grafana.enabled=true"
    for spec in pod_specs(render(*flags)).values():
        assert not {"runAsUser", "runAsGroup"} & spec["securityContext"].keys()
        for container in spec["containers"]:
            registry = container["image"].partition("/")[0]
            assert "." in registry or registry == "localhost"


def test_each_namespace_may_get_a_monitor_of_its_own():
    flag = "--set=prometheus.monitors.enabled=true,prometheus.monitors.workerNamespaces={a,b}"
    monitors = [o for o in render(flag) if o["metadata"]["name"] == "paceline-workers"]
    assert [each["metadata"]["namespace"] for each in monitors] == ["a", "b"]
    assert not any(each["spec"]["namespaceSelector"]["any"] for each in monitors)


def test_kube_scheduler_takes_more_flags_and_no_pod_a_meshs_proxy():
    objects = render("--set=scheduler.kubeScheduler.extraArgs={--v=4},scheduler.bindSeconds=300")
    ours, stock = pod_specs(objects)["paceline-scheduler"]["containers"]
    assert "--bind-seconds=300" in ours["args"] and stock["command"][-1] == "--v=4"
    templates = [o["spec"]["template"] for o in objects if "template" in o.get("spec", ())]
    assert {t["metadata"]["labels"]["sidecar.istio.io/inject"] for t in templates} == {"false"}


def install_agents(space, *flags):
    """In the test's own namespace, and for its own nodes."""
    pool = f"--set=agent.nodeSelector.pool={space.name}"
    for each in render(f"--namespace={space.name}", pool, *flags):
        if each["kind"] in ("ServiceAccount", "DaemonSet"):
            space.api.create(f"{each['kind'].lower()}s", each)


def doctor(command, space, check):
    results = json.loads(command("doctor", "-ojson", code=1, PACELINE_NAMESPACE=space.name))
    return next(each["advice"] for each in results if each["check"] == check)


def test_each_node_gets_the_agent_that_can_run_on_it_or_none(plane, space):
    amd64 = {"kubernetes.io/arch": "amd64"}
    cpu = space.node("cpu", **amd64)
    gpu = space.node("gpu", **amd64, **{"nvidia.com/gpu.present": "true"})
    space.node("arm", **{"kubernetes.io/arch": "arm64"})
    space.node("windows", **amd64, **{"kubernetes.io/os": "windows"})
    space.node("virtual", **amd64, type="virtual-kubelet")
    runtime = {"kind": "RuntimeClass", "metadata": {"name": space.name}, "handler": "nvidia"}
    plane.kubectl("create", "-f-", stdin=json.dumps(runtime | {"apiVersion": "node.k8s.io/v1"}))
    install_agents(
        space, f"--set=agent.gpuNodes.runtimeClassName={space.name},image.architectures={{amd64}}"
    )

    def placed():
        specs = [pod["spec"] for pod in space.api.items("pods")]
        found = [(spec.get("nodeName"), spec.get("runtimeClassName")) for spec in specs]
        return sorted(found, key=str) == [(cpu, None), (gpu, space.name)]

    eventually(placed)
    space.api.delete("daemonsets")


def test_the_doctor_quotes_a_policy_that_refuses_the_agents(command, space):
    space.node("a")
    enforce = {"pod-security.kubernetes.io/enforce": "baseline"}
    space.api.patch(f"namespaces/{space.name}", {"metadata": {"labels": enforce}})
    install_agents(space)
    eventually(lambda: "Set agent.readHost=false" in doctor(command, space, "Agents"))
    space.api.delete("daemonsets")


def test_the_doctor_names_a_wrong_architecture_and_a_wrong_version(command, space):
    labels = {"app.kubernetes.io/name": "paceline", "app.kubernetes.io/component": "scheduler"}
    container = {"name": "kube-scheduler", "image": "example.com/kube-scheduler:v1.30.0"}
    for name, ready in (("amd64", "True"), ("arm64", "False")):
        spec = {"nodeName": space.node(name, **{"kubernetes.io/arch": name})}
        metadata = {"name": name, "labels": labels}
        space.api.create("pods", {"metadata": metadata, "spec": spec | {"containers": [container]}})
        status = {"conditions": [{"type": "Ready", "status": ready}]}
        space.api.patch(f"pods/{name}/status", {"status": status})
    assert "runs on no arm64 node" in doctor(command, space, "Scheduler")
    assert "v1.30.0 does not suit" in doctor(command, space, "kube-scheduler's version")


def test_a_token_that_has_expired_is_fetched_again(plane, tmp_path, monkeypatch):
    config = json.loads(plane.kubeconfig.read_text())
    (user,), file = config["users"], tmp_path / "credential"
    version = "client.authentication.k8s.io/v1"
    tokens = ["expired", user["user"]["token"]]
    user["user"] = {"exec": {"apiVersion": version, "command": "cat", "args": [str(file)]}}
    (tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))

    def issue():
        credential = {"apiVersion": version, "kind": "ExecCredential"}
        file.write_text(json.dumps(credential | {"status": {"token": tokens.pop(0)}}))

    async def ask():
        issue()
        async with connect("test") as kube:
            issue()
            return await kube.get("/api/v1/namespaces/default")

    assert asyncio.run(ask())["metadata"]["name"] == "default"
