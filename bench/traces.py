"""Mean completion time on Gavel's traces, against other policies. Simulated."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean

from bench.harness import Result, publish
from bench.simulate.run import POLICIES, simulate

GPUS, PER_NODE = {"v100": 36, "p100": 36, "k80": 36}, 4
TARGETS = {"blind": 3.5, "flavors": 1.5, "las": 1.0}


def main() -> None:
    folder = Path(os.environ.get("PACELINE_DATA", "")) / "gavel"
    if not (traces := sorted(folder.glob("traces/*.trace"))):
        sys.exit("Set PACELINE_DATA to a folder that holds Gavel's files: see docs/scheduling.md.")
    table = folder / "physical_cluster_throughputs.json"
    with ProcessPoolExecutor() as pool:  # nothing here is timed
        runs = {
            policy: {
                t.stem: pool.submit(simulate, t, table, GPUS, PER_NODE, policy) for t in traces
            }
            for policy in POLICIES
        }
        samples = {p: {t: run.result() for t, run in each.items()} for p, each in runs.items()}

    def ratio(policy: str, key: str) -> float:
        return geometric_mean(
            samples[policy][t][key] / ours[key] for t, ours in samples["paceline"].items()
        )

    over = f"geometric mean of {len(traces)} simulated traces"
    results = [
        Result(
            f"vs_{policy}", ratio(policy, "mean_jct_hours"), f"mean completion time, {over}", target
        )
        for policy, target in TARGETS.items()
    ]
    scattered = "the same against blind when it does not pack"
    results.append(Result("vs_scattered", ratio("scattered", "mean_jct_hours"), scattered))
    ideal = geometric_mean(
        each["mean_jct_hours"] / each["mean_alone_hours"] for each in samples["blind"].values()
    )
    results.append(Result("ideal_vs_blind", ideal, "if each job had its fastest GPUs at once"))
    results += [
        Result(f"p99_vs_{policy}", ratio(policy, "p99_jct_hours"), "the same, 99th percentile")
        for policy in TARGETS
    ]
    publish("traces", results, samples)


if __name__ == "__main__":
    main()
