"""Whom an urgent gang evicts, and when it must evict nobody."""

import pytest

from paceline_core.contract import gang
from paceline_core.kube import ApiError
from tests.scheduler.cluster import GPU, HOSTNAME, ZONE, Cluster, pod, required, spread

OWN = {gang.GANG: "urgent"}
DATA = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]


@pytest.fixture
def cluster():
    """Two zones with one full node each."""
    cluster = Cluster()
    for name in "ab":
        cluster.node(name, gpus=2, **{ZONE: name})
        cluster.gang(f"on-{name}", 2, on=name)
    return cluster


def evicted_for(cluster, size=1, **options):
    cluster.gang("urgent", size, **{"priority": 100} | options)
    cluster.cycle()
    return sorted({name.rpartition("-")[0] or name for name in cluster.evicted})


def store(cluster, *, volume=None, storage_class=None, modes=()):
    def put(mirror, name, **body):
        cluster.put(mirror, {"metadata": {"name": name, "uid": name, "namespace": "n"}, **body})

    state = cluster.state
    for mirror in state.optional_mirrors:
        mirror.loaded.set()
    spec = {"storageClassName": "class", "volumeName": "volume", "accessModes": modes}
    put(state.claims, "data", spec=spec, status={"phase": "Pending" if volume is None else "Bound"})
    if volume is not None:
        put(state.volumes, "volume", spec=volume)
    if storage_class:
        put(
            state.storage_classes,
            "class",
            volumeBindingMode="WaitForFirstConsumer",
            **storage_class,
        )


def in_zone(zone):
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}
    return {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}


@pytest.mark.parametrize(
    ("size", "options", "saying"),
    [
        (1, {"affinity": required("podAffinity", HOSTNAME, app="absent")}, "its pod affinity asks"),
        (3, {"affinity": required("podAffinity", ZONE, **OWN)}, "do not fit together"),
        (3, {"affinity": required("podAntiAffinity", ZONE, **OWN)}, "do not fit together"),
        (1, {"topologySpreadConstraints": spread("rack", **OWN)}, "without the label rack"),
        (3, {"topologySpreadConstraints": spread(ZONE, domains=3, **OWN)}, "do not fit together"),
        (1, {"volumes": DATA}, "only kube-scheduler can check the volume claim data"),
    ],
)
def test_nothing_is_evicted_for_a_gang_that_could_not_then_bind(cluster, size, options, saying):
    assert not evicted_for(cluster, size, **options)
    assert saying in cluster.message("urgent")


@pytest.mark.parametrize("zone", "ab")
def test_the_victim_is_beside_the_pod_that_the_gang_must_be_near(cluster, zone):
    cluster.add(pod("cache", nodeName=zone, labels={"app": "cache"}, requests={"cpu": "1"}))
    near = required("podAffinity", HOSTNAME, app="cache")
    assert evicted_for(cluster, affinity=near) == [f"on-{zone}"]
    cluster.remove(*cluster.evicted)
    cluster.cycle()
    assert cluster.planned("urgent") == [zone]


def test_a_spread_gang_evicts_in_every_zone_that_it_needs(cluster):
    everywhere = spread(ZONE, **OWN)
    assert evicted_for(cluster, 2, topologySpreadConstraints=everywhere) == ["on-a", "on-b"]


ONLY_B = [{"matchLabelExpressions": [{"key": ZONE, "values": ["b"]}]}]


@pytest.mark.parametrize(
    ("storage", "victims"),
    [
        ({"volume": in_zone("a")}, ["on-a"]),
        ({"volume": in_zone("b")}, ["on-b"]),
        ({"volume": in_zone("gone")}, []),
        ({"volume": {}, "modes": ["ReadWriteOncePod"]}, []),
        ({"storage_class": {"provisioner": "disks", "allowedTopologies": ONLY_B}}, ["on-b"]),
        ({"storage_class": {"provisioner": "kubernetes.io/no-provisioner"}}, []),
        ({}, []),
    ],
)
def test_the_victim_is_within_reach_of_the_gangs_volume(cluster, storage, victims):
    store(cluster, **storage)
    assert evicted_for(cluster, volumes=DATA) == victims
    assert cluster.message("urgent")


def test_a_gang_starts_once_its_claim_is_bound(cluster):
    cluster.remove("on-a-0", "on-b-0")
    store(cluster)
    evicted_for(cluster, volumes=DATA)
    assert cluster.message("urgent") == "the volume claim data is not bound to a volume yet"
    store(cluster, volume=in_zone("b"))
    cluster.cycle()
    assert cluster.planned("urgent") == ["b"]


def with_fillers(*priorities):
    cluster = Cluster()
    cluster.node("a", gpus=len(priorities))
    for index, priority in enumerate(priorities):
        cluster.add(
            pod(f"filler{index}", nodeName="a", priority=priority, labels={"app": "filler"})
        )
    return cluster


@pytest.mark.parametrize(
    ("size", "options", "victims"),
    [
        (1, {}, ["filler1"]),
        (2, {}, ["filler0", "filler1"]),
        (3, {}, []),
        (1, {"priority": 1}, []),
        (1, {"preemptionPolicy": "Never"}, []),
    ],
)
def test_the_lowest_ordinary_pods_go_if_the_whole_gang_then_fits(size, options, victims):
    cluster = with_fillers(5, 1, 100)
    assert evicted_for(cluster, size, **options) == victims
    cluster.cycle()
    cluster.remove(*cluster.evicted)
    cluster.cycle()
    assert cluster.planned("urgent") == ["a" if victims else None] * size


@pytest.mark.parametrize(("allowed", "victims"), [(1, []), (2, ["filler0", "filler1"])])
def test_a_budget_must_allow_all_the_victims_that_it_covers(allowed, victims):
    cluster = with_fillers(0, 0)
    budget = {"metadata": {"uid": "b", "namespace": "n"}, "status": {"disruptionsAllowed": allowed}}
    cluster.put(
        cluster.state.budgets, budget | {"spec": {"selector": {"matchLabels": {"app": "filler"}}}}
    )
    assert evicted_for(cluster, 2) == victims


def test_a_daemon_sets_pod_stays():
    cluster = with_fillers(0)
    cluster.pods["filler0"]["metadata"]["ownerReferences"] = [{"kind": "DaemonSet"}]
    cluster.add(cluster.pods["filler0"])
    assert not evicted_for(cluster)


def test_pacelines_own_pods_stay():
    cluster = Cluster()
    cluster.node("a")
    cluster.add(pod("prometheus", namespace="paceline", nodeName="a"))
    assert not evicted_for(cluster)


@pytest.mark.parametrize(("priority", "victim"), [(0, "on-a"), (-1, "filler")])
def test_a_gang_goes_before_a_pod_of_its_own_priority(cluster, priority, victim):
    cluster.remove("on-b-0", "on-b-1")
    cluster.add(pod("filler", nodeName="b", priority=priority, requests={GPU: "2"}))
    assert evicted_for(cluster) == [victim]


def test_gangs_and_ordinary_pods_make_room_together(cluster):
    cluster.remove("on-a-1")
    cluster.add(pod("filler", nodeName="a"))
    on_a = {"requests": {GPU: "2"}, "nodeSelector": {HOSTNAME: "a"}}
    assert evicted_for(cluster, **on_a) == ["filler", "on-a"]


def test_a_gang_whose_room_was_taken_does_not_preempt_again_at_once():
    cluster = with_fillers(0)
    assert evicted_for(cluster) == ["filler0"]
    cluster.remove("filler0")
    cluster.add(pod("replacement", nodeName="a"))
    cluster.cycle()
    assert cluster.evicted == ["filler0"]


def cover(cluster, allowed):
    budget = {"metadata": {"uid": "b", "namespace": "n"}, "status": {"disruptionsAllowed": allowed}}
    cluster.put(cluster.state.budgets, budget | {"spec": {"selector": {}}})


@pytest.mark.parametrize(("allowed", "victims"), [(3, []), (4, ["on-a", "on-b"])])
def test_one_budget_over_two_gangs_must_allow_both(cluster, allowed, victims):
    cover(cluster, allowed)
    assert evicted_for(cluster, 4) == victims


def test_two_waiting_gangs_do_not_each_spend_the_same_budget(cluster):
    cover(cluster, 2)
    cluster.gang("first", 2, priority=200)
    assert len(evicted_for(cluster, 2)) == 1


def test_a_refused_eviction_leaves_no_mark(cluster):
    async def refuse(path, body):
        asked.append(path)
        raise ApiError(429, "Cannot evict pod as it would violate the pod's disruption budget.")

    asked, cluster.create = [], refuse
    evicted_for(cluster)
    assert asked and not any(cluster.note(name, gang.EVICTED) for name in cluster.pods)
