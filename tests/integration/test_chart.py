import json
from urllib.parse import urlsplit

import pytest
import yaml

from lab import programs
from lab.paths import BIN, CHART
from lab.shell import LabError, run
from tests.support import need_programs


def render(*flags):
    need_programs(*programs.CLIENTS)
    text = run(BIN / "helm", "template", "paceline", CHART, "--kube-version=1.34.3", *flags)
    return [each for each in yaml.safe_load_all(text) if each]


def pod_specs(objects):
    kinds = ("Deployment", "DaemonSet")
    return {
        o["metadata"]["name"]: o["spec"]["template"]["spec"] for o in objects if o["kind"] in kinds
    }


def may(plane, user, namespace, *action):
    try:
        plane.kubectl("auth", "can-i", *action, f"--as={user}", f"--namespace={namespace}")
    except LabError:
        return False
    return True


def test_it_renders_the_same_every_time():
    assert render() == render()


def test_a_misspelt_value_is_refused():
    with pytest.raises(LabError, match="replicaz"):
        render("--set=operator.replicaz=2")


def test_the_revision_of_the_values_rises_when_the_chart_gains_one():
    def count(values):
        return sum(1 + count(each) for each in values.values()) if isinstance(values, dict) else 0

    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert (values["valuesRevision"], count(values)) == (1, 103)


def test_the_leases_times_reach_all_three_leaders():
    text = json.dumps(render("--set=leaderElection.leaseDurationSeconds=90"))
    assert text.count("--lease-duration-seconds=90") == 2
    assert "leaseDuration: 90s" in text


@pytest.mark.parametrize(("value", "kept"), [("false", False), ("true", True)])
def test_the_operator_may_read_logs_only_if_it_keeps_them(value, kept):
    text = json.dumps(render(f"--set=operator.keepLogs={value}"))
    assert ("pods/log" in text, "--keep-logs" in text) == (kept, kept)


def test_a_leader_may_not_outlast_its_lease():
    with pytest.raises(LabError, match="must be below leaseDurationSeconds"):
        render("--set=leaderElection.renewDeadlineSeconds=30")


@pytest.mark.parametrize("version", ["v1.33.5-eks-3025e55", "v1.33.5+k3s1", "v1.33.5-gke.1080000"])
def test_kube_scheduler_follows_the_clusters_version(version):
    containers = pod_specs(render(f"--kube-version={version}"))["paceline-scheduler"]["containers"]
    assert containers[1]["image"].endswith("kube-scheduler:v1.33.5")


def test_with_a_prometheus_of_ones_own_none_is_bundled():
    specs = pod_specs(render("--set=prometheus.url=http://mine:9090"))
    assert "paceline-prometheus" not in specs
    assert (
        "--prometheus-url=http://mine:9090" in specs["paceline-scheduler"]["containers"][0]["args"]
    )


def test_credentials_reach_both_readers_of_prometheus_and_never_a_url():
    specs = pod_specs(render("--set=prometheus.url=https://mine", "--set=prometheus.secretName=s"))
    for spec in (specs["paceline-operator"], specs["paceline-scheduler"]):
        (mount,) = spec["containers"][0]["volumeMounts"]
        assert f"--prometheus-secret={mount['mountPath']}" in spec["containers"][0]["args"]
        assert {"name": mount["name"], "secret": {"secretName": "s"}} in spec["volumes"]
    with pytest.raises(LabError, match="url"):
        render("--set=prometheus.url=https://me:secret@mine")


def test_the_monitors_label_targets_as_the_bundled_prometheus_does():
    objects = render("--set=prometheus.monitors.enabled=true,prometheus.monitors.labels.release=x")
    monitors = [each for each in objects if each["kind"] == "PodMonitor"]
    (text,) = (
        o["data"]["prometheus.yml"] for o in objects if "prometheus.yml" in o.get("data", ())
    )
    for old, new in {"source_labels": "sourceLabels", "target_label": "targetLabel"}.items():
        text = text.replace(old, new)
    for monitor, job in zip(monitors, yaml.safe_load(text)["scrape_configs"], strict=True):
        (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
        port, *labelling = job["relabel_configs"]
        assert (endpoint["port"], endpoint["relabelings"]) == (port["regex"], labelling)
        assert endpoint.get("metricRelabelings") == job.get("metric_relabel_configs")
        assert monitor["metadata"]["labels"]["release"] == "x"


@pytest.mark.parametrize(
    ("flags", "others"),
    [
        ([], []),
        (["--set=prometheus.url=http://mine"], [{"namespaceSelector": {}}]),
        (['--set-json=networkPolicy.readers=[{"podSelector":{}}]'], [{"podSelector": {}}]),
    ],
)
def test_only_named_readers_reach_the_metrics(flags, others):
    metrics, probes = (o["spec"] for o in render(*flags) if o["kind"] == "NetworkPolicy")
    assert metrics["ingress"][0]["from"] == [{"podSelector": metrics["podSelector"]}, *others]
    assert probes["ingress"][0]["from"] == [{"podSelector": probes["podSelector"]}]


def test_the_dashboards_reach_a_sidecar_and_the_bundled_grafana_whole():
    objects = {(o["kind"], o["metadata"]["name"]): o for o in render("--set=grafana.enabled=true")}
    shipped = objects["ConfigMap", "paceline-dashboards"]
    assert shipped["metadata"]["labels"]["grafana_dashboard"] == "1"
    written = {f"paceline-{f.name}": json.loads(f.read_text()) for f in CHART.glob("dashboards/*")}
    assert {name: json.loads(text) for name, text in shipped["data"].items()} == written
    (source,) = yaml.safe_load(
        objects["ConfigMap", "paceline-grafana"]["data"]["datasources.yaml"]
    )["datasources"]
    assert ("Service", urlsplit(source["url"]).hostname) in objects


def test_every_image_can_come_from_a_private_registry():
    images = ("image", "scheduler.kubeScheduler.image", "prometheus.image")
    flags = [f"--set={each}.repository=example.com/{each}" for each in images]
    for spec in pod_specs(render(*flags, "--set=imagePullSecrets[0].name=pull")).values():
        assert spec["imagePullSecrets"] == [{"name": "pull"}]
        assert all(
            c["image"].startswith("example.com/") and c["resources"] for c in spec["containers"]
        )


def test_the_usual_roles_extend_to_jobs_but_not_to_their_status(plane, space):
    def can(role, *action):
        return may(plane, role, space.name, *action)

    for role in ("view", "edit", "admin"):
        binding = [role, f"--clusterrole={role}", f"--user={role}", f"--namespace={space.name}"]
        plane.kubectl("create", "rolebinding", *binding)
        assert can(role, "list", "trainingjobs")
        assert can(role, "create", "trainingjobs") == (role != "view")
        assert not can(role, "update", "trainingjobs", "--subresource=status")


def test_without_the_host_mount_every_pod_meets_restricted_pod_security(space):
    enforce = {"pod-security.kubernetes.io/enforce": "restricted"}
    space.api.patch(f"namespaces/{space.name}", {"metadata": {"labels": enforce}})
    specs = pod_specs(render("--set=agent.readHost=false,grafana.enabled=true"))
    assert len(specs) == 5
    for name, spec in specs.items():
        spec |= {"serviceAccountName": "default", "nodeSelector": {"pool": "none"}}
        space.api.create("pods", {"metadata": {"name": name}, "spec": spec})


@pytest.mark.parametrize("part", ["operator", "scheduler", "agent", "prometheus"])
def test_no_part_can_read_secrets_or_enter_pods(plane, services, part):
    def can(*action):
        return may(plane, f"system:serviceaccount:paceline:paceline-{part}", "paceline", *action)

    assert not can("get", "secrets")
    assert not can("create", "pods", "--subresource=exec")
    assert not can("update", "nodes")
    assert can("create", "pods") == (part == "operator")
