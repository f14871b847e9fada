"""Paceline against the stock Hugging Face Trainer and against DDP, on this machine's GPUs.

Every case has ranks of its own and a deadline, and its figures are written when it ends. Name some
cases to run only those.
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import asdict

import torch

from bench.gpu.cases import Case, for_machine
from bench.gpu.machine import gpu_names, rank_env
from bench.gpu.settings import Samples
from bench.harness import Result, chosen_cases, publish, record
from bench.ranks import run_here
from lab.shell import LabError


def run(cases: Sequence[Case], gpus: Sequence[str]) -> list[str]:
    """Returns the names of the cases that failed. With no `gpus`, it runs on the CPU."""
    devices = ", ".join(sorted(set(gpus))) or "the CPU"
    results: list[Result] = []
    samples: Samples = {"gpus": gpus, "failed": {}}
    record("gpu", results, samples)  # Or an earlier run's figures could pass for this one's.
    deadline = time.monotonic()
    for case in cases:
        deadline += case.seconds  # What one case does not use is left to the next.
        seconds = deadline - time.monotonic()
        print(f"Running {case.name}, for at most {seconds:.0f} s", flush=True)
        try:
            samples[case.name] = measure(case, len(gpus), seconds)
        except LabError as error:
            samples["failed"][case.name] = str(error)
            print(f"{case.name} failed, because {error}", file=sys.stderr, flush=True)
        else:
            for result in case.figures(case.name, samples[case.name]):
                results.append(result)
                print(f"{result.key} = {result.value:.3g} on {devices}: {result.case}", flush=True)
        record("gpu", results, samples)
    publish("gpu", results, samples)
    return list(samples["failed"])


def measure(case: Case, gpus: int, seconds: float) -> Samples:
    # A checkpoint folder would make a Trainer save, and the next one resume.
    common = {"PACELINE_BACKEND": "nccl" if gpus else "gloo", "PACELINE_CHECKPOINT_DIR": ""}
    envs = [rank_env(rank, case.ranks, gpus) | common for rank in range(case.ranks)]
    start = time.monotonic()
    first, *_ = run_here(["-m", case.module, case.settings.to_json()], envs, seconds)
    return {"settings": asdict(case.settings), "seconds": time.monotonic() - start, **first}


def main() -> None:
    gpus = gpu_names()
    smallest = min(torch.cuda.get_device_properties(n).total_memory for n in range(len(gpus)))
    cases = {case.name: case for case in for_machine(len(gpus), smallest >> 30)}
    if failed := run([cases[name] for name in chosen_cases(__doc__, cases)], gpus):
        sys.exit(f"These cases gave no figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
