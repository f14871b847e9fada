"""From the cases' samples to the reported figures."""

from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

from bench.collectives.cases import LIBRARIES, STANDARD, SWEEP
from bench.harness import Result, speedup

Samples = Mapping[str, Mapping[str, Any]]
"""By case, then by task."""

SWEPT = ("even-gloo", "slow-gloo", "even-openmpi", "slow-openmpi")
_JOB_SECONDS = 300
_ALL_REDUCE, _BROADCAST, _REDUCE_SCATTER = (
    f"{operation}:{STANDARD}" for operation in ("all_reduce", "broadcast", "reduce_scatter")
)
_SPEEDUPS = (
    ("slow_link_vs_gloo", "slow-gloo", _ALL_REDUCE, 1.4),
    ("slow_link_vs_openmpi", "slow-openmpi", _ALL_REDUCE, 2.5),
    ("even_vs_openmpi", "even-openmpi", _ALL_REDUCE, 1.7),
    ("two_per_node_vs_gloo", "paired-gloo", _ALL_REDUCE, 1.4),
    ("broadcast_vs_gloo", "even-gloo", _BROADCAST, 2.3),
    ("reduce_scatter_vs_gloo", "even-gloo", _REDUCE_SCATTER, 1.7),
    ("training_vs_ddp", "training", "training", 1.25),
    ("even_vs_gloo", "even-gloo", _ALL_REDUCE, None),
    ("broadcast_vs_openmpi", "even-openmpi", _BROADCAST, None),
    ("reduce_scatter_vs_openmpi", "even-openmpi", _REDUCE_SCATTER, None),
    ("slow_link_vs_mpich", "slow-mpich", _ALL_REDUCE, None),
    ("even_vs_mpich", "even-mpich", _ALL_REDUCE, None),
    ("broadcast_vs_mpich", "even-mpich", _BROADCAST, None),
    ("reduce_scatter_vs_mpich", "even-mpich", _REDUCE_SCATTER, None),
)
_EVEN, _SLOW = (tuple(f"{shape}-{name}" for name in LIBRARIES) for shape in ("even", "slow"))
_BEST = (
    ("slow_link_vs_best", _SLOW, _ALL_REDUCE, 1.45),
    ("even_vs_best", _EVEN, _ALL_REDUCE, 0.97),
    ("broadcast_vs_best", _EVEN, _BROADCAST, None),
    ("reduce_scatter_vs_best", _EVEN, _REDUCE_SCATTER, None),
    ("training_vs_ddp_best", ("training",), "training", None),
)


def results(samples: Samples) -> Iterator[Result]:
    """Every figure whose cases were run."""
    for key, case, task, target in _SPEEDUPS:
        if case in samples:
            found = samples[case][task]
            yield Result(key, ratio(found), describe(found), at_least=target)
    for key, cases, task, target in _BEST:
        if all(case in samples for case in cases):
            yield _against_best(key, {case: samples[case][task] for case in cases}, target)
    if all(case in samples for case in SWEPT):
        yield _worst(samples, "worst_vs_library", "library", at_least=0.95)
        yield _worst(samples, "worst_vs_library_from_tensor", "library_from_tensor", at_least=0.95)
    if "training" in samples:
        yield _tuning_cost(samples["training"]["training"])
    extra = [
        (tasks[_ALL_REDUCE]["extra_bytes"] / STANDARD, case)
        for case, tasks in samples.items()
        if _ALL_REDUCE in tasks
    ]
    if extra:
        copies, case = max(extra)
        yield Result("extra_memory", copies, f"copies of the buffer, in {case}", at_most=1)


def sweep(samples: Samples, case: str) -> dict[int, Any]:
    """A case's allreduce samples, by size."""
    tasks = {f"all_reduce:{size}": size for size in SWEEP}
    return {tasks[task]: found for task, found in samples[case].items() if task in tasks}


def ratio(found: Mapping[str, Any]) -> float:
    return speedup(found["library"], found["paceline"])


def describe(found: Mapping[str, Any]) -> str:
    theirs, ours = (1e3 * median(found[name]) for name in ("library", "paceline"))
    forced = found["forced"] and f" ({1e3 * median(found['library_forced']):.4g} {found['forced']})"
    return f"{theirs:.4g}{forced or ''} → {ours:.4g} ms, {found['plan']}"


def _against_best(key: str, by_case: Mapping[str, Any], at_least: float | None) -> Result:
    """The fastest library at its faster setting, over Paceline in that library's own launch."""
    seconds, case = min(
        (median(found[setting]), case)
        for case, found in by_case.items()
        for setting in found.keys() & {"library", "library_forced"}
    )
    found = by_case[case]
    return Result(key, seconds / median(found["paceline"]), f"{case}: {describe(found)}", at_least)


def _worst(samples: Samples, key: str, baseline: str, at_least: float) -> Result:
    worst, case, size = min(
        (speedup(found.get(baseline, found["library"]), found["paceline"]), case, size)
        for case in SWEPT
        for size, found in sweep(samples, case).items()
    )
    return Result(key, worst, f"{case}, {size >> 10} KiB", at_least=at_least)


def _tuning_cost(found: Mapping[str, Any]) -> Result:
    steps = found["tuning_steps"]
    lost = found["probe_seconds"] + sum(steps) - len(steps) * median(found["paceline"])
    case = f"of a five-minute job: {lost:.1f} s lost in the probe and {len(steps)} steps"
    return Result("tuning_cost", lost / _JOB_SECONDS, case, at_most=0.02)
