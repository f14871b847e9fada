"""The manual's YAML, and its commands that need only a control plane."""

import json

import yaml

from lab import programs, storage
from lab.control_plane import on_loopback
from tests import manual
from tests.cli.test_convert import PYTORCH
from tests.support import need_programs

# With no kubelet, nothing ever becomes ready or prints.
STAND_INS = {"$REGISTRY": "example.com/team", " --wait": "", " -f --": " --"}


def monitoring_crd(kind):
    """The Prometheus Operator's, without its schema."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return json.dumps(head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})


def test_the_manuals_commands_and_yaml_are_accepted(tmp_path):
    need_programs(*programs.CONTROL_PLANE)
    files = {"train.py": "import model", "model.py": "", "pytorchjob.yaml": json.dumps(PYTORCH)}
    files |= {"requirements.txt": "", "paceline.toml": manual.blocks("toml")[0]}
    files[".gitignore"] = "plane/"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with on_loopback(tmp_path / "plane") as plane:
        env, monitors = {"KUBECONFIG": str(plane.kubeconfig)}, []
        plane.kubectl("create", "--filename=-", stdin=storage.as_list(storage.classes()))
        for kind in ("PodMonitor", "PrometheusRule"):
            plane.kubectl("create", "--filename=-", stdin=monitoring_crd(kind))
        for command in manual.commands("plane"):
            manual.run(command, tmp_path, STAND_INS, env)
            plane.kubectl("wait", "--for=condition=Established", "crd/trainingjobs.paceline.dev")
            if "prometheus.url" in command:
                ours = "--namespace=paceline", "--selector=release=stack", "--output=name"
                monitors = plane.kubectl("get", "podmonitors,prometheusrules", *ours).split()
                # The manual's Grafana needs the bundled Prometheus.
                manual.run("helm rollback paceline --namespace paceline", tmp_path, {}, env)
        assert len(monitors) == 3
        assert len(plane.kubectl("get", "trainingjobs", "--output=name").split()) == 8
        assert plane.kubectl("get", "--namespace=paceline", "service/paceline-grafana")
        for block in manual.blocks("yaml"):
            body = yaml.safe_load(block)
            if "kind" not in body:  # It shows what to add to a pod's template.
                body |= {"apiVersion": "v1", "kind": "Pod"}
                body["metadata"]["name"] = "pod"
                body["spec"]["containers"] = [{"name": "trainer", "image": "image"}]
            assert "created" in plane.kubectl("create", "--filename=-", stdin=json.dumps(body))
