"""From a node's resources, labels and telemetry to its accelerators, and on to a placement."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_core.contract.device_profiles import KEY, DeviceProfile
from paceline_core.measurements import DeviceGroup, NodeMeasurement, Telemetry
from paceline_scheduler.cluster import objects
from paceline_scheduler.learning.reports import RunReport, learn
from paceline_scheduler.model.accelerators.catalogue import GIB, guess
from paceline_scheduler.model.accelerators.inventory import Inventory
from paceline_scheduler.model.accelerators.ratings import Ratings, rating
from paceline_scheduler.model.records import Node
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.gangs import place_gang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.profiles import survey
from paceline_scheduler.placement.search import place
from paceline_scheduler.queue import explain
from tests.scheduler.build import GPU, gang_of

AMD, MIG, SHARED = "amd.com/gpu", "nvidia.com/mig-1g.5gb", "nvidia.com/gpu.shared"
GKE, KARPENTER = "cloud.google.com/gke-", "karpenter.k8s.aws/instance-gpu-"
A100 = DeviceGroup(model="NVIDIA A100-SXM4-40GB", memory=40 * GIB, capability=8, link=300e9)
H100 = DeviceGroup(model="NVIDIA H100 80GB HBM3", memory=79.6 * GIB, capability=9)
T4 = DeviceGroup(model="Tesla T4", memory=15 * GIB, capability=7.5)
SLICED = replace(A100, memory=0, mig_instances=7, mig_memory=4.75 * GIB)


def under(prefix, **values):
    return {prefix + key.replace("_", "-"): str(value) for key, value in values.items()}


def gfd(product, **values):
    return under(f"{GPU}.", product=product, **values)


def read(offered, labels=None, *groups, lost=0, profiles=()):
    return Inventory(Ratings(profiles)).of(offered, labels or {}, Telemetry(groups, lost))


@pytest.mark.parametrize(
    ("resource", "labels", "name", "rated", "gibibytes"),
    [
        (GPU, gfd("NVIDIA-A10G", memory=23028), "NVIDIA A10G", 0.8, 22.5),
        (GPU, gfd("A100-MIG-1g.5gb", memory=4864), "A100 MIG 1g.5gb", 2.4 / 7, 4.75),
        (GPU, gfd("A100-MIG-1c.3g.20gb"), "A100 MIG 1c.3g.20gb", 2.4 / 7, 19.75),
        (GPU, gfd("NVIDIA-A30-MIG-2g.12gb"), "NVIDIA A30 MIG 2g.12gb", 0.6, 11.75),
        (MIG, gfd("A100", memory=40960), "A100 MIG 1g.5gb", 2.4 / 7, 4.75),
        (MIG, {}, "unknown GPU MIG 1g.5gb", None, 4.75),
        (GPU, gfd("Tesla-T4-SHARED", replicas=4), "Tesla T4 SHARED 4", 0.1, 15),
        (GPU, gfd("Tesla-T4-SHARED", count=1), "Tesla T4 SHARED 8", 0.05, 15),
        (GPU, gfd("T4", replicas=3, sharing_strategy="mps"), "T4 SHARED 3", 0.4 / 3, 5),
        (SHARED, gfd("Tesla-T4", replicas=4), "Tesla T4 SHARED 4", 0.1, 15),
        (GPU, gfd("A100-MIG-1g.5gb-SHARED", replicas=2), "A100 MIG 1g.5gb SHARED 2", 1.2 / 7, 4.75),
        (GPU, under(GKE, accelerator="nvidia-tesla-t4"), "Tesla T4", 0.4, 15),
        (GPU, under(GKE, accelerator="nvidia-a100-80gb"), "NVIDIA A100 SXM4 80GB", 2.4, 80),
        (GPU, under(GKE, accelerator="nvidia-rtx-pro-6000"), "NVIDIA RTX PRO 6000", 3.6, 95),
        (GPU, under(GKE, accelerator="nvidia-x1-288gb"), "NVIDIA X1 288GB", 13, 288),
        (
            GPU,
            under(GKE, accelerator="nvidia-l4", max_shared_clients_per_gpu=2),
            "NVIDIA L4 SHARED 2",
            0.35,
            22.5,
        ),
        (
            GPU,
            under(GKE, accelerator="nvidia-tesla-a100", gpu_partition_size="3g.20gb"),
            "NVIDIA A100 SXM4 40GB MIG 3g.20gb",
            2.4 * 3 / 7,
            19.75,
        ),
        (GPU, under(KARPENTER, name="a100", memory=81920, count=8), "A100", 2.4, 80),
        (GPU, under(KARPENTER, name="l4", memory=183105, count=8), "L4", 0.7, 22.4),
        (AMD, under(f"{AMD}.", product_name="AMD_MI300X_OAM"), "AMD MI300X OAM", 5.5, 192),
        (AMD, {f"beta.{AMD}.device-id.740f": "8"}, "AMD Instinct MI210", 1.4, 64),
        (AMD, under(f"{AMD}.", vram="16G"), "unknown GPU", 0.71, 16),
        ("amd.com/cpx_nps4", under(f"{AMD}.", product_name="MI300X"), "MI300X CPX", 5.5 / 8, 24),
    ],
)
def test_labels_alone_say_what_a_pod_gets(resource, labels, name, rated, gibibytes):
    (gpu,) = read({resource: 8, "cpu": 4000}, labels)
    assert (gpu.name, gpu.count) == (name, 8)
    assert gpu.memory / GIB == pytest.approx(gibibytes, rel=0.01)
    if rated:
        assert gpu.rating == pytest.approx(rated, rel=0.01)


def test_mig_instances_do_not_cut_down_the_whole_gpus_beside_them():
    whole, part = read({GPU: 3, MIG: 7}, {}, replace(A100, count=3), SLICED)
    assert (whole.count, whole.rating, whole.memory, whole.link) == (3, 2.4, 40 * GIB, 300e9)
    assert (part.count, part.rating, part.memory) == (7, pytest.approx(2.4 / 7), 4.75 * GIB)
    assert part.link < 300e9


@pytest.mark.parametrize(
    ("instances", "mebibytes", "profile"),
    [(7, 9728, "1g.10gb"), (4, 19968, "1g.20gb"), (3, 19968, "2g.20gb"), (2, 40192, "3g.40gb")],
)
def test_without_labels_the_agent_shows_mig_and_sharing(instances, mebibytes, profile):
    group = replace(A100, memory=80 * GIB, mig_instances=instances, mig_memory=mebibytes << 20)
    assert read({GPU: instances}, {}, group)[0].partition == f"MIG {profile}"
    assert read({GPU: instances}, {}, T4)[0].replicas == instances


def test_renamed_replicas_leave_the_other_gpus_whole():
    whole, shared = read({GPU: 1, SHARED: 4}, gfd("Tesla-T4", replicas=4), replace(T4, count=2))
    assert (whole.replicas, shared.replicas) == (1, 4)


def test_gpus_that_the_node_does_not_offer_are_listed_and_not_used():
    assert [(gpu.resource, gpu.model) for gpu in read({GPU: 0}, {}, T4)] == [("", "Tesla T4")]
    assert chosen(cluster(a=({GPU: 0}, {}, T4))) is None


def test_ratings_tell_similar_names_apart():
    names = ["Tesla T4", "L4", "A10", "V100", "NVIDIA H20", "L40S", "NVIDIA-A100-SXM4-80GB"]
    names += ["RTX PRO 6000 Blackwell", "H100 PCIe", "H100 80GB HBM3", "H200", "B300", "GB300"]
    ratings = [rating(name) for name in names]
    assert ratings == sorted(set(ratings))


@pytest.mark.parametrize(
    ("name", "capability", "gibibytes"),
    [("T4", 7.5, 15), ("A100", 8, 80), ("L40S", 8.9, 45), ("H100", 9, 80), ("B200", 10, 179)],
)
def test_the_guess_would_have_been_near_for_listed_models(name, capability, gibibytes):
    assert 1 / 1.5 < guess(capability, gibibytes * GIB) / rating(name) < 1.5


def cluster(profiles=(), lost=0, **nodes):
    """Each node is what it offers, its labels, and the groups that its agent sees."""
    records = [Node(name, {"pods": 9, **n[0]}, n[1]) for name, n in nodes.items()]
    measured = {name: NodeMeasurement(gpus=Telemetry(n[2:], lost)) for name, n in nodes.items()}
    return Ledger(records, survey(records, measured, {}, profiles))


def chosen(ledger, resource=GPU, size=1, **options):
    gang = gang_of(size=size, **options)
    footprint = replace(gang.demand.footprint, requests={resource: gang.demand.gpus})
    gang = replace(gang, demand=replace(gang.demand, footprint=footprint, gpu_resource=resource))
    placement = place(ledger, gang)
    return placement and placement.nodes[0]


@pytest.mark.parametrize(
    "labels", [gfd("H100-MIG-1g.10gb"), gfd("H100-SHARED", replicas=8), gfd("Tesla-T4")]
)
def test_a_whole_gpu_beats_a_small_part_of_a_faster_one(labels):
    assert chosen(cluster(a=({GPU: 8}, labels), b=({GPU: 1}, gfd("V100")))) == "b"


def test_a_model_newer_than_the_table_beats_an_h100():
    new = DeviceGroup(model="NVIDIA Z900", capability=13, memory=288 * GIB)
    ledger = cluster(a=({GPU: 1}, {}, H100), b=({GPU: 1}, {}, new))
    assert chosen(ledger) == chosen(ledger, workload=Workload({"Tesla T4": 1})) == "b"


def test_each_resource_is_placed_by_its_own_devices():
    ledger = cluster(
        a=({GPU: 1, MIG: 7}, gfd("A100")),
        b=({AMD: 4}, under(f"{AMD}.", product_name="MI210")),
        c=({AMD: 4}, under(f"{AMD}.", product_name="MI300X")),
    )
    large = {"min_memory": 16 * GIB}
    assert [chosen(ledger, each, devices=large) for each in (GPU, MIG, AMD)] == ["a", None, "c"]
    assert "2 with GPUs, but no nvidia.com/gpu" in explain.shortage(ledger, gang_of())


def test_of_two_models_in_a_node_a_pod_counts_on_the_worse():
    mixed = ({GPU: 2}, gfd("NVIDIA-H100-80GB-HBM3"), H100, T4)
    assert [(gpu.count, gpu.rating) for gpu in read(*mixed)] == [(1, 5.5), (1, 0.4)]
    assert chosen(cluster(a=mixed, b=({GPU: 1}, {}, A100))) == "b"
    alone = cluster(a=mixed)
    assert chosen(alone, size=2) == "a"
    assert not chosen(alone, size=2, devices={"mix": "never"})
    assert not chosen(alone, devices={"min_memory": 40 * GIB})
    assert not chosen(alone, workload=Workload(too_small=frozenset({"Tesla T4"})))


def test_a_named_model_is_matched_by_whole_words_in_every_gpu_that_a_pod_may_get():
    ledger = cluster(a=({GPU: 2}, {}, H100, T4), b=({GPU: 1}, {}, A100), c=({GPU: 1}, {}, T4))
    found = [chosen(ledger, devices={"model": each}) for each in ("t4", "A100 40GB", "A10", "H100")]
    assert found == ["c", "b", None, None]


def test_a_run_on_a_slice_is_not_learned_as_one_on_the_whole_gpu():
    ledger = cluster(a=({GPU: 7}, {}, SLICED))
    report = RunReport(step_seconds=7, global_batch=7, speeds={0: 1})
    known = learn(ledger, gang_of(size=1), ["a"], report)
    assert known.seconds_on("NVIDIA A100 SXM4 40GB", 1) == pytest.approx(1)


def test_a_hot_gpu_counts_for_its_clock():
    for health, node in ((0.9, "a"), (0.3, "b")):
        hot = replace(H100, health=health)
        assert chosen(cluster(a=({GPU: 1}, {}, hot), b=({GPU: 1}, {}, A100))) == node


@pytest.mark.parametrize(
    ("offered", "labels", "groups", "usable"),
    [
        (2, {}, [T4], False),
        (1, {}, [T4], True),
        (1, {}, [], False),
        (8, gfd("T4", replicas=4), [T4], False),
        (4, gfd("T4", replicas=4), [T4], True),
        (14, gfd("A100-MIG-1g.5gb"), [A100], False),
        (7, gfd("A100-MIG-1g.5gb"), [A100], True),
    ],
)
def test_a_node_with_a_lost_gpu_is_used_once_it_stops_offering_it(offered, labels, groups, usable):
    assert bool(chosen(cluster(lost=1, a=({GPU: offered}, labels, *groups)))) == usable


def profile(model, times_a_v100, **fields):
    rates = {"matmul_flops": 90e12 * times_a_v100, "memory_bandwidth": 800e9 * times_a_v100}
    return DeviceProfile(model=model, device_type="cuda", dtype="bfloat16", **rates, **fields)


def test_a_profile_overrules_the_table_beside_models_that_have_none():
    nodes = {"a": ({GPU: 1}, {}, H100), "b": ({GPU: 1}, {}, A100)}
    assert chosen(cluster([profile(H100.model, 5)], **nodes)) == "a"
    assert chosen(cluster([profile(H100.model, 2)], **nodes)) == "b"


def test_the_profile_of_the_nodes_own_driver_counts_and_else_the_latest():
    profiles = [
        profile(H100.model, 3, driver="570", measured_at="2026-01-01T00:00:00Z"),
        profile(H100.model, 6, driver="580", measured_at="2026-02-01T00:00:00Z"),
    ]
    nodes = {d: ({GPU: 1}, {}, replace(H100, driver=d)) for d in ("570", "590")}
    assert [read(*n, profiles=profiles)[0].rating for n in nodes.values()] == pytest.approx([3, 6])
    assert chosen(cluster(profiles, **nodes)) == "590"


def test_a_slice_takes_its_own_profile_before_its_part_of_the_whole_gpus():
    whole, part = profile("A100", 1.4), profile("A100 MIG 1g.5gb", 0.3)
    rated = [read({MIG: 7}, gfd("A100"), profiles=each)[0] for each in ([whole], [whole, part])]
    assert [gpu.rating for gpu in rated] == pytest.approx([0.2, 0.3])
    assert {gpu.basis for gpu in rated} == {"measured"}
    assert read({GPU: 1}, gfd("A100"), profiles=[part])[0].basis == "table"


@pytest.mark.parametrize("data", [None, {KEY: "{"}, {KEY: "[{}]"}, {"profiles.v2.json": "[]"}])
def test_a_damaged_or_later_store_leaves_the_table_in_use(data):
    assert objects.read_device_profiles({"data": data}) == []


KEYS = [
    *gfd("", memory="", count="", replicas="", sharing_strategy=""),
    *under(f"{GPU}.compute.", major="", minor=""),
    *under(f"{MIG}.", product="", memory="", replicas=""),
    *under(GKE, accelerator="", gpu_partition_size="", max_shared_clients_per_gpu=""),
    *under(KARPENTER, name="", memory="", count=""),
    *under(f"{AMD}.", product_name="", vram="", device_id="", compute_memory_partition=""),
    f"{AMD}.product-name._",
    f"{AMD}.vram.xG",
]
WORDS = ["0", "7", "9" * 9, "9" * 40, "-", "_", "MIG", "1g.5gb", "0g.0gb", "9g.9gb", "SHARED", "or"]
WORDS += ["T4", "mps", "cpx_nps4", "CPX", "INVALID", "G", "²"]


@given(
    st.dictionaries(
        st.sampled_from([GPU, MIG, SHARED, AMD, "nvidia.com/mig-x"]), st.integers(0, 9)
    ),
    st.dictionaries(
        st.sampled_from(KEYS), st.lists(st.sampled_from(WORDS), max_size=4).map("-".join)
    ),
    st.lists(st.sampled_from([A100, T4, SLICED, DeviceGroup(model="")]), max_size=3, unique=True),
    st.integers(0, 2),
)
def test_no_labels_however_odd_lose_a_gpu_or_break_a_placement(offered, labels, groups, lost):
    found = read(offered, labels, *groups, lost=lost)
    ledger = cluster(lost=lost, a=(offered, labels, *groups))
    for resource, count in offered.items():
        mine = [gpu for gpu in found if gpu.resource == resource]
        assert sum(gpu.count for gpu in mine) == count
        assert all(0 < gpu.rating < math.inf and rating(gpu.name) > 0 for gpu in mine)
        assert bool(chosen(ledger, resource)) == (count > 0 and not mine[0].lost)


def test_a_gang_that_prefers_the_slowest_takes_the_slowest_model_that_fits():
    ledger = cluster(a=({GPU: 2}, {}, H100), b=({GPU: 2}, {}, A100), c=({GPU: 1}, {}, T4))
    asked = [(1, {}), (1, {"min_memory": 20 * GIB}), (2, {}), (1, {"model": "H100"}), (3, {})]
    found = [
        place_gang(ledger, gang_of(size=1, gpus=gpus, devices={"slowest": True} | rules))
        for gpus, rules in asked
    ]
    assert [each and each.nodes[0] for each in found] == ["c", "b", "b", "a", None]
