"""Workers that come and go: against torchft, against restarts, and against no change at all."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from statistics import median

from bench.elastic import peer, resizing, runs
from bench.elastic.workload import RANKS
from bench.harness import Result, chosen_cases, fastest, interleave, paired, publish
from lab.shell import LabError

_CORES = 0.6

_Found = tuple[list[Result], object]


def _stall(settings: peer.Settings) -> float:
    """Limits that are too short may leave it without a quorum."""
    try:
        return runs.kill(settings).stall
    except LabError:
        return math.inf


def _kill() -> _Found:
    best = fastest({each: partial(_stall, each) for each in peer.SETTINGS}, rounds=2)
    contenders = {"ours": partial(runs.kill, None), "torchft": partial(runs.kill, best)}
    found = interleave(contenders, rounds=5, warmup=0)
    ours, theirs = (median(run.stall for run in found[name]) for name in contenders)
    lost, their_lost = (max(run.samples_lost for run in found[name]) for name in contenders)
    case = f"one of three ranks is killed: {ours:.3f} s, and torchft's {theirs:.3f} s"
    results = [
        Result("stall_vs_torchft", ours / theirs, case, at_most=1.0),
        Result("samples_lost", lost, "in the 101 steps from the kill on", at_most=0),
        Result("torchft_samples_lost", their_lost, "in the same steps"),
    ]
    return results, {"settings": asdict(best)} | {n: [*map(asdict, found[n])] for n in found}


def _steady() -> _Found:
    settings = {"in place": runs.IN_PLACE, "restarts": {}}
    contenders = {name: partial(runs.steady_seconds, each) for name, each in settings.items()}
    found = interleave(contenders, rounds=11, warmup=0)
    overhead = paired(found["in place"], found["restarts"]) - 1
    case = f"steps of {median(found['restarts']):.3f} s, over the same job when it would restart"
    return [Result("steady_overhead", overhead, case, at_most=0.02)], found


def _churn() -> _Found:
    rates = {size: runs.steps_a_second(size, _CORES) for size in (RANKS - 1, RANKS)}
    entries = runs.churn(_CORES)
    case = f"{runs.CHANGES} changes, {runs.SECONDS_BETWEEN_CHANGES} s apart"
    result = Result("goodput_under_churn", runs.goodput(entries, rates), case, at_least=0.9)
    return [result], {"rates": rates, "steps": [(e.time, e.members) for e in entries]}


def _resize() -> _Found:
    found = resizing.seconds_lost(rounds=2)
    restarts, in_place = median(found[False]), median(found[True])
    case = f"on the lab, a leave and a join cost {restarts:.1f} s, or {in_place:.2f} s in place"
    samples = {"restarts": found[False], "in place": found[True]}
    return [Result("resize_vs_restart", restarts / in_place, case, at_least=10)], samples


_CASES: dict[str, Callable[[], _Found]] = {
    "kill": _kill,
    "steady": _steady,
    "churn": _churn,
    "resize": _resize,
}


def main() -> None:
    found = {name: _CASES[name]() for name in chosen_cases(__doc__, _CASES)}
    results = [result for each, _ in found.values() for result in each]
    publish("elastic", results, {name: samples for name, (_, samples) in found.items()})


if __name__ == "__main__":
    main()
