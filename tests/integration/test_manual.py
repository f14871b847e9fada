"""The manual's YAML, and its commands that need only a control plane."""

import json

import yaml

from lab import programs
from lab.control_plane import on_loopback
from tests import manual
from tests.cli.test_convert import PYTORCH
from tests.support import need_programs

# With no kubelet, nothing ever becomes ready or prints.
STAND_INS = {"$REGISTRY": "example.com/team", " --wait": "", " -f --": " --"}


def test_the_manuals_commands_and_yaml_are_accepted(tmp_path):
    need_programs(*programs.CONTROL_PLANE)
    files = {"train.py": "import model", "model.py": "", "pytorchjob.yaml": json.dumps(PYTORCH)}
    files |= {"requirements.txt": "", "paceline.toml": manual.blocks("toml")[0]}
    files[".gitignore"] = "plane/"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with on_loopback(tmp_path / "plane") as plane:
        for command in manual.commands("plane"):
            manual.run(command, tmp_path, STAND_INS, {"KUBECONFIG": str(plane.kubeconfig)})
            plane.kubectl("wait", "--for=condition=Established", "crd/trainingjobs.paceline.dev")
        assert len(plane.kubectl("get", "trainingjobs", "--output=name").split()) == 8
        assert plane.kubectl("get", "--namespace=paceline", "service/paceline-grafana")
        for block in manual.blocks("yaml"):
            body = yaml.safe_load(block)
            if "kind" not in body:  # It shows what to add to a pod's template.
                body |= {"apiVersion": "v1", "kind": "Pod"}
                body["metadata"]["name"] = "pod"
                body["spec"]["containers"] = [{"name": "trainer", "image": "image"}]
            assert "created" in plane.kubectl("create", "--filename=-", stdin=json.dumps(body))
