"""Completion times on Gavel's traces, against other policies. Simulated."""

import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from bench.harness import Result, publish
from bench.simulate.run import simulate

GPUS, NODE_SIZES = {"v100": 36, "p100": 36, "k80": 36}, (4, 8)
LOADED = ("0e4a51", "6214e9")
SIMPLE = {"blind": 3.5, "flavors": 1.7, "las": 1.15, "scattered": None}
"""The policies that run only on the smaller nodes, with their targets."""
_MEAN, _P99 = "mean_jct_hours", "p99_jct_hours"
_TAILS = {_P99: "p99", "worst_slowdown": "worst_slowdown"}
_FREE = "paceline_if_spread_is_free"


class Run(NamedTuple):
    policy: str
    trace: str
    per_node: int


_Figures = Mapping[Run, Mapping[str, float]]


def runs_of(traces: Sequence[str]) -> list[Run]:
    cases = [
        *product(("paceline", "gavel"), traces, NODE_SIZES),
        *product((_FREE, "sia"), LOADED, NODE_SIZES),
        *product(SIMPLE, traces, NODE_SIZES[:1]),
    ]
    return [Run(*case) for case in cases]


def results_of(figures: _Figures) -> list[Result]:
    traces = sorted({run.trace for run in figures})
    light, small = [trace for trace in traces if trace not in LOADED], NODE_SIZES[:1]

    def least(policy: str, key: str, among: Sequence[str], sizes: Sequence[int]) -> float:
        """The policy's figure over ours, on the node size where we do worse."""
        return min(
            geometric_mean(
                figures[Run(policy, t, size)][key] / figures[Run("paceline", t, size)][key]
                for t in among
            )
            for size in sizes
        )

    loaded = "mean completion, on the loaded traces"
    restarts = max(f["restarts_per_day_max"] for r, f in figures.items() if r.policy == "paceline")
    results = [
        Result("vs_gavel_loaded", least("gavel", _MEAN, LOADED, NODE_SIZES), loaded, 1.2),
        Result("vs_gavel_light", least("gavel", _MEAN, light, NODE_SIZES), "on the others", 0.97),
        Result("p99_vs_gavel", least("gavel", _P99, LOADED, NODE_SIZES), "loaded traces", 0.95),
        Result("vs_sia", least("sia", _MEAN, LOADED, NODE_SIZES), loaded, 1.1),
        Result("scatter_cost", 1 / least(_FREE, _MEAN, LOADED, NODE_SIZES), loaded, at_most=1.08),
        Result("restarts_per_day_max", restarts, "of any job, on any trace", at_most=12),
    ]
    # The tails stand beside the mean, so that no gain can come from starving long jobs.
    for policy, target in SIMPLE.items():
        mean = least(policy, _MEAN, traces, small)
        results.append(
            Result(f"vs_{policy}", mean, f"mean completion, {len(traces)} traces", target)
        )
        for key, name in _TAILS.items():
            tail = least(policy, key, traces, small)
            results.append(Result(f"{name}_vs_{policy}", tail, "the same"))
    blind = (each for run, each in figures.items() if run.policy == "blind")
    ideal = geometric_mean(each[_MEAN] / each["mean_alone_hours"] for each in blind)
    return [*results, Result("ideal_vs_blind", ideal, "if each job had its fastest GPUs at once")]


def _replay(folder: Path, run: Run) -> dict[str, float]:
    files = folder / f"traces/{run.trace}.trace", folder / "physical_cluster_throughputs.json"
    free = run.policy == _FREE
    policy = "paceline" if free else run.policy
    return simulate(*files, GPUS, run.per_node, policy, spread_is_free=free)


def main() -> None:
    folder = Path(os.environ.get("PACELINE_DATA", "")) / "gavel"
    traces = sorted(path.stem for path in folder.glob("traces/*.trace"))
    if not set(traces) > set(LOADED):
        sys.exit("Set PACELINE_DATA to a folder that holds Gavel's files: see CONTRIBUTING.md.")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # nothing here is timed
        started = {run: pool.submit(_replay, folder, run) for run in runs_of(traces)}
        figures = {}
        for run, each in started.items():
            figures[run] = found = each.result()
            print(*run, f"mean {found[_MEAN]:.2f} h, p99 {found[_P99]:.1f} h", flush=True)
    samples = [{**run._asdict(), **each} for run, each in figures.items()]
    publish("traces", results_of(figures), {"runs": samples})


if __name__ == "__main__":
    main()
