"""Shares by speed against DDP. Name some cases to run only those."""

from collections.abc import Callable
from statistics import median
from typing import Any

from bench.balance import EVEN_CORES, LINK, UNEVEN_CORES
from bench.harness import Result, chosen_cases, paired, publish
from bench.language import BATCH
from bench.ranks import Node, cluster

RECOVERED = 0.9
"""Of the efficiency before the slowdown. Shares that did not move would give 0.54 to 0.7."""
SECONDS_BETWEEN_SAVES = 300


def uneven(samples: dict[str, Any]) -> list[Result]:
    ours, best = samples["paceline"], samples["ddp_best"]
    return [
        Result(
            "uneven_time_saved",
            1 - paired(ours, best),
            f"0.8, 0.4 and 0.2 core, against {_ddp(samples)}",
            at_least=0.55,
        ),
        Result(
            "uneven_time_saved_vs_default",
            1 - paired(ours, samples["ddp"]),
            "against its default buckets",
        ),
        Result(
            "uneven_time_saved_even_shares",
            1 - paired(samples["even_shares"], best),
            "with balance=False, against its best",
        ),
        Result(
            "fraction_of_ideal",
            _fraction_of_ideal(samples),
            "throughput over the sum of each rank's with the machine to itself",
            at_least=0.88,
        ),
        Result(
            "fraction_of_unsynchronised",
            paired(samples["unsynchronised"], ours),
            "the same, but with all three training at once and never communicating",
        ),
    ]


def language(samples: dict[str, Any]) -> list[Result]:
    case = f"the language model, at {BATCH * median(samples['paceline']):.2f} s a step"
    return [Result("fraction_of_ideal_language", _fraction_of_ideal(samples), case, at_least=0.85)]


def short(samples: dict[str, Any]) -> list[Result]:
    ours, theirs = samples["paceline"], samples["hand_set"]
    case = (
        f"{BATCH * median(ours):.3f} s a step with the shares {samples['shares']}, over "
        f"{_ddp(samples)} and {samples['hand_shares']}"
    )
    return [Result("short_step_vs_hand_set", paired(ours, theirs), case, at_most=1.02)]


def even(samples: dict[str, Any]) -> list[Result]:
    ours, best = samples["paceline"], samples["ddp_best"]
    case = f"three ranks of {EVEN_CORES} core: extra time over {_ddp(samples)}, {len(best)} pairs"
    return [
        Result("even_overhead", paired(ours, best) - 1, case, at_most=0.03),
        Result("even_overhead_vs_default", paired(ours, samples["ddp"]) - 1, "its default buckets"),
        Result(
            "even_noise",
            abs(paired(samples["ddp_again"], best) - 1),
            "DDP against itself in the same rounds",
            at_most=0.02,
        ),
    ]


def checkpoint(samples: dict[str, Any]) -> list[Result]:
    save = max(median(samples["saving"]) - median(samples["not"]), 0)
    case = (
        f"three ranks of {EVEN_CORES} core: a step's extra time with checkpoints on, "
        f"{len(samples['on'])} pairs, and a save of {save:.2f} s every {SECONDS_BETWEEN_SAVES} s"
    )
    overhead = paired(samples["on"], samples["off"]) - 1 + save / SECONDS_BETWEEN_SAVES
    return [Result("checkpoint_overhead", overhead, case, at_most=0.01)]


def _fraction_of_ideal(samples: dict[str, Any]) -> float:
    rounds = zip(*(samples[f"alone_{rank}"] for rank in range(len(UNEVEN_CORES))), strict=True)
    ideal = [1 / sum(1 / seconds for seconds in alone) for alone in rounds]
    return paired(ideal, samples["paceline"])


def _ddp(samples: dict[str, Any]) -> str:
    return f"DDP's best buckets ({samples['bucket_mb'] or 'its default of 25'} MiB)"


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


JUDGES: dict[str, Callable[[Any], list[Result]]] = {
    judge.__name__: judge for judge in (uneven, language, short, even, checkpoint, recovery)
}


def main() -> None:
    samples = {}
    # Fresh ranks for each case, or it would inherit the exchange that was tuned for the last.
    for case in chosen_cases(__doc__, JUDGES):
        print(f"Timing the {case} case, which takes a few minutes", flush=True)
        # The ranks lower their quotas themselves, once they have imported torch.
        with cluster([Node(link=LINK, cores=1.0) for _ in UNEVEN_CORES]) as nodes:
            samples[case] = nodes.run(["-m", "bench.balance.rank", case])[0]
    publish("balance", [row for case in samples for row in JUDGES[case](samples[case])], samples)


if __name__ == "__main__":
    main()
