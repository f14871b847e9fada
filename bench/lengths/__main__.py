"""Shares by cost, on three ranks under CPU quotas.

`python -m bench.lengths` runs every case; name some to run only those.
"""

import functools
import random
import statistics
import time
from typing import Any

from bench.gpu import lengths
from bench.harness import Result, chosen_cases, paired, publish
from bench.lengths import LONGEST, RANKS
from bench.ranks import Node, cluster
from bench.trainers import EVEN_CORES
from paceline.balance.assignment import Budget, Rates, assign, kept_at_home, rounded

LINK = 1e9
_FILES: list[str | None] = [*map(str, lengths.files())] or [None]


def on_ranks(case: str) -> Any:
    # The ranks lower their quotas themselves, once they have imported the libraries.
    with cluster([Node(link=LINK, cores=1.0)] * RANKS) as nodes:
        arguments = ["-m", "bench.lengths.rank", case, *filter(None, _FILES)]
        return nodes.run(arguments, timeout=3600)[0]


def speedups(case: str, about: str, least: dict[str, float], files: Any) -> list[Result]:
    """Of the rounds' total times, so that a step with a comparison in it counts in full."""
    results = [
        Result(
            f"{case}_vs_{peer}",
            statistics.geometric_mean(sum(f[peer]) / sum(f["paceline"]) for f in files.values()),
            f"{about}, against {peer}",
            at_least=at_least,
        )
        for peer, at_least in least.items()
    ]
    start = statistics.fmean(f["start"] / statistics.fmean(f["paceline"]) for f in files.values())
    return [*results, Result(f"{case}_start", start, "the first steps' time over later ones'")]


def overhead(samples: Any) -> list[Result]:
    extra = paired(samples["paceline"], samples["stock"]) - 1
    return [Result("fixed_length_overhead", extra, "equal ranks and lengths", at_most=0.03)]


def planning() -> list[list[float]]:
    """Milliseconds of processor time, for 4,096 samples on 512 ranks of three speeds."""
    speeds, found = [1.0, 0.5, 0.25, 1.0] * 128, []
    rates = [Rates(40 / speed, 1 / speed, 1 / speed, 4e-4 / speed) for speed in speeds]
    owners = [rank for rank in range(len(speeds)) for _ in range(8)]
    for file in _FILES:
        known = [rounded(min(length, LONGEST), LONGEST) for length in lengths.read(file)]
        found.append(list[float]())
        for seed in range(21):
            widths, start = random.Random(seed).choices(known, k=len(owners)), time.process_time()
            kept_at_home(assign(widths, rates, [Budget(8 * max(widths))] * 512), widths, owners)
            found[-1].append(1e3 * (time.process_time() - start))
    return found


def plan(files: list[list[float]]) -> list[Result]:
    milliseconds = statistics.geometric_mean(map(statistics.median, files))
    return [Result("plan_ms_512_ranks", milliseconds, "one batch of 4,096", at_most=20)]


def main() -> None:
    equal, unequal = f"three ranks of {EVEN_CORES} core", "0.8, 0.4 and 0.2 core"
    judges: dict[str, Any] = {
        "equal": functools.partial(speedups, "equal", equal, {"stock": 2, "rebalance": 1}),
        "unequal": functools.partial(speedups, "unequal", unequal, {"stock": 4, "rebalance": 2}),
        "fixed": overhead,
        "plan": plan,
    }
    if not lengths.files():
        print("PACELINE_DATA has no folder `lengths`, so the lengths are generated.")
    samples, results = {}, []
    for case in chosen_cases(__doc__, judges):
        print(f"Running the {case} case", flush=True)
        samples[case] = planning() if case == "plan" else on_ranks(case)
        results += judges[case](samples[case])
    publish("lengths", results, samples)


if __name__ == "__main__":
    main()
