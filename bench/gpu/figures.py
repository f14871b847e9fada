"""The figures that a case's samples give."""

from collections.abc import Iterator
from statistics import median

from bench.gpu.settings import Samples
from bench.harness import Result, paired


def overhead(name: str, samples: Samples) -> Iterator[Result]:
    step, host = samples["even"]["step"], samples["even"]["host"]
    yield Result(
        f"{name}_overhead",
        paired(step["paceline"], step["ddp"]) - 1,
        f"{samples['ranks']} ranks, even shares: extra step time over DDP",
    )
    yield Result(
        f"{name}_host_time_vs_ddp",
        paired(host["paceline"], host["ddp"]),
        "the host's time to queue that step, over DDP's",
    )
    yield Result(
        f"{name}_exchange_fraction",
        1 - paired(step["no_exchange"], step["ddp"]),
        "the part of DDP's step that it saves under no_sync",
    )
    if "checkpointed" in step:
        yield Result(
            f"{name}_wait_for_sum",
            paired(step["checkpointed"], step["paceline"]) - 1,
            "extra step time in a job that can save or regroup, whose host waits for the sum",
        )


def gain(name: str, samples: Samples) -> Iterator[Result]:
    for case, key, how in (
        ("balanced", name, "the GPUs as they are"),
        ("slowed", f"{name}_one_slowed", "one GPU slowed by a delay kernel"),
    ):
        step = samples[case]["step"]
        speedup = paired(step["ddp"], step["paceline"])
        yield Result(key, speedup, f"{how}: DDP's step time over Paceline's")


def trainer(name: str, samples: Samples) -> Iterator[Result]:
    step, options = samples["step"], samples["options"]
    source = "" if samples["settings"]["lengths"] else "generated lengths, "
    for who in options:
        if who != "paceline":
            yield Result(
                f"{name}_vs_{who}",
                paired(step[who], step["paceline"]),
                f"{source}{samples['ranks']} rank(s): the stock step ({_describe(options[who])}) "
                f"over ours ({_describe(options['paceline'])})",
            )
    for who in options:
        padding = median(samples["padding"][who])
        yield Result(f"{name}_padding_{who}", padding, "the part of its tokens that is padding")


def _describe(options: Samples) -> str:
    return f"{options['batching']}, {options['passes']} micro-batch(es)"
