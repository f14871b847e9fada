"""Paceline's overhead over DDP, and with several GPUs its gain, eager and compiled.

With one rank Paceline exchanges nothing, and there would be nothing to measure. So on one GPU, two
NCCL ranks take turns on it.
"""

import sys
from collections.abc import Iterator
from dataclasses import asdict

import torch

from bench.gpu.machine import gpu_names, rank_env
from bench.gpu.rank import Samples, Settings
from bench.harness import Result, paired, publish
from bench.ranks import run_here
from lab.shell import LabError

_TIMEOUT_SECONDS = 900


def run(settings: Settings, gpus: int) -> Samples:
    ranks = max(gpus, 2)
    backend = {"PACELINE_BACKEND": "nccl" if gpus else "gloo"}
    envs = [rank_env(rank, ranks, gpus) | backend for rank in range(ranks)]
    first, *_ = run_here(["-m", "bench.gpu.rank", settings.to_json()], envs, _TIMEOUT_SECONDS)
    return {"settings": asdict(settings), **first}


def results(samples: Samples) -> Iterator[Result]:
    for mode in ("eager", "compiled"):
        step, host = (samples[mode]["even"][clock] for clock in ("step", "host"))
        yield Result(
            f"{mode}_overhead",
            paired(step["paceline"], step["ddp"]) - 1,
            f"{samples['ranks']} ranks, even shares: extra step time over DDP",
        )
        yield Result(
            f"{mode}_host_time_vs_ddp",
            paired(host["paceline"], host["ddp"]),
            "the host's time to queue that step, over DDP's",
        )
        yield Result(
            f"{mode}_exchange_fraction",
            1 - paired(step["no_exchange"], step["ddp"]),
            "the part of DDP's step that it saves under no_sync",
        )
        for case, key, how in (
            ("balanced", "gain", "the GPUs as they are"),
            ("slowed", "gain_one_slowed", "one GPU slowed by a delay kernel"),
        ):
            if found := samples[mode].get(case):
                speedup = paired(found["step"]["ddp"], found["step"]["paceline"])
                yield Result(f"{mode}_{key}", speedup, f"{how}: DDP's step time over Paceline's")


def share_for(gpus: int) -> int:
    """Sequences per rank that leave the smallest GPU room for a share of twice as many."""
    smallest = min(torch.cuda.get_device_properties(index).total_memory for index in range(gpus))
    gibibytes = (smallest >> 30) // (2 if gpus == 1 else 1)
    return 16 if gibibytes >= 30 else 8 if gibibytes >= 18 else 4


def main() -> None:
    names = gpu_names()
    settings = Settings(gain=len(names) > 1, share=share_for(len(names)))
    try:
        samples = run(settings, len(names))
    except LabError as error:
        sys.exit(str(error))
    publish("gpu", list(results(samples)), {"gpus": names, **samples})


if __name__ == "__main__":
    main()
