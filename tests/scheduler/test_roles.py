"""Gangs whose pods differ, or whose rules reach beyond one node."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_core.contract import gang
from tests.scheduler.cluster import GPU, HOSTNAME, ZONE, Cluster, pod, required, spread, worker

OWN = {gang.GANG: "g"}


def planned(nodes, *roles, others=()):
    """Each role is its count of workers and their options."""
    cluster = Cluster()
    for name, options in nodes.items():
        cluster.node(name, **options)
    options = [each for count, each in roles for _ in range(count)]
    cluster.add(*others, *(worker("g", i, len(options), **each) for i, each in enumerate(options)))
    cluster.cycle()
    return cluster.planned("g") if not cluster.message("g") else cluster.message("g")


def test_each_role_goes_where_its_own_selector_says():
    roles = (1, {"nodeSelector": {HOSTNAME: "slow"}}), (2, {"nodeSelector": {HOSTNAME: "fast"}})
    assert planned({"slow": {}, "fast": {"gpus": 2}}, *roles) == ["slow", "fast", "fast"]
    message = planned({"slow": {}, "fast": {}}, *roles)
    assert "2 of 3 workers fit" in message and "like worker 1: 1 with room for 1" in message


def test_a_chief_without_gpus_takes_none():
    roles = (1, {"requests": {"cpu": "6"}}), (2, {"requests": {GPU: "1", "cpu": "4"}})
    assert planned({"cpu": {"gpus": 0}, "gpu": {"gpus": 2}}, *roles) == ["cpu", "gpu", "gpu"]


def test_a_small_pod_leaves_the_only_large_node_to_the_large_one():
    nodes = {"large": {"gpus": 4}, "small": {}}
    assert planned(nodes, (1, {}), (1, {"requests": {GPU: "4"}})) == ["small", "large"]


def test_roles_share_one_gpu_model():
    nodes = {"a100": {"gpus": 2, "model": "A100"}, "t4": {"gpus": 3}}
    assert planned(nodes, (1, {}), (1, {"requests": {GPU: "2"}})) == ["t4", "t4"]


def test_workers_follow_their_chief_to_where_all_have_room():
    nodes = {"a": {"gpus": 1}, "b": {"gpus": 2}, "c": {"gpus": 1}}
    chief = {"requests": {"cpu": "1"}, "labels": {"role": "chief"}}
    crew = {"affinity": required("podAffinity", HOSTNAME, role="chief")}
    assert planned(nodes, (1, chief), (2, crew)) == ["b"] * 3


ZONES = {"a1": {"gpus": 3, ZONE: "a"}, "b1": {"gpus": 2, ZONE: "b"}, "b2": {"gpus": 2, ZONE: "b"}}


@pytest.mark.parametrize(
    ("size", "options", "zones"),
    [
        (4, {"affinity": required("podAffinity", ZONE, **OWN)}, "bbbb"),
        (2, {"affinity": required("podAntiAffinity", ZONE, **OWN)}, "ab"),
        (4, {"topologySpreadConstraints": spread(ZONE, **OWN)}, "aabb"),
    ],
)
def test_a_gang_keeps_its_rules_about_itself(size, options, zones):
    assert sorted(node[0] for node in planned(ZONES, (size, options))) == list(zones)


def test_another_pods_anti_affinity_closes_its_zone():
    shy = pod("shy", nodeName="b1", affinity=required("podAntiAffinity", ZONE, **OWN))
    assert planned(ZONES, (2, {}), others=[shy]) == ["a1", "a1"]
    assert "2 barred by anti-affinity" in planned(ZONES, (4, {}), others=[shy])


@given(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from("xy")), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["", "x", "y"])), min_size=1, max_size=4),
)
def test_no_plan_overbooks_a_node_or_breaks_a_pods_selector(nodes, pods):
    nodes = {f"n{i}": {"gpus": gpus, "pool": pool} for i, (gpus, pool) in enumerate(nodes)}
    roles = [
        (1, {"requests": {GPU: str(gpus)}, "nodeSelector": {"pool": pool} if pool else {}})
        for gpus, pool in pods
    ]
    found, used = planned(nodes, *roles), Counter()
    if isinstance(found, str):
        assert "would not fit" in found
        return
    for name, (gpus, pool) in zip(found, pods, strict=True):
        used[name] += gpus
        assert pool in ("", nodes[name]["pool"]) and used[name] <= nodes[name]["gpus"]
