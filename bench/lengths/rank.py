"""One rank of the benchmark of shares by cost."""

import functools
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence

from bench.gpu import lengths
from bench.harness import fastest
from bench.language import llama
from bench.lengths import LONGEST, RANKS, SHARE
from bench.ranks import limit_own_cpu, report
from bench.trainers import EVEN_CORES, UNEVEN_CORES
from bench.trainers.contender import Contender, join_ranks, race
from bench.trainers.job import Job
from bench.trainers.scripts import run_trainer, trainer_options

STEPS, ROUNDS = 5, 5
_VOCABULARY, _FIXED_LENGTH = 1024, 160
_PASSES = 2, 4, 8
_BUCKET_MB = 1
"""The model has 2.6 MiB of gradients, so in a larger bucket none would travel during backward."""


def collate(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


def script(known: list[int], job: Job, *, passes: int = 2, strategy: str = "random") -> None:
    job.run_unedited()
    drawn, dice = random.Random(0).choices(known, k=job.steps * SHARE * RANKS), torch.Generator()
    shapes = [(min(length, LONGEST),) for length in drawn]
    data = [{"input_ids": torch.randint(1, _VOCABULARY, s, generator=dice)} for s in shapes]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            per_device_train_batch_size=SHARE // passes,
            gradient_accumulation_steps=passes,
            train_sampling_strategy=strategy,
            **trainer_options(job, folder),
        )
        model = llama(2, 128, 384, _VOCABULARY)
        run_trainer(job, transformers.Trainer(model, arguments, collate, data))


def peer(known: list[int], steps: int, rounds: int, **options: Any) -> Contender:
    run = functools.partial(script, known, **options)
    return Contender(
        run, with_paceline=False, steps=steps, rounds=rounds, bucket_mb=_BUCKET_MB, untimed=0
    )


def best_passes(known: list[int]) -> int:
    tried = {n: peer(known, 3, 3, passes=n, strategy="batch_rebalance") for n in _PASSES}
    best = fastest({n: contender.epoch for n, contender in tried.items()}, rounds=3)
    for contender in tried.values():
        contender.finish()
    return best


def with_paceline(known: list[int], steps: int, rounds: int) -> Contender:
    run = functools.partial(script, known)
    return Contender(run, with_paceline=True, steps=steps, rounds=rounds, untimed=0)


def on_lengths(known: list[int]) -> dict[str, Any]:
    """The first epoch of each is set apart. All go through the same samples in every epoch."""
    passes, rounds = best_passes(known), 1 + ROUNDS
    contenders = {
        "stock": peer(known, STEPS, rounds),
        "rebalance": peer(known, STEPS, rounds, passes=passes, strategy="batch_rebalance"),
        "paceline": with_paceline(known, STEPS, rounds),
    }
    seconds = race(contenders, rounds)
    later = {name: seconds[name][1:] for name in contenders}
    return {**later, "start": seconds["paceline"][0], "passes": passes}


def on_one_length() -> dict[str, list[float]]:
    known, rounds = [_FIXED_LENGTH], 3 + 21
    contenders = {"stock": peer(known, 2, rounds), "paceline": with_paceline(known, 2, rounds)}
    seconds = race(contenders, rounds)
    return {name: seconds[name][3:] for name in contenders}


if __name__ == "__main__":
    rank, (case, *files) = join_ranks(), sys.argv[1:]
    limit_own_cpu(UNEVEN_CORES[rank] if case == "unequal" else EVEN_CORES)
    named: dict[str, str | None] = {Path(file).stem: file for file in files}
    named = named or {"generated": None}
    if case == "fixed":
        report(on_one_length())
    else:
        report({name: on_lengths(lengths.read(file)) for name, file in named.items()})
    limit_own_cpu(None)
    dist.barrier()
