"""The clusters of the graph benchmark, and what is worked out from their samples."""

from statistics import geometric_mean, median

from bench.balance import UNEVEN_CORES
from bench.harness import Result, paired

CORES: dict[str, tuple[float | None, ...]] = {
    "even": (0.4,) * 4,
    "uneven": UNEVEN_CORES,
    "alone": (None,),
}
ROUNDS = 7
"""Of one step each, so that a pair lies as close together in time as it can."""

Samples = dict[str, dict[str, list[float]]]
"""Seconds a step, by model and contender."""

_PARTITIONS = "partition_by_time partition_by_position"

# The key, the contenders of which the fastest is beaten, ours, the target, and what it shows.
_RATIOS: dict[str, list[tuple[str, str, str, float | None, str]]] = {
    "even": [
        ("vs_snapshot_partition", _PARTITIONS, "paceline", 1.272, "4 x 0.4 core, snapshots split"),
        ("vs_ddp_equal_counts", "ddp", "paceline", 1.25, "4 x 0.4 core, PyG with DDP"),
        ("gain_from_sparse_products", "ddp", "plain", None, "equal counts, no reuse, one lane"),
        ("gain_from_reuse", "plain", "reuse", None, "then with reuse"),
        ("gain_from_balance", "reuse", "balance", None, "then with balance"),
        ("gain_from_overlap", "balance", "overlap", None, "then with two lanes forced"),
    ],
    "uneven": [
        ("vs_ddp_uneven_workers", "ddp", "paceline", 2.0, "0.8, 0.4 and 0.2 core, PyG with DDP"),
        ("gain_from_balance_uneven", "reuse", "paceline", None, "there, over equal counts"),
    ],
    "alone": [
        ("overlap_with_idle_core", "one_lane", "two_lanes", None, "no quota, one thread a lane"),
        ("overlap_vs_two_threads", "two_threads", "two_lanes", None, "over one lane of 2 threads"),
    ],
}


def results(case: str, samples: Samples) -> list[Result]:
    """Geometric means over the models."""
    found = []
    for key, theirs, ours, target, meaning in _RATIOS[case]:
        ratios = _ratios(samples, theirs, ours)
        each = ", ".join(f"{model} {ratio:.2f}" for model, ratio in ratios.items())
        found.append(Result(key, geometric_mean(ratios.values()), f"{meaning}: {each}", target))
    if case == "even":
        ratios = _ratios(samples, "ddp", "no_cache")
        each = ", ".join(f"{model} {ratio:.2f}" for model, ratio in ratios.items())
        found.append(Result("worst_without_cache", min(ratios.values()), f"over DDP: {each}", 1.0))
        seconds = {model: median(times["paceline"]) for model, times in samples.items()}
        each = ", ".join(f"{model} {value:.2f}" for model, value in seconds.items())
        found.append(Result("step_seconds", geometric_mean(seconds.values()), each, 0.2))
    return found


def worst_model(by_case: dict[str, Samples]) -> Result:
    ratio, model, key = min(
        (ratio, model, key)
        for case, samples in by_case.items()
        for key, theirs, ours, *_ in _RATIOS[case]
        if key.startswith("vs_")
        for model, ratio in _ratios(samples, theirs, ours).items()
    )
    return Result("worst_model", ratio, f"{model} in {key}", at_least=1.2)


def _ratios(samples: Samples, theirs: str, ours: str) -> dict[str, float]:
    """By model, the median ratio between times for the same steps."""
    return {
        model: min(paired(times[name], times[ours]) for name in theirs.split())
        for model, times in samples.items()
    }
