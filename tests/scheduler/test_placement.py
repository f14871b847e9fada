from collections import Counter
from itertools import combinations_with_replacement

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.search import place
from paceline_scheduler.queue import explain
from tests.scheduler.build import GIGABIT, LAB, gang_of, ledger_of

MIB = 1 << 20


def chosen(nodes, gang, running=(), **survey):
    placement = place(ledger_of(nodes, running, **survey), gang)
    return placement and sorted(placement.nodes)


def cpu_pair(mebibytes, **options):
    workload = Workload(gradient_bytes=mebibytes * MIB, hinted_seconds=0.35)
    return gang_of(gpus=0, apart=True, workload=workload, **options)


def test_large_gradients_avoid_the_narrow_link_and_small_ones_do_not():
    assert chosen(LAB, cpu_pair(10)) == ["fast", "medium"]
    assert chosen(LAB, cpu_pair(1)) == ["far", "fast"]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("times_as_fast", "node"), [(1.1, "fast"), (1.75, "far")])
def test_a_node_behind_a_narrow_link_must_be_clearly_faster(size, times_as_fast, node):
    nodes = LAB | {"far": LAB["far"] | {"core_speed": times_as_fast}}
    ledger, gang = ledger_of(nodes), gang_of(size=size, gpus=0)
    placement = place(ledger, gang)
    assert [*placement.nodes] == [node] * size
    if size == 1:
        said = explain.placed(ledger, gang, placement)
        assert ("Its link is much slower" in said) == (node == "fast")


@given(st.lists(st.floats(0.75, 1.1), min_size=4, max_size=4), st.booleans())
def test_a_gradient_size_alone_avoids_slow_and_far_however_the_probes_wander(errors, apart):
    wandered = zip(LAB.items(), errors, strict=True)
    nodes = {name: node | {"cores": node["cores"] * error} for (name, node), error in wandered}
    gang = gang_of(gpus=0, apart=apart, workload=Workload(gradient_bytes=10 * MIB))
    assert set(chosen(nodes, gang)) <= {"fast", "medium"}


def test_a_busy_node_counts_for_what_is_left_of_it():
    nodes = {"busy": {"cores": 0.8, "busy_cores": 0.8}, "idle": {"cores": 0.6}}
    assert chosen(nodes, gang_of(size=1, gpus=0)) == ["idle"]


def test_workers_share_a_nodes_cores():
    workload = Workload(gradient_bytes=0)
    nodes = {"a": {"cores": 1}, "b": {"cores": 0.9}}
    assert chosen(nodes, gang_of(gpus=0, workload=workload)) == ["a", "b"]


def test_the_reason_names_the_time_the_limit_and_the_runner_up():
    ledger, gang = ledger_of(LAB), cpu_pair(10)
    best, second = explain.placed(ledger, gang, place(ledger, gang)).split("Runner-up")
    assert "fast, medium: 0.522 s per step" in best and "limited by compute on medium" in best
    assert "limited by the link of far" in second


MIXED = {"a": {"gpus": 1, "model": "A100"}, "b": {"gpus": 1}}


@pytest.mark.parametrize(
    ("mix", "balanced", "mixes"),
    [("auto", False, False), ("auto", True, True), ("always", False, True), ("never", True, False)],
)
def test_models_mix_only_for_a_job_that_balances_or_asks(mix, balanced, mixes):
    gang = gang_of(devices={"mix": mix}, workload=Workload(balanced=balanced))
    assert chosen(MIXED, gang) == (["a", "b"] if mixes else None)


@pytest.mark.parametrize(
    "options",
    [
        {"devices": {"min_memory": 32 << 30}},
        {"devices": {"min_capability": 8.6}},
        {"workload": Workload(too_small=frozenset({"A100"}))},
        {"workload": Workload({"A100": 2.0, "A40": 1.0})},
    ],
)
def test_limits_and_experience_overrule_the_ratings(options):
    nodes = {
        "rated": {"gpus": 1, "model": "A100", "gpu_memory": 16 << 30, "gpu_capability": 8.0},
        "right": {"gpus": 1, "model": "A40", "gpu_memory": 48 << 30, "gpu_capability": 8.6},
    }
    assert chosen(nodes, gang_of(size=1)) == ["rated"]
    assert chosen(nodes, gang_of(size=1, **options)) == ["right"]


def test_whole_nodes_are_left_free_where_it_costs_nothing():
    nodes = {name: {"gpus": 4} for name in "abc"}
    assert chosen(nodes, gang_of(), [gang_of("other", on="bb")]) == ["b", "b"]
    assert Counter(chosen(nodes, gang_of(size=6), [gang_of("other", on="bb")]))["b"] == 2


def test_cpu_work_spares_the_gpu_nodes():
    assert chosen({"a": {"gpus": 4}, "b": {}}, gang_of(size=1, gpus=0)) == ["b"]


@pytest.mark.parametrize(("place_by", "tier"), [("rack", "across_racks"), ("zone", "across_zones")])
def test_a_gang_stays_near(place_by, tier):
    nodes = {name: {"gpus": 1, place_by: where} for name, where in zip("abcd", "xyzy", strict=True)}
    assert chosen(nodes, gang_of(), **{tier: GIGABIT}) == ["b", "d"]


def test_rdma_counts_only_for_pods_that_request_it_within_one_fabric():
    slow_tcp = {"gpus": 1, "link": GIGABIT, "rdma": 25e9}
    nodes = {"a": {"gpus": 1}, "b": {"gpus": 1}, "c": slow_tcp | {"fabric": "other"}}
    nodes |= {name: slow_tcp | {"fabric": "one"} for name in "de"}
    assert chosen(nodes, gang_of()) == ["a", "b"]
    assert chosen(nodes, gang_of(rdma=True)) == ["d", "e"]


NVLINK = {"gpus": 8, "gpu_link": 300e9}
HEAVY = Workload(gradient_bytes=2e9)


def test_nvlink_wins_among_equal_gpus():
    nodes = {"a": {"gpus": 8}, "b": {"gpus": 8}, "c": {"gpus": 8}, "d": NVLINK}
    assert chosen(nodes, gang_of(size=1, gpus=4, workload=HEAVY)) == ["d"]


def test_pods_on_one_node_get_no_nvlink_and_are_advised_to_be_one():
    ledger = ledger_of({"a": NVLINK})
    apart, together = gang_of(size=4, workload=HEAVY), gang_of(size=1, gpus=4, workload=HEAVY)
    slow, fast = place(ledger, apart), place(ledger, together)
    assert slow.prediction.exchange == pytest.approx(1.5)
    assert fast.prediction.exchange == pytest.approx(0.01)
    assert "limited by sockets between pods on a" in explain.placed(ledger, apart, slow)
    assert "one pod per node" in explain.placed(ledger, apart, slow)
    assert "one pod per node" not in explain.placed(ledger, together, fast)


def test_pods_stay_on_one_node_however_fast_the_network():
    nodes = {name: NVLINK | {"link": 100 * GIGABIT} for name in "ab"}
    assert len(set(chosen(nodes, gang_of(workload=HEAVY)))) == 1


def test_a_gpu_with_memory_errors_is_the_last_resort():
    nodes = {
        "a": {"gpus": 2, "model": "H100", "gpu_memory_errors": True},
        "b": {"gpus": 1, "model": "T4"},
    }
    assert chosen(nodes, gang_of(size=1)) == ["b"]
    ledger, gang = ledger_of(nodes), gang_of()
    assert "on a has memory errors" in explain.placed(ledger, gang, place(ledger, gang))


def test_an_elastic_gang_takes_as_many_as_fit():
    assert chosen({"a": {"gpus": 3}}, gang_of(size=5, min_size=2)) == ["a"] * 3


FEW_FAST = {"t4": {"gpus": 4, "model": "T4"}, "h100": {"gpus": 3, "model": "H100"}}


def test_an_elastic_gang_takes_a_few_fast_gpus_over_more_slow_ones():
    ledger, gang = ledger_of(FEW_FAST), gang_of(size=4, min_size=2)
    placement = place(ledger, gang)
    assert placement.nodes == ("h100",) * 3
    assert "3 is predicted fastest" in explain.placed(ledger, gang, placement)
    assert chosen(FEW_FAST, gang_of(size=4)) == ["t4"] * 4


@pytest.mark.parametrize(
    "worse", [{"link": GIGABIT / 10}, {"gpu_health": 0.2}, {"zone": "far"}], ids=str
)
def test_an_elastic_gang_stops_short_of_the_nodes_that_would_slow_it(worse):
    nodes = {f"good{index}": {"gpus": 7} for index in range(3)} | {"worse": {"gpus": 7} | worse}
    gang = gang_of(size=28, min_size=2, workload=Workload(hinted_seconds=20))
    found = chosen(nodes, gang, across_zones=GIGABIT / 10)
    assert len(found) == 21 and "worse" not in found


@pytest.mark.parametrize(("hint", "workers"), [(None, 4), (1, 1), (600, 4)])
def test_workers_are_given_up_for_their_exchange_only_if_the_compute_is_known(hint, workers):
    gang = gang_of(size=4, min_size=1, gpus=8, workload=Workload(hinted_seconds=hint))
    assert len(chosen(dict.fromkeys("abcd", NVLINK), gang)) == workers


gpu_nodes = st.fixed_dictionaries(
    {
        "gpus": st.integers(1, 4),
        "model": st.sampled_from(["T4", "V100", "A100"]),
        "link": st.sampled_from([GIGABIT, 10 * GIGABIT, 100 * GIGABIT]),
        "rack": st.sampled_from("xy"),
    }
)
cpu_nodes = st.fixed_dictionaries(
    {"cores": st.sampled_from([0.2, 0.4, 0.8, 8]), "link": st.sampled_from([GIGABIT / 10, GIGABIT])}
)


@settings(max_examples=400)
@given(
    st.lists(gpu_nodes, min_size=1, max_size=6) | st.lists(cpu_nodes, min_size=1, max_size=5),
    st.integers(1, 5),
    st.sampled_from([MIB, 30 * MIB, 1000 * MIB]),
    st.booleans(),
)
def test_the_search_comes_close_to_trying_every_set(nodes, size, gradients, balanced):
    ledger = ledger_of({f"n{i}": node for i, node in enumerate(nodes)}, across_racks=5 * GIGABIT)
    workload = Workload(gradient_bytes=gradients, balanced=balanced)
    gang = gang_of(size=size, gpus=int("gpus" in nodes[0]), workload=workload)
    footprint, model = gang.demand.footprint, StepPredictor(gang, ledger.survey)
    every = map(Counter, combinations_with_replacement(ledger.hosts.values(), size))
    steps = {
        tuple(sorted(host.node.name for host in choice.elements())): model.predict(choice).step
        for choice in every
        if all(count <= host.slots(footprint) for host, count in choice.items())
        and (balanced or len({host.model_for(gang) for host in choice}) == 1)
    }
    placement = place(ledger, gang)
    if steps:
        on_one_node = len(set(min(steps, key=steps.get))) == 1  # where a narrow link is a handicap
        allowed = (1.55 if on_one_node else 1.1) * min(steps.values())
        assert steps[tuple(sorted(placement.nodes))] <= allowed
    else:
        assert placement is None


@given(st.lists(gpu_nodes, min_size=1, max_size=5), st.integers(1, 3), st.booleans())
def test_an_elastic_gang_is_as_fast_as_at_its_best_fixed_size(nodes, least, balanced):
    ledger = ledger_of({f"n{i}": node for i, node in enumerate(nodes)}, across_racks=5 * GIGABIT)
    workload = Workload(balanced=balanced, hinted_seconds=1)
    fixed = (place(ledger, gang_of(size=size, workload=workload)) for size in range(least, 8))
    best = min(filter(None, fixed), key=lambda each: each.prediction.step, default=None)
    elastic = place(ledger, gang_of(size=7, min_size=least, workload=workload))
    if best:
        on_one_node = len(set(best.nodes)) == 1  # where a narrow link is a handicap
        assert elastic.prediction.step <= (1.55 if on_one_node else 1.04) * best.prediction.step
    else:
        assert elastic is None
