"""Every way in and every command, beside its peer. Name some cases to run only those."""

import functools
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

from bench.balance import LINK
from bench.harness import Result, chosen_cases, paired, publish
from bench.ranks import Node, cluster
from bench.trainers import EVEN_CORES, UNEVEN_CORES
from bench.wide import FIRST_STEPS, commands

_SETTLED = 1.05
_NO_WAYS = "evaluation", "saving"
_PERFECT = len(UNEVEN_CORES) * min(UNEVEN_CORES) / sum(UNEVEN_CORES)
"""A perfect split's time, over that of even shares."""


class Row(NamedTuple):
    gap: float
    """Our time over the floor's, or the peer's."""
    result: Result


def on_ranks(case: str, size: str) -> Any:
    # The ranks lower their quotas themselves, once they have imported the libraries.
    with cluster([Node(link=LINK, cores=1.0) for _ in UNEVEN_CORES]) as nodes:
        return nodes.run(["-m", "bench.wide.rank", case, size], timeout=3600)[0]


def _beside(key: str, ours: float, theirs: float, peer: str = "stock") -> Row:
    return Row(ours / theirs, Result(key, ours, f"seconds, and {theirs:.2f} for {peer}"))


def _saved(key: str, samples: Any) -> Row:
    ours, theirs = samples["paceline"], samples["stock"]
    case = f"{median(ours):.3f} s a step, and {median(theirs):.3f} for stock"
    return Row((ratio := paired(ours, theirs)) / _PERFECT, Result(key, 1 - ratio, case))


def steps_to_settle(samples: Any) -> int:
    """Those before the first step that starts a run of five with a median near the final time."""
    seconds, enough = samples["ends"]["paceline"]["seconds"], _SETTLED * median(samples["paceline"])
    starts = range(len(seconds) - 4)
    return next((n for n in starts if median(seconds[n : n + 5]) <= enough), len(seconds))


def small(found: Any) -> Iterator[Row]:
    ways = {name: samples for name, samples in found.items() if name not in _NO_WAYS}
    saved = {name: _saved(f"{name}_time_saved", samples) for name, samples in found.items()}
    yield from saved.values()
    worst = max(ways, key=lambda name: saved[name].gap)
    yield Row(0, Result("worst_time_saved", saved[worst].result.value, worst, at_least=0.45))
    steps = {name: steps_to_settle(samples) for name, samples in ways.items()}
    case = ", ".join(f"{name} {count}" for name, count in steps.items())
    yield Row(0, Result("steps_to_settle", max(steps.values()), case, at_most=10))
    for name, samples in ways.items():
        ours, theirs = (samples["ends"][each]["seconds"] for each in ("paceline", "stock"))
        first = sum(ours[:FIRST_STEPS]), sum(theirs[:FIRST_STEPS])
        yield _beside(f"{name}_first_{FIRST_STEPS}_steps", *first)
        yield _beside(f"{name}_first_step", ours[0], theirs[0])


def large(found: Any) -> Iterator[Row]:
    return (_saved(f"{name}_large_time_saved", samples) for name, samples in found.items())


def even(found: Any) -> Iterator[Row]:
    ratios = {name: paired(each["paceline"], each["stock"]) for name, each in found.items()}
    for name, ratio in ratios.items():
        yield Row(ratio, Result(f"{name}_even_overhead", ratio - 1, f"ranks of {EVEN_CORES} core"))
    worst = max(ratios.keys() - _NO_WAYS, key=ratios.__getitem__)
    yield Row(0, Result("worst_even_overhead", ratios[worst] - 1, worst, at_most=0.03))
    resume = found["saving"]["resume"]
    yield _beside("resuming", resume["paceline"], resume["stock"], "DDP and torch.load")


def reading(found: Any) -> Iterator[Row]:
    for count, samples in found.items():
        seconds = {words: median(each) for words, each in samples.items()}
        peer = seconds.pop(commands.PEER)
        for words, own in seconds.items():
            yield _beside(f"`{words}` at {count}", own, peer, commands.PEER)
    slowest = max(seconds, key=seconds.__getitem__)
    yield Row(0, Result("slowest_command_seconds", seconds[slowest], slowest, at_most=2))


CASES: dict[str, tuple[Callable[[], Any], Callable[[Any], Iterator[Row]]]] = {
    "small": (functools.partial(on_ranks, "uneven", "small"), small),
    "large": (functools.partial(on_ranks, "uneven", "large"), large),
    "even": (functools.partial(on_ranks, "even", "small"), even),
    "commands": (commands.timed, reading),
}


def main() -> None:
    samples, rows = {}, list[Row]()
    for case in chosen_cases(__doc__, CASES):
        print(f"Running the {case} case", flush=True)
        measure, judge = CASES[case]
        samples[case] = measure()
        rows += judge(samples[case])
    publish("wide", [row.result for row in sorted(rows, key=lambda row: -row.gap)], samples)


if __name__ == "__main__":
    main()
