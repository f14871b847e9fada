"""Jobs that want the same quota or folder, and users who meddle with another's."""

import asyncio

from lab.api import Api
from paceline_core.kube import connect
from paceline_operator.cluster.job_cache import JobCache
from tests.support import eventually


def add_claim(space, mode):
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    space.api.create("persistentvolumeclaims", {"metadata": {"name": mode.lower()}, "spec": spec})
    return {"claimName": mode.lower(), "path": "run"}


def test_waiting_gangs_give_their_quota_to_an_urgent_job_and_come_back(space):
    space.api.create("priorityclasses", {"metadata": {"name": space.name}, "value": 100})
    hard = {"requests.nvidia.com/gpu": "4"}
    space.api.create("resourcequotas", {"metadata": {"name": "gpus"}, "spec": {"hard": hard}})
    eventually(lambda: space.api.get("resourcequotas/gpus")["status"].get("used"))
    for name in ("sweep-a", "sweep-b"):
        space.apply(name)
        space.condition("Created", name=name)
    space.apply("urgent", pod={"priorityClassName": space.name})
    space.condition("Created", name="urgent")
    eventually(lambda: len(space.api.items("pods")) == 4 and len(space.pods("urgent")) == 2)
    space.api.delete("trainingjobs/urgent")
    eventually(lambda: [len(space.pods(name)) for name in ("sweep-a", "sweep-b")] == [2, 2])
    assert "failures" not in space.job("sweep-a")["status"]


def test_the_second_writer_of_a_checkpoint_folder_is_refused(space):
    checkpoint = add_claim(space, "ReadWriteMany")
    space.apply("z-first", checkpoint=checkpoint)
    space.apply("a-second", checkpoint=checkpoint)
    assert (
        space.condition("Failed", name="a-second", saying="z-first")["reason"] == "CheckpointInUse"
    )
    space.condition("Created", name="z-first")
    assert not space.pods("a-second")


def test_a_claim_that_is_missing_or_cannot_be_shared_is_named_as_the_obstacle(space):
    space.apply("shared", checkpoint=add_claim(space, "ReadWriteOnce"))
    space.apply("early", checkpoint={"claimName": "readwritemany"})
    space.condition("Created", "False", name="shared", saying="is ReadWriteOnce")
    space.condition("Created", "False", name="early", saying="does not exist")
    assert not space.api.items("pods")
    add_claim(space, "ReadWriteMany")
    space.condition("Created", name="early")


def test_a_pod_of_another_namespace_joins_no_gang_whatever_it_claims(plane, space):
    space.node("a", gpus=2)
    space.apply(runPolicy={"backoffLimit": 0})
    pods = space.running(2)
    stranger, copied = Api(plane, "default"), pods[1]["metadata"]
    metadata = {key: copied[key] for key in ("name", "labels", "annotations", "ownerReferences")}
    # The finalizer keeps it from the garbage collector, which knows that its owner is elsewhere.
    metadata["finalizers"] = ["example.com/hold"]
    spec = {"schedulerName": "paceline", "containers": [{"name": "trainer", "image": "image"}]}
    stranger.create("pods", {"metadata": metadata, "spec": spec | {"nodeName": "elsewhere"}})
    try:
        stranger.delete(f"pods/{copied['name']}", gracePeriodSeconds="0")
        for pod in pods:
            space.exit(pod, 0)
        space.condition("Succeeded")
    finally:
        stranger.patch(f"pods/{copied['name']}", {"metadata": {"finalizers": None}})


def test_an_mpi_job_has_a_key_of_its_own_and_admits_only_its_own_pods(space):
    for name in ("one", "two"):
        space.apply(name, launcher="mpi")
        space.condition("Created", name=name)
    keys = {secret["data"]["key"] for secret in space.api.items("secrets")}
    assert len(keys) == 2 and not any(key in str(space.api.items("pods")) for key in keys)
    policy = space.api.items("networkpolicies", labelSelector="paceline.dev/job=one")[0]["spec"]
    everything, metrics = policy["ingress"]
    assert everything == {"from": [{"podSelector": policy["podSelector"]}]}
    assert [port["port"] for port in metrics["ports"]] == ["paceline"]


def test_a_watch_that_has_died_is_noticed_and_the_jobs_are_still_found(plane, space, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    uid = space.apply(runPolicy={"suspend": True})["metadata"]["uid"]
    space.condition("Suspended")

    async def with_no_watch():
        async with connect("test") as kube:
            watched = {}
            jobs = JobCache(kube, watched, lambda job: None)
            await jobs.resync()
            assert jobs.get(uid) and jobs.fresh
            await jobs.resync()
            assert not jobs.fresh
            watched[uid] = int(space.job()["metadata"]["resourceVersion"])
            await jobs.resync()
            assert jobs.fresh
            space.api.delete("trainingjobs/job")
            await jobs.resync()
            assert jobs.get(uid) is None

    asyncio.run(with_no_watch())
