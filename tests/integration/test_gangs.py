"""The scheduler with a real kube-scheduler in front of it."""

import json
import time
import urllib.error
import urllib.request

import pytest

from lab.api import Api
from paceline_core.contract.worker import Outcome, RankSummary, Summary
from paceline_core.times import format_time
from tests.integration.space import ONE_GPU, SCHEDULER_FLAGS, nodes_of
from tests.support import eventually

ZONE = "topology.kubernetes.io/zone"
A100 = "NVIDIA-A100-SXM4-80GB"


def pod_spec(space, **more):
    container = {"name": "trainer", "image": "image", **ONE_GPU}
    return {
        "schedulerName": "paceline",
        "nodeSelector": {"pool": space.name},
        "containers": [container],
        **more,
    }


def member(space, index, size, notes=None, *, gated=True, **spec):
    labels = {
        "paceline.dev/gang": "gang",
        "paceline.dev/index": str(index),
        "paceline.dev/job": "job",
    }
    notes = {"paceline.dev/gang-size": str(size), **(notes or {})}
    spec = {"schedulingGates": [{"name": "paceline.dev/gang"}] if gated else []} | spec
    metadata = {"name": f"member-{index}", "labels": labels, "annotations": notes}
    return space.api.create("pods", {"metadata": metadata, "spec": pod_spec(space, **spec)})


def bound(space, count):
    def probe():
        pods = [pod for pod in space.api.items("pods") if pod["spec"].get("nodeName")]
        return len(pods) == count and pods

    return eventually(probe)


def waiting(space, saying):
    def probe():
        notes = [pod["metadata"]["annotations"] for pod in space.api.items("pods")]
        return any(saying in each.get("paceline.dev/waiting", "") for each in notes)

    eventually(probe)


def test_a_gang_that_does_not_fit_binds_no_pod_and_starts_when_it_does(space):
    space.node("a", gpus=2)
    space.apply(workers=3)
    space.condition("Scheduled", "False", saying="2 of 3 workers fit")
    assert all(
        pod["spec"]["schedulingGates"] and "nodeName" not in pod["spec"] for pod in space.pods()
    )
    space.node("b")
    space.bound(3)


def test_without_prometheus_labels_choose_the_faster_gpus_and_the_reason_is_given(space):
    space.node("old", gpus=2)
    new = space.node("new", gpus=2, model=A100)
    space.apply()
    pods = space.bound(2)
    assert nodes_of(pods) == [new, new]
    assert "Runner-up" in space.condition("Scheduled", saying=f"2 on {new}")["message"]
    assert (
        pods[0]["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"]
        == "false"
    )


def test_a_job_starts_smaller_and_its_spares_do_not_count(space):
    space.node("a", gpus=2)
    space.apply(workers=4, minWorkers=2)
    pods = space.running(2)
    assert {pod["metadata"]["annotations"]["paceline.dev/world-size"] for pod in pods} == {"2"}
    for pod in pods:
        space.exit(pod, 0)
    space.condition("Succeeded")
    eventually(lambda: len(space.pods()) == 2)


def create(plane, kind, name, api="v1", labels=None, **body):
    manifest = {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": labels}}
    plane.kubectl("create", "-f", "-", stdin=json.dumps(manifest | body))


def add_claim(space, plane, labels=None, **volume):
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": space.name}
    volume |= {**size, "capacity": {"storage": "1Gi"}}
    create(plane, "PersistentVolume", space.name, labels=labels, spec=volume)
    claim = {**size, "resources": {"requests": {"storage": "1Gi"}}}
    space.api.create("persistentvolumeclaims", {"metadata": {"name": "data"}, "spec": claim})
    eventually(lambda: space.api.get("persistentvolumeclaims/data")["status"]["phase"] == "Bound")


def pin_claim(space, plane, node):
    """By a zone label on the volume, which only kube-scheduler reads."""
    for each in space.api.items("nodes", labelSelector=f"pool={space.name}"):
        name = each["metadata"]["name"]
        space.api.patch(f"nodes/{name}", {"metadata": {"labels": {ZONE: name}}})
    add_claim(space, plane, {ZONE: node}, hostPath={"path": "/data"})


def test_a_node_that_kube_scheduler_rules_out_is_swapped(plane, space):
    planned, only = space.node("a"), space.node("b")
    pin_claim(space, plane, only)
    space.apply(workers=1, checkpoint={"claimName": "data"})
    (pod,) = space.bound(1)
    assert pod["metadata"]["annotations"]["paceline.dev/planned-node"] == planned
    assert pod["spec"]["nodeName"] == only


def test_half_a_gang_gives_its_gpus_back(plane, space):
    space.node("a")
    pin_claim(space, plane, space.node("b"))
    space.apply(checkpoint={"claimName": "data"})
    half = space.bound(1)
    space.condition("Scheduled", "False", saying="volume zone")
    space.finish_deleting(half)
    space.condition("Scheduled", "False", saying="could not bind")
    assert "failures" not in space.job()["status"]


def test_a_higher_priority_evicts_a_whole_gang_unless_a_budget_forbids(space):
    space.api.create("priorityclasses", {"metadata": {"name": space.name}, "value": 100})
    space.node("a", gpus=3)
    space.apply("lesser")
    lesser = space.running(2, "lesser")
    budget = {"minAvailable": 2, "selector": {"matchLabels": {"paceline.dev/job": "lesser"}}}
    space.api.create("poddisruptionbudgets", {"metadata": {"name": "keep"}, "spec": budget})
    space.apply("urgent", pod={"priorityClassName": space.name})
    space.condition("Scheduled", "False", name="urgent", saying="Room is reserved")
    space.api.delete("poddisruptionbudgets/keep")
    space.condition("Restarting", name="lesser", saying="higher priority")
    space.finish_deleting(lesser)
    space.bound(2, "urgent")
    space.condition("Scheduled", "False", name="lesser", saying="1 of 2 workers fit")
    assert "failures" not in space.job("lesser")["status"]


def urgent(space):
    space.api.create("priorityclasses", {"metadata": {"name": space.name}, "value": 100})
    return {"priorityClassName": space.name}


def test_only_the_gang_beside_an_urgent_jobs_volume_is_evicted(plane, space):
    nodes = {}
    for name in "ab":
        nodes[name] = space.node(name)
        space.apply(name, workers=1)
        lesser = space.running(1, name)
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [nodes["b"]]}
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
    add_claim(space, plane, local={"path": "/data"}, nodeAffinity=affinity)
    space.apply(workers=1, pod=urgent(space), checkpoint={"claimName": "data"})
    space.finish_deleting(lesser)
    assert nodes_of(space.bound(1)) == [nodes["b"]]
    assert "deletionTimestamp" not in space.pods("a", 0)[0]["metadata"]


def test_an_urgent_job_preempts_an_ordinary_pod(space):
    space.node("a")
    other = pod_spec(space, schedulerName="default-scheduler")
    space.api.create("pods", {"metadata": {"name": "other"}, "spec": other})
    filler = bound(space, 1)
    space.apply(workers=1, pod=urgent(space))
    space.finish_deleting(filler)
    space.bound(1)


@pytest.fixture
def may_patch_nodes(plane):
    name = "paceline-hold-nodes"
    plane.kubectl("create", "clusterrole", name, "--verb=patch", "--resource=nodes")
    account = "--serviceaccount=paceline:paceline-scheduler"
    plane.kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", account)
    yield
    plane.kubectl("delete", "clusterrolebinding,clusterrole", name)


def test_preempted_room_is_held_against_the_victims_replacement(space, may_patch_nodes):
    def taints():
        return [each["key"] for each in space.api.get(f"nodes/{node}")["spec"].get("taints", ())]

    node = space.node("a")
    own = {"key": "own", "effect": "PreferNoSchedule"}
    space.api.patch(f"nodes/{node}", {"spec": {"taints": [own]}})
    other = pod_spec(space, schedulerName="default-scheduler")
    space.api.create("pods", {"metadata": {"name": "other"}, "spec": other})
    filler = bound(space, 1)
    space.api.create("pods", {"metadata": {"name": "replacement"}, "spec": other})
    space.apply(workers=1, pod=urgent(space))
    eventually(lambda: "paceline.dev/preempting" in taints())
    space.finish_deleting(filler)
    space.bound(1)
    eventually(lambda: taints() == ["own"])
    assert "nodeName" not in space.api.get("pods/replacement")["spec"]


def test_each_role_binds_by_its_own_size_and_rules(space):
    small, large = space.node("small", role="chief"), space.node("large", gpus=2, model=A100)
    member(space, 0, 3, nodeSelector={"pool": space.name, "role": "chief"})
    for index in (1, 2):
        member(space, index, 3, nodeSelector={"kubernetes.io/hostname": large})
    assert [pod["spec"]["nodeName"] for pod in bound(space, 3)] == [small, large, large]


def test_a_gang_is_spread_as_kube_scheduler_demands(space):
    nodes = [space.node(name, gpus=4, **{ZONE: name}) for name in "ab"]
    own = {"matchLabels": {"paceline.dev/job": "job"}}
    spread = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    space.apply(workers=4, pod={"topologySpreadConstraints": [spread | {"labelSelector": own}]})
    pods = space.bound(4)
    planned = [pod["metadata"]["annotations"]["paceline.dev/planned-node"] for pod in pods]
    assert nodes_of(pods) == sorted(planned) == sorted(nodes * 2)


def test_an_indexed_job_forms_a_gang_through_the_labels(space):
    space.node("a", gpus=2)
    metadata = {
        "labels": {"paceline.dev/gang": "indexed"},
        "annotations": {"paceline.dev/gang-size": "3"},
    }
    spec = pod_spec(space, restartPolicy="Never", schedulingGates=[{"name": "paceline.dev/gang"}])
    job = {"completionMode": "Indexed", "completions": 3, "parallelism": 3}
    job["template"] = {"metadata": metadata, "spec": spec}
    space.api.create("jobs", {"metadata": {"name": "indexed"}, "spec": job})
    waiting(space, "2 of 3 workers fit")
    space.node("b")
    bound(space, 3)


def test_a_single_pod_is_scored_towards_the_faster_node(space):
    for name in "abc":
        space.node(name, gpus=8)
    fast = space.node("fast", model=A100)
    space.api.create("pods", {"metadata": {"name": "single"}, "spec": pod_spec(space)})
    assert nodes_of(bound(space, 1)) == [fast]


def plan_for(node, world_size):
    notes = {"planned-node": node, "planned-at": format_time(time.time()), "world-size": world_size}
    return {f"paceline.dev/{key}": str(value) for key, value in notes.items()}


def test_a_gang_released_in_part_is_completed(space):
    """As a leader that died in mid-gang leaves it."""
    node = space.node("a", gpus=2)
    member(space, 0, 2, plan_for(node, 2), gated=False)
    member(space, 1, 2)
    assert nodes_of(bound(space, 2)) == [node, node]


def test_planned_room_that_the_default_scheduler_took_is_replaced(space):
    taken = space.node("a")
    other = pod_spec(space, schedulerName="default-scheduler")
    space.api.create("pods", {"metadata": {"name": "other"}, "spec": other})
    bound(space, 1)
    free = space.node("b")
    member(space, 0, 1, plan_for(taken, 1), gated=False)
    assert nodes_of(bound(space, 2)) == [taken, free]


def test_a_gang_waits_for_another_gate_and_says_so(space):
    space.node("a")
    gates = [{"name": "example.com/approval"}, {"name": "paceline.dev/gang"}]
    member(space, 0, 1, schedulingGates=gates)
    waiting(space, "example.com/approval")
    space.api.patch("pods/member-0", {"spec": {"schedulingGates": gates[1:]}})
    bound(space, 1)


def test_a_wrong_annotation_is_named_and_stops_no_other_gang(space):
    space.node("a")
    member(space, 0, "many")
    space.apply("other", workers=1)
    space.bound(1, "other")
    waiting(space, "paceline.dev/gang-size is wrong")


def test_for_autoscalers_a_gang_shows_as_unschedulable_and_is_still_held_back(services, space):
    services.stop("scheduler")
    services.start("scheduler", "--autoscaling")
    try:
        space.node("a")
        space.apply()

        def unschedulable():
            states = [pod["status"]["conditions"][0]["reason"] for pod in space.pods()]
            return states == ["Unschedulable"] * 2

        eventually(unschedulable)
        assert not any("nodeName" in pod["spec"] for pod in space.pods())
        space.node("b")
        space.bound(2)
    finally:
        services.stop("scheduler")
        services.start("scheduler", *SCHEDULER_FLAGS)


def test_what_a_run_showed_survives_a_restart_and_decides_the_next(plane, services, space):
    t4, a100 = space.node("old"), space.node("new", model=A100)
    options = {"workers": 1, "workload": {"name": "model"}, "runPolicy": {"backoffLimit": 0}}
    space.apply("first", **options)
    (pod,) = space.running(1, "first")
    assert pod["spec"]["nodeName"] == a100
    summary = Summary(
        outcome=Outcome.FAILED,
        out_of_memory=True,
        step=50,
        step_seconds=0.5,
        global_batch=100,
        ranks=(RankSummary(0, 1, 200),),
    )
    space.exit(pod, 1, summary.encode())

    def stored():
        maps = Api(plane, "paceline").items("configmaps")
        return any(space.name in json.dumps(each.get("data")) for each in maps)

    eventually(stored)
    services.stop("scheduler")
    services.start("scheduler", *SCHEDULER_FLAGS)
    space.apply("second", **options)
    assert nodes_of(space.bound(1, "second")) == [t4]
    # 0.5 s on an A100, which is rated six times a T4.
    space.condition("Scheduled", name="second", saying="3 s per step")


@pytest.mark.parametrize("body", [b"", b"[]", b'{"Pod": {}}', b'{"Pod": {}, "NodeNames": null}'])
def test_the_extender_refuses_a_malformed_request(services, body):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(
            f"http://127.0.0.1:{services.extender_port}/filter", body, timeout=10
        )
    assert refusal.value.code == 400
