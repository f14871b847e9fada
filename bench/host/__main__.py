"""What Paceline costs the host that drives a GPU. The device and the peers are simulated."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import TypeVar

from bench import harness
from bench.harness import Result
from bench.host import planning, steps

T = TypeVar("T")

_PLANNING_RUNS = 5


def _afresh(function: Callable[[], T]) -> T:
    """In a process of its own, whose caches are empty and whose runtime it may rewire."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def main() -> None:
    times = _afresh(steps.host_seconds)
    waits = _afresh(steps.waits)
    choosing = [_afresh(planning.seconds) for _ in range(_PLANNING_RUNS)]
    ratios = {
        case: max(harness.paired(samples["paceline"], samples[peer]) for peer in steps.PEERS)
        for case, samples in times.items()
    }
    results = [
        Result("host_time_vs_ddp", max(ratios.values()), "the worse of the next two", at_most=1.1),
        *(
            Result(f"host_time_vs_ddp_{case}", ratio, "over the faster of DDP's two settings")
            for case, ratio in ratios.items()
        ),
        Result(
            "blocking_calls_per_step",
            len(waits) / steps.WATCHED_STEPS,
            f"once tuned, in {steps.WATCHED_STEPS} steps, with the device two behind",
            at_most=0,
        ),
        Result("tuner_seconds_512_ranks", median(choosing), "plans for 25 MiB", at_most=1),
    ]
    harness.publish("host", results, {"seconds": times, "waits": waits, "choosing": choosing})


if __name__ == "__main__":
    main()
