"""What the API server refuses at `kubectl apply`, with no webhook."""

import pytest
import yaml

from lab.api import RefusedError
from lab.paths import ROOT

SUSPENDED = {"runPolicy": {"suspend": True}}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"workers": 0}, "spec.workers"),
        ({"workers": 5000}, "spec.workers"),
        ({"workers": "2"}, "spec.workers"),
        ({"minWorkers": 3}, "minWorkers must not exceed workers"),
        ({"name": "n" * 64}, "metadata.name must have at most 63"),
        ({"worker": 1}, "spec.worker"),
        ({"workload": {"gradientSize": "10MB"}}, "spec.workload.gradientSize"),
        ({"workload": {"stepSeconds": 0}}, "spec.workload.stepSeconds"),
        ({"devices": {"mix": "maybe"}}, "spec.devices.mix"),
        ({"checkpoint": {"claimName": "c", "path": "a/../../b"}}, "stay inside the claim"),
        ({"runPolicy": {"backoffLimit": -1}}, "spec.runPolicy.backoffLimit"),
        ({"pod": {"containers": []}}, "spec.template.spec.containers"),
        ({"trainer": {"command": "python train.py"}}, "containers[0].command"),
        ({"trainer": {"env": [{"name": "N", "value": 1}]}}, "env[0].value"),
        ({"trainer": {"env": [{"name": "RANK", "value": "0"}]}}, "may not set what Paceline sets"),
        ({"trainer": {"name": "main", "env": [{"name": "WORLD_SIZE"}]}}, "WORLD_SIZE"),
        ({"launcher": "ssh"}, "spec.launcher"),
        ({"launcher": "mpi", "trainer": {"command": []}}, "needs a `command`"),
        ({"checkpoint": {"claimName": "../../secrets/x"}}, "spec.checkpoint.claimName"),
    ],
)
def test_a_mistake_is_refused_in_words_that_name_the_field(space, options, named):
    with pytest.raises(RefusedError) as refusal:
        space.apply(**options)
    assert named in str(refusal.value)


def test_the_template_can_change_only_while_suspended(space):
    job = space.apply()
    template = job["spec"]["template"]
    template["spec"]["nodeSelector"]["other"] = "yes"
    with pytest.raises(RefusedError, match="template can change only while"):
        space.api.patch("trainingjobs/job", {"spec": {"template": template}})
    space.api.patch("trainingjobs/job", {"spec": SUSPENDED})
    changed = space.api.patch("trainingjobs/job", {"spec": {"template": template}})
    assert changed["spec"]["template"] == template


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("examples/*/job.yaml")), ids=lambda f: f.parent.name
)
def test_the_examples_pass_a_server_side_dry_run(plane, space, file):
    answer = plane.kubectl("apply", "--dry-run=server", f"--namespace={space.name}", "-f", file)
    assert answer.count("server dry run") == len(list(yaml.safe_load_all(file.read_text())))


def test_kubectl_shows_and_explains_a_job(plane, space):
    space.apply(**SUSPENDED)
    plane.kubectl("wait", "--for=condition=Suspended", "tj/job", f"--namespace={space.name}")
    header, row = plane.kubectl("get", "tj", f"--namespace={space.name}").splitlines()
    assert header.split()[:3] == ["NAME", "STATE", "WORKERS"]
    assert row.split()[:3] == ["job", "Suspended", "2"]
    assert "Disruptions do not count" in " ".join(
        plane.kubectl("explain", "tj.spec.runPolicy").split()
    )
