import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_core.contract import gang
from paceline_scheduler.cluster import objects
from paceline_scheduler.model import rules
from paceline_scheduler.model.resources import pod_requests


def wants(cpu, **more):
    return {"name": f"c{cpu}", "resources": {"requests": {"cpu": cpu}}, **more}


SIDECAR = {"restartPolicy": "Always"}


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        ({"containers": [wants("1"), wants("250m")]}, 1250),
        ({"containers": [wants("1")], "initContainers": [wants("3"), wants("2")]}, 3000),
        ({"containers": [wants("1")], "initContainers": [wants("2", **SIDECAR)]}, 3000),
        ({"containers": [wants("1")], "initContainers": [wants("2", **SIDECAR), wants("4")]}, 6000),
        ({"containers": [wants("1")], "initContainers": [wants("4"), wants("2", **SIDECAR)]}, 4000),
        ({"containers": [wants("1")], "overhead": {"cpu": "100m"}}, 1100),
        ({"containers": [wants("1")], "resources": {"requests": {"cpu": "5"}}}, 5000),
        ({"containers": [wants("0.0001")]}, 1),
    ],
)
def test_a_pod_books_what_kube_scheduler_books(spec, millicores):
    assert pod_requests({"spec": spec}) == {"cpu": millicores, "pods": 1}


def test_a_resize_holds_the_larger_size_and_a_host_port_is_booked():
    container = wants("1", ports=[{"containerPort": 1, "hostPort": 80}])
    status = {"containerStatuses": [wants("3", name="c1")]}
    booked = pod_requests({"spec": {"containers": [container]}, "status": status})
    assert booked == {"cpu": 3000, "pods": 1, "host port 80/TCP": 1}


def affinity(*terms):
    return {"affinity": {"nodeAffinity": {rules.REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


TAINT = {"taints": [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]}


@pytest.mark.parametrize(
    ("pod", "node", "usable"),
    [
        ({"nodeSelector": {"size": "8"}}, {}, True),
        ({"nodeSelector": {"size": "4"}}, {}, False),
        (affinity(term("size", "Lt", "8"), term("size", "Gt", "7")), {}, True),
        (affinity(term("absent", "NotIn", "x")), {}, True),
        (affinity(term("absent", "Gt", "1")), {}, False),
        (affinity(term("size", "DoesNotExist")), {}, False),
        (affinity({}), {}, False),
        ({"affinity": {"nodeAffinity": rules.narrowed_to(["other", "node"])}}, {}, True),
        ({"affinity": {"nodeAffinity": rules.narrowed_to(["other"])}}, {}, False),
        ({}, {"unschedulable": True}, False),
        ({}, TAINT, False),
        ({}, {"taints": [{"key": "k", "effect": "PreferNoSchedule"}]}, True),
        ({"tolerations": [{"key": "gpu", "value": "yes"}]}, TAINT, True),
        ({"tolerations": [{"key": "gpu", "value": "no"}]}, TAINT, False),
        ({"tolerations": [{"operator": "Exists"}]}, TAINT, True),
        ({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, TAINT, False),
    ],
)
def test_only_nodes_that_the_pod_can_use_are_planned(pod, node, usable):
    record = objects.read_node(
        {"metadata": {"name": "node", "labels": {"size": "8"}}, "spec": node}
    )
    objection = rules.read_node_rules(pod).objection(record.name, record.labels, record.taints)
    assert (objection == "") == usable


KEYS = [gang.SIZE, gang.MIN_SIZE, gang.GRADIENT_SIZE, gang.STEP_SECONDS, gang.QUEUED_AT]
KEYS += [gang.MIN_DEVICE_MEMORY, gang.MIX_DEVICES, gang.STEPS_LEFT, gang.SERVICE_SECONDS]
KEYS += [gang.STATE_SIZE]
VALUES = st.text(max_size=8) | st.sampled_from(
    ["nan", "inf", "-1", "0", "1e99", "9" * 5000, "0001-01-01"]
)


@given(st.sampled_from(KEYS), VALUES)
def test_any_annotation_is_read_or_named(key, value):
    annotations = objects.read_annotations({gang.SIZE: "2", key: value})
    assert key in annotations.mistake or (
        not annotations.mistake and 1 <= annotations.min_size <= annotations.size
    )


@pytest.mark.parametrize(
    ("operator", "value", "covered"),
    [("Gt", "951", True), ("Gt", "950", False), ("Lt", "9", True), ("Lt", "low", False)],
)
def test_a_toleration_may_compare_numbers(operator, value, covered):
    spec = {"tolerations": [{"key": "sla", "operator": operator, "value": "950"}]}
    taints = (rules.Taint("sla", value, "NoSchedule"),)
    assert (rules.read_node_rules(spec).objection("a", {}, taints) == "") == covered


@pytest.mark.parametrize(
    ("labels", "allowed"),
    [
        ({}, True),
        ({"nvidia.com/gpu.memory": "23028"}, True),
        ({"nvidia.com/gpu.memory": "15360"}, False),
        ({"karpenter.k8s.aws/instance-gpu-memory": "81920"}, True),
        ({"karpenter.k8s.aws/instance-gpu-memory": "16384"}, False),
    ],
)
def test_an_autoscaler_is_told_which_gpus_are_too_small(labels, allowed):
    spec = {"affinity": {"nodeAffinity": rules.with_gpu_memory(22 * 2**30)}}
    assert (rules.read_node_rules(spec).objection("a", labels, ()) == "") == allowed
