"""Whose folder a job gets, how its pods mount it, and which of its saves count."""

import pytest

from paceline_core.api import outputs
from paceline_core.contract import env
from paceline_operator.builders import manifests, volumes
from tests.operator.test_manifests import environment
from tests.operator.world import World, job_of, running
from tests.support import training_job

CLAIM, KEPT = {"claimName": "c"}, {"mountPath": "/work"}


def pod_of(uid="uid", status=None, claims=None, index=0, **options):
    body = training_job(**options) | {"status": status}
    body["metadata"]["uid"] = uid
    job = job_of(body)
    return manifests.pod(job, job.spec, 0, index, claims=claims or volumes.Claims())


def test_a_name_that_is_used_again_gets_another_folder_and_only_a_path_is_handed_on():
    first, second = (environment(pod_of(uid, checkpoint=CLAIM)) for uid in ("one", "two"))
    assert first[env.CHECKPOINT_DIR] != second[env.CHECKPOINT_DIR] and env.HANDED_ON not in first
    named = environment(pod_of(checkpoint=CLAIM | {"path": "run"}))
    assert (named[env.CHECKPOINT_DIR], named[env.HANDED_ON]) == ("/paceline/checkpoints/run", "1")


def test_the_folder_is_the_same_before_and_after_the_job_has_a_status():
    status = World(checkpoint=CLAIM).status.to_json()
    assert pod_of(checkpoint=CLAIM)["spec"] == pod_of(status=status, checkpoint=CLAIM)["spec"]


def test_a_job_whose_status_names_no_folder_keeps_that_of_its_name():
    world = World(checkpoint=CLAIM)
    world.job = job_of(world.body | {"status": {"observedGeneration": 1, "state": "Pending"}})
    world.settle()
    assert world.job.place == ("c", "job")


def test_outputs_replace_the_trainers_mount_and_lie_beside_the_checkpoints():
    mount = {"name": "code", "mountPath": "/work"}
    pod = {"volumes": [{"name": "code", "emptyDir": {}}]}
    pod["initContainers"] = [{"name": "i", "volumeMounts": [mount]}]
    options = {"outputs": KEPT, "checkpoint": CLAIM | {"path": "a/run/"}}
    spec = pod_of(trainer={"volumeMounts": [mount]}, pod=pod, **options)["spec"]
    (kept,) = (m for m in spec["containers"][0]["volumeMounts"] if m["mountPath"] == "/work")
    (init,) = spec["initContainers"]
    assert kept["subPath"] == "a/run.outputs" and mount in init["volumeMounts"]
    assert init["env"] == [
        {"name": env.OUTPUTS_DIR, "value": "/paceline/checkpoints/a/run.outputs"}
    ]


@pytest.mark.parametrize("read_only", [True, False])
def test_a_group_is_given_only_where_it_changes_no_file_of_the_users(read_only):
    trainer = {"volumeMounts": [{"name": "d", "mountPath": "/d", "readOnly": read_only}]}
    pod = {"volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]}
    claims = volumes.Claims(need_group=True)
    spec = pod_of(claims=claims, outputs=KEPT, trainer=trainer, pod=pod)["spec"]
    assert ("fsGroup" in spec.get("securityContext", {})) == read_only
    assert spec["volumes"][0]["persistentVolumeClaim"].get("readOnly", False) == read_only


@pytest.mark.parametrize(
    ("provisioner", "shared"),
    [
        ("efs.csi.aws.com", True),
        ("file.csi.azure.com", True),
        ("rook-ceph.cephfs.csi.ceph.com", True),
        ("k8s-sigs.io/nfs-subdir-external-provisioner", True),
        ("ebs.csi.aws.com", False),
        ("rook-ceph.rbd.csi.ceph.com", False),
        ("rancher.io/local-path", False),
    ],
)
def test_a_class_is_shared_by_its_provisioner_unless_it_says_otherwise(provisioner, shared):
    assert outputs.is_shared({"metadata": {}, "provisioner": provisioner}) == shared
    notes = {outputs.ACCESS_MODE: "ReadWriteOnce" if shared else "ReadWriteMany"}
    assert (
        outputs.is_shared({"metadata": {"annotations": notes}, "provisioner": provisioner})
        != shared
    )


def test_a_worker_with_a_claim_of_its_own_begins_each_attempt_in_a_new_folder():
    job, own = job_of(training_job(outputs=KEPT)), volumes.Claims(per_worker=True)
    places = set()
    for attempt, index in ((0, 0), (0, 1), (1, 0)):
        pod = manifests.pod(job, job.spec, attempt, index, claims=own)
        claim = pod["spec"]["volumes"][-1]["persistentVolumeClaim"]["claimName"]
        places.add((claim, pod["spec"]["containers"][0]["volumeMounts"][0]["subPath"]))
    assert len(places) == 3 and environment(pod)[env.ATTEMPT_DIR] == "/work"
    assert env.CHECKPOINT_DIR not in environment(pod)


@pytest.mark.parametrize(("spec", "deleted"), [({}, False), ({"checkpoint": CLAIM}, True)])
def test_expiry_deletes_no_job_whose_outputs_would_go_with_it(spec, deleted):
    world = running(workers=1, outputs=KEPT, runPolicy={"ttlSecondsAfterFinished": 5}, **spec)
    world.exit(0, 0)
    world.wait(60)
    assert world.status.state == "Succeeded" and world.deleted == deleted
