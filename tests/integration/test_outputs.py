"""The claims that are made for jobs, from submission to deletion."""

import subprocess
from contextlib import contextmanager

from lab import storage
from lab.paths import BIN, ROOT
from paceline_core.contract import env
from tests.integration.space import nodes_of
from tests.integration.test_logs import account
from tests.operator.test_manifests import environment
from tests.support import eventually

SCRIPT = ROOT / "examples/digits/train.py"


@contextmanager
def default_class(kubectl, name):
    def choose(chosen):
        for each in ("shared", "local"):
            note = f"{storage.DEFAULT}={str(each == chosen).lower()}"
            kubectl("annotate", "--overwrite", "storageclass", each, note)

    choose(name)
    try:
        yield
    finally:
        choose("shared")


def words(space):
    return "submit", SCRIPT, "--image=i", "--gpus=1", f"--node-selector=pool={space.name}"


def claims(space):
    found = space.api.items("persistentvolumeclaims")
    return [claim for claim in found if "deletionTimestamp" not in claim["metadata"]]


def test_a_claim_is_made_handed_on_and_deleted_with_its_last_job(plane, space, command):
    space.node("a"), space.node("b")
    user = {"KUBECONFIG": account(plane, space, "user", "edit")}
    command(*words(space), "--name=job", "--workers=2", **user)
    pods = space.running(2)
    (claim,) = claims(space)
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    for pod in pods:
        space.exit(pod, 0)
    space.condition("Succeeded")
    assert f"Outputs: on the claim {claim['metadata']['name']}" in command("explain", "job", **user)
    assert "So are its outputs" in command("delete", "job", code=2, **user)

    command("rerun", "job", "--resume", "--name=next", **user)
    before, after = environment(pods[0]), environment(space.bound(2, "next")[0])
    assert after[env.CHECKPOINT_DIR] == before[env.CHECKPOINT_DIR]
    assert env.HANDED_ON in after and env.HANDED_ON not in before
    assert "until next is too" in command("delete", "job", **user)
    eventually(lambda: len(claims(space)[0]["metadata"]["ownerReferences"]) == 1)
    command("delete", "next", "--yes", **user)
    eventually(lambda: not claims(space))


def test_kubectl_too_says_what_goes_with_a_job(plane, space):
    space.apply(outputs={"mountPath": "/work"}, runPolicy={"suspend": True})
    flags = f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={plane.folder / 'cache'}"
    argv = BIN / "kubectl", *flags, "delete", "trainingjob/job", f"--namespace={space.name}"
    said = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    assert "outputs of job are deleted with it" in said and said.count("Warning") == 1


def test_on_local_disks_each_worker_has_a_claim_and_comes_back_to_it(plane, space, command):
    space.node("a"), space.node("b")
    with default_class(plane.kubectl, "local"):
        assert "each worker keeps its own" in command(*words(space), "--name=job", "--workers=2")
        pods = space.running(2)
    assert len(claims(space)) == 2 and env.CHECKPOINT_DIR not in environment(pods[0])
    space.node("faster", gpus=4, model="NVIDIA-H100-80GB-HBM3")
    space.exit(pods[0], 1)
    space.finish_deleting(pods)
    again = space.running(2, attempt=1)
    assert [pod["spec"]["nodeName"] for pod in again] == [pod["spec"]["nodeName"] for pod in pods]
    assert "a claim for each worker" in command("explain", "job")


def test_the_readers_of_a_disk_gather_on_one_node(plane, space, command):
    for name in "abc":
        space.node(name, gpus=2)
    with default_class(plane.kubectl, "local"):
        command(*words(space), "--name=job")
        (first,) = space.running(1)
    space.exit(first, 0)
    command(*words(space), "--name=next", "--after=job", "--workers=2")
    pods = space.bound(2, "next")
    assert nodes_of(pods) == nodes_of([first]) * 2 and "podAffinity" in pods[0]["spec"]["affinity"]


def test_submit_stops_only_with_neither_a_claim_nor_a_default_class(plane, space, command):
    space.node("a")
    with default_class(plane.kubectl, None):
        space.apply("written", outputs={"mountPath": "/work"})
        space.condition("Created", "False", name="written", saying="no default StorageClass")
        space.api.delete("trainingjobs/written")
        assert "--discard-outputs" in command(*words(space), code=2)
        assert "no PersistentVolumeClaim c" in command(*words(space), "--checkpoint=c", code=2)
        command(*words(space), "--name=job", "--discard-outputs")
        space.running(1)
    assert "work so far is lost" in command("suspend", "job") and not claims(space)
