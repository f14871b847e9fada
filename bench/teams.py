"""Gavel's traces as five teams that lend each other their GPUs, or do not. Simulated."""

import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path
from statistics import fmean, median

from bench.harness import Result, publish
from bench.simulate import gavel, teams
from paceline_scheduler.model.teams import Allotment, Team

MODELS, PER_NODE = ("v100", "p100", "k80"), 4
# The traces' largest jobs need this many GPUs, of one model on their first run.
OF_EACH = 32
LONG_WAIT_SECONDS = 600


def parts(names: Sequence[str]) -> dict[str, dict[str, int]]:
    """Each team owns two of the three models, in turn."""
    pairs = cycle(zip(MODELS, MODELS[1:] + MODELS[:1], strict=True))
    return {name: dict.fromkeys(pair, OF_EACH) for name, pair in zip(names, pairs, strict=False)}


def read_jobs(trace: Path, table: gavel.Throughputs, part: dict[str, int]) -> list[gavel.TraceJob]:
    """Those that could run on the team's own part."""
    jobs, _ = gavel.read_trace(trace, table, MODELS)
    return [replace(job, team=trace.stem) for job in jobs if part.keys() & job.together.keys()]


def _waits(seen: teams.Observations) -> list[Result]:
    waits = sorted(seen.guaranteed_waits)
    long = [(said, true) for said, true in seen.forecasts if true > LONG_WAIT_SECONDS]
    errors = [math.inf if said is None else abs(said - true) / true for said, true in long]
    p99, unknown = waits[math.ceil(0.99 * len(waits)) - 1], errors.count(math.inf) / len(errors)
    return [
        Result("reclaim_seconds_p99", p99, f"of {len(waits)} jobs within a guarantee", at_most=120),
        Result("start_error_median", median(errors), f"of {len(errors)} waits", at_most=0.3),
        Result("start_unknown_fraction", unknown, "of those waits; each counts as a miss"),
    ]


def measure(
    owned: dict[str, dict[str, int]], jobs: dict[str, list[gavel.TraceJob]]
) -> tuple[list[Result], dict[str, object]]:
    whole = sum(map(Counter, owned.values()), Counter[str]())
    quotas = [
        Team(name, (name,), tuple(Allotment(count, model) for model, count in part.items()))
        for name, part in owned.items()
    ]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # nothing here is timed
        together = pool.submit(teams.replay, [*chain(*jobs.values())], whole, PER_NODE, quotas)
        apart = {n: pool.submit(teams.replay, jobs[n], owned[n], PER_NODE, ()) for n in owned}
        ours, seen = together.result()
        static = {name: run.result()[0][name] for name, run in apart.items()}
    overall = fmean(chain(*static.values())) / fmean(chain(*ours.values()))
    hours = {name: [fmean(static[name]) / 3600, fmean(ours[name]) / 3600] for name in owned}
    results = [
        Result("vs_static_partition", overall, "mean completion, simulated", at_least=1.3),
        *(
            Result(f"vs_static_partition_{name}", alone / shared, "one team", at_least=1 / 1.05)
            for name, (alone, shared) in hours.items()
        ),
        *_waits(seen),
    ]
    return results, {"parts": owned, "mean_hours_apart_and_together": hours, **vars(seen)}


def main() -> None:
    folder = Path(os.environ.get("PACELINE_DATA", "")) / "gavel"
    if not (traces := sorted(folder.glob("traces/*.trace"))):
        sys.exit("Set PACELINE_DATA to a folder that holds Gavel's files: see CONTRIBUTING.md.")
    table = gavel.read_throughputs(folder / "physical_cluster_throughputs.json")
    owned = parts([trace.stem for trace in traces])
    jobs = {trace.stem: read_jobs(trace, table, owned[trace.stem]) for trace in traces}
    publish("teams", *measure(owned, jobs))


if __name__ == "__main__":
    main()
