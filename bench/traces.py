"""Mean completion time on Gavel's traces, against other policies. Simulated."""

import os
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from bench.harness import Result, publish
from bench.simulate.run import POLICIES, simulate

GPUS, PER_NODE = {"v100": 36, "p100": 36, "k80": 36}, 4
TARGETS = {"blind": 3.5, "flavors": 1.7, "las": 1.15}
LOADED = ("0e4a51", "6214e9")
_TAILS = {"p99_jct_hours": "p99", "worst_slowdown": "worst_slowdown"}
_Figures = dict[str, dict[str, dict[str, float]]]
"""By policy and trace."""
_Running = dict[str, dict[str, Future[dict[str, float]]]]


def _ratio(samples: _Figures, policy: str, key: str) -> float:
    return geometric_mean(
        samples[policy][t][key] / us[key] for t, us in samples["paceline"].items()
    )


def _compared(samples: _Figures, policy: str, name: str, case: str, least: float) -> list[Result]:
    """The tails stand beside the mean, so that no gain can come from starving long jobs."""
    mean = Result(
        name, _ratio(samples, policy, "mean_jct_hours"), f"mean completion, {case}", least
    )
    tails = (
        Result(f"{n}_{name}", _ratio(samples, policy, key), "the same") for key, n in _TAILS.items()
    )
    return [mean, *tails]


def main() -> None:
    folder = Path(os.environ.get("PACELINE_DATA", "")) / "gavel"
    if not (traces := sorted(folder.glob("traces/*.trace"))):
        sys.exit("Set PACELINE_DATA to a folder that holds Gavel's files: see CONTRIBUTING.md.")
    table = folder / "physical_cluster_throughputs.json"
    loaded = [trace for trace in traces if trace.stem in LOADED]
    with ProcessPoolExecutor() as pool:  # nothing here is timed

        def start(policies: Iterable[str], files: list[Path], *, free: bool) -> _Running:
            run = partial(simulate, spread_is_free=free)
            return {
                p: {t.stem: pool.submit(run, t, table, GPUS, PER_NODE, p) for t in files}
                for p in policies
            }

        # Gavel's simulator charges nothing for spanning nodes.
        started = (
            start(("paceline", "gavel"), loaded, free=True),
            start((policy for policy in POLICIES if policy != "gavel"), traces, free=False),
        )
        as_gavel, samples = (
            {p: {t: run.result() for t, run in each.items()} for p, each in runs.items()}
            for runs in started
        )
    over = f"geometric mean of {len(traces)} simulated traces"
    results = _compared(as_gavel, "gavel", "vs_gavel_loaded", "the two loaded traces", 1.1)
    for policy, target in TARGETS.items():
        results += _compared(samples, policy, f"vs_{policy}", over, target)
    scattered = _ratio(samples, "scattered", "mean_jct_hours")
    results.append(Result("vs_scattered", scattered, "against blind when it does not pack"))
    ideal = geometric_mean(
        each["mean_jct_hours"] / each["mean_alone_hours"] for each in samples["blind"].values()
    )
    results.append(Result("ideal_vs_blind", ideal, "if each job had its fastest GPUs at once"))
    publish("traces", results, {**samples, "as_in_gavel": as_gavel})


if __name__ == "__main__":
    main()
