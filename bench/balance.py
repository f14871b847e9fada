"""Balanced shares against stock DDP with even shares, on three ranks under CPU quotas.

`python -m bench.balance` runs every case; name some to run only those.
"""

from statistics import median
from typing import Any

from bench.harness import Result, chosen_cases, paired, publish
from bench.ranks import Node, cluster

CASES = ("uneven", "even", "recovery")
UNEVEN_CORES = (0.8, 0.4, 0.2)
EVEN_CORES = 0.45
"""Two such ranks fit on one processor."""
LINK = 1e9

RECOVERED = 0.9
"""Of the efficiency before the slowdown. Shares that did not move would give 0.54 to 0.7."""


def uneven(samples: dict[str, Any]) -> list[Result]:
    """Every sample is in seconds for each training sample."""
    ours = samples["paceline"]
    rounds = zip(*(samples[f"alone_{rank}"] for rank in range(len(UNEVEN_CORES))), strict=True)
    ideal = [1 / sum(1 / seconds for seconds in alone) for alone in rounds]
    return [
        Result(
            "uneven_time_saved",
            1 - paired(ours, samples["ddp"]),
            "0.8, 0.4 and 0.2 core, against DDP",
            at_least=0.55,
        ),
        Result(
            "fraction_of_ideal",
            paired(ideal, ours),
            "throughput over the sum of each rank's with the machine to itself",
            at_least=0.88,
        ),
        Result(
            "fraction_of_unsynchronised",
            paired(samples["unsynchronised"], ours),
            "the same, but with all three training at once and never communicating",
        ),
    ]


def even(samples: dict[str, Any]) -> list[Result]:
    rounds = len(samples["ddp"])
    return [
        Result(
            "even_overhead",
            paired(samples["paceline"], samples["ddp"]) - 1,
            f"three ranks of {EVEN_CORES} core: extra time over DDP, {rounds} pairs",
            at_most=0.03,
        ),
        Result(
            "even_noise",
            abs(paired(samples["ddp_again"], samples["ddp"]) - 1),
            "DDP against itself in the same rounds",
            at_most=0.02,
        ),
    ]


def recovery(trials: list[dict[str, Any]]) -> list[Result]:
    steps = [steps_to_recover(trial) for trial in trials]
    case = f"one rank's quota is halved, {len(trials)} times"
    return [
        Result("steps_to_recover", median(steps), f"{case}: the median", at_most=20),
        Result("worst_steps_to_recover", max(steps), f"{case}: the worst"),
    ]


def steps_to_recover(trial: dict[str, Any]) -> int:
    """The steps before the first efficient one that starts a mostly efficient run of five.

    Efficiency is the part of all ranks' quotas that a step uses. Unlike its time, that does not
    move when the host itself speeds up or slows down.
    """
    enough = median(step["busy"] for step in trial["before"]) * RECOVERED
    after = [step["busy"] for step in trial["after"]]
    for index in range(len(after) - 4):
        if min(after[index], median(after[index : index + 5])) >= enough:
            return index
    return len(after)


def main() -> None:
    cases = chosen_cases(__doc__, CASES)
    samples: dict[str, Any] = {}
    # Fresh ranks for each case, or it would inherit the exchange that was tuned for the last.
    for case in cases:
        # The ranks lower their quotas themselves, once they have imported torch.
        with cluster([Node(link=LINK, cores=1.0) for _ in UNEVEN_CORES]) as nodes:
            samples |= nodes.run(["-m", "bench.balance_rank", case])[0]
    judges: dict[str, Any] = {"uneven": uneven, "even": even, "recovery": recovery}
    publish(
        "balance", [result for case in cases for result in judges[case](samples[case])], samples
    )


if __name__ == "__main__":
    main()
