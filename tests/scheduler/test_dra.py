"""Claims as counted resources: what a real kube-scheduler cannot be made to show in a moment."""

import random

import pytest

from paceline_core.contract import gang
from paceline_scheduler.model.dra.supply import gpus_by_node
from tests.scheduler.cluster import GPU, Cluster, pod, worker

DRIVER = "gpu.nvidia.com"
LARGE = f"device.attributes['{DRIVER}'].productName == 'H100'"


class DraCluster(Cluster):
    def __init__(self, **class_spec):
        super().__init__()
        self.watches = self.state.devices
        for mirror in self.watches.mirrors:
            mirror.loaded.set()
        self.store(self.watches.classes, "gpu", spec=class_spec)

    def store(self, mirror, name, **body):
        self.put(mirror, {"metadata": {"name": name, "uid": name, "namespace": "n"}, **body})

    def offer(self, node, *models, generation=1, slices=1, **more):
        self.node(node, gpus=0)
        devices = [
            {"name": f"gpu-{index}", "attributes": {"productName": {"string": model}}, **more}
            for index, model in enumerate(models)
        ]
        pool = {"name": node, "generation": generation, "resourceSliceCount": slices}
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices}
        self.store(self.watches.slices, f"{node}-{generation}", spec=spec)

    def claim(self, name, *expressions, status=None, **exactly):
        selectors = [{"cel": {"expression": each}} for each in expressions]
        request = {"exactly": {"deviceClassName": "gpu", "selectors": selectors, **exactly}}
        spec = {"devices": {"requests": [request]}}
        self.store(self.watches.claims, name, spec=spec, status=status or {})
        return {
            "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
            "requests": {"cpu": "1m"},
        }

    def claiming(self, name, size, *expressions, priority=0, **exactly):
        for index in range(size):
            options = self.claim(f"{name}-{index}", *expressions, **exactly)
            self.add(worker(name, index, size, priority=priority, **options))


def allocation(node, *users, **more):
    result = {"driver": DRIVER, "pool": node, "device": "gpu-0", **more}
    reserved = [{"uid": uid} for uid in users]
    return {"allocation": {"devices": {"results": [result]}}, "reservedFor": reserved}


@pytest.mark.parametrize("seed", range(20))
def test_no_node_is_promised_more_devices_than_it_has_however_they_are_asked_for(seed):
    chance, cluster = random.Random(seed), DraCluster(extendedResourceName=GPU)
    nodes = {f"n{i}": [chance.choice(["H100", "T4"])] * chance.randint(1, 4) for i in range(4)}
    for name, models in nodes.items():
        cluster.offer(name, *models)
    kinds = {f"g{index}": chance.choice(["any", "large", "extended"]) for index in range(10)}
    for name, kind in kinds.items():
        if kind == "extended":
            cluster.gang(name, chance.randint(1, 2))
        else:
            cluster.claiming(name, chance.randint(1, 2), *[LARGE] * (kind == "large"))
        if chance.random() < 0.3:
            cluster.cycle()
    cluster.cycle()
    planned = [(kind, n) for name, kind in kinds.items() for n in cluster.planned(name) if n]
    assert planned and all(nodes[node][0] == "H100" for kind, node in planned if kind == "large")
    assert all(sum(node == name for _, node in planned) <= len(nodes[name]) for name in nodes)


def test_only_a_pools_newest_generation_counts_and_only_once_it_is_whole():
    cluster = DraCluster()
    cluster.offer("a", "T4", "T4")
    cluster.offer("a", "T4", "T4", generation=2, slices=2)
    cluster.claiming("g", 2)
    cluster.cycle()
    assert "0 of 2 workers fit" in cluster.message("g")
    cluster.offer("a", "T4", "T4", generation=3)
    cluster.cycle()
    assert cluster.planned("g") == ["a", "a"]


@pytest.mark.parametrize(
    ("status", "free"),
    [(allocation("a"), False), (allocation("a", adminAccess=True), True)],
)
def test_a_device_is_taken_by_any_allocation_but_an_administrators(status, free):
    cluster = DraCluster()
    cluster.offer("a", "T4")
    cluster.claim("other", status=status)
    cluster.claiming("g", 1)
    cluster.cycle()
    assert cluster.planned("g") == ["a" if free else None]


@pytest.mark.parametrize(("named", "modelled"), [("cores", False), ("productName", True)])
def test_a_selector_that_names_a_list_is_not_modelled(named, modelled):
    cluster = DraCluster()
    attributes = {"productName": {"string": "T4"}, "cores": {"ints": [0, 1]}}
    cluster.offer("a", "T4", attributes=attributes)
    cluster.claiming("g", 1, f"device.attributes['{DRIVER}'].{named} != ''")
    cluster.cycle()
    assert cluster.planned("g") == ["a"]
    assert ("Not modelled" not in cluster.note("g-0", gang.PLACEMENT)) == modelled


def test_a_gpu_that_is_also_published_for_passthrough_is_listed_once():
    cluster = DraCluster()
    for kind in ("gpu", "vfio"):
        device = {"name": kind, "attributes": {"type": {"string": kind}}}
        pool = {"name": "a", "generation": 1, "resourceSliceCount": 2}
        spec = {"driver": DRIVER, "nodeName": "a", "pool": pool, "devices": [device]}
        cluster.store(cluster.watches.slices, kind, spec=spec)
    assert [gpu.count for gpu in gpus_by_node(cluster.watches.slices.records.values())["a"]] == [1]


def test_a_tainted_device_is_not_offered():
    cluster = DraCluster()
    cluster.offer("a", "H100", taints=[{"effect": "NoSchedule"}])
    cluster.offer("b", "T4")
    cluster.claiming("g", 1)
    cluster.cycle()
    assert cluster.planned("g") == ["b"]


@pytest.mark.parametrize(("exactly", "evicted"), [({}, ["low"]), ({"allocationMode": "All"}, [])])
def test_a_claim_that_is_not_modelled_evicts_nothing(exactly, evicted):
    cluster = DraCluster()
    cluster.offer("a", "T4")
    cluster.add(pod("low", nodeName="a", **cluster.claim("low", status=allocation("a", "low"))))
    cluster.claiming("g", 1, priority=9, **exactly)
    cluster.cycle()
    assert cluster.evicted == evicted
    assert ("allocationMode All" in cluster.message("g")) == bool(exactly)


def test_a_cluster_without_this_api_still_starts_the_gang_and_says_so():
    cluster = DraCluster()
    cluster.watches.claims.absent = True
    cluster.node("a")
    cluster.gang("g", 1, resourceClaims=[{"name": "gpu", "resourceClaimName": "old"}])
    cluster.cycle()
    assert "has no resource.k8s.io/v1" in cluster.note("g-0", gang.PLACEMENT)


@pytest.mark.parametrize(
    ("rule", "planned"),
    [
        ({"deviceSelector": {"pool": "a"}}, "b"),
        ({"deviceSelector": {}}, None),
        ({"deviceSelector": {"driver": "other", "pool": "a"}}, "a"),
        ({"deviceSelector": {}, "taint": {"key": "k", "effect": "None"}}, "a"),
        ({}, "a"),
    ],
)
def test_a_device_that_a_rule_taints_is_not_booked(rule, planned):
    cluster = DraCluster()
    cluster.offer("a", "H100")
    cluster.offer("b", "T4")
    spec = {"taint": {"key": "k", "effect": "NoSchedule"}} | rule
    cluster.store(cluster.watches.rules, "rule", spec=spec)
    cluster.claiming("job", 1)
    cluster.cycle()
    assert cluster.planned("job") == [planned]
