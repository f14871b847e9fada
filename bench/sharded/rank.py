"""One rank of the timed cases: the trainers' language model, with each layer a unit."""

import functools
import sys
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

import paceline
from bench.language import BATCH, LLAMA
from bench.ranks import limit_own_cpu, report
from bench.trainers import EVEN_CORES, UNEVEN_CORES
from bench.trainers.contender import Contender, join_ranks, race
from bench.trainers.job import Job
from bench.trainers.scripts import in_fsdp, layers_of, own_loader, train
from paceline.sharding import plan

_MEMORY = 0.5, 1.0, 2.0


def script(memory: float, lends: bool, job: Job) -> None:
    """With a `memory`, `shard_model` is told that this rank has so many times the state free.

    A script that `lends` keeps its DistributedSampler. Otherwise Paceline gets the global batch.
    """
    if memory and job.with_paceline:
        model = job.language.model()
        state = 4 * sum(parameter.nbytes for parameter in model.parameters())
        vars(plan)["free_bytes"] = lambda *_: memory * state
        paceline.shard_model(model, layers_of(model))
    else:
        model = in_fsdp(job)
    loader = own_loader(job)
    if job.with_paceline:
        whole = DataLoader(job.data(), job.language.batch)
        model, loader = paceline.prepare(model, loader if lends else whole)
    train(job, model, loader)


def against_stock(
    cores: float | None,
    batch: int,
    memory: float = 0,
    *,
    lends: bool = True,
    steps: int,
    rounds: int,
) -> dict[str, Any]:
    limit_own_cpu(cores)
    run, language = functools.partial(script, memory, lends), replace(LLAMA, batch=batch)
    make = functools.partial(Contender, run, steps=steps, rounds=rounds, language=language)
    return race({"stock": make(with_paceline=False), "paceline": make(with_paceline=True)}, rounds)


if __name__ == "__main__":
    rank, case = join_ranks(), sys.argv[1]
    if case == "uneven":
        report(against_stock(UNEVEN_CORES[rank], BATCH, steps=3, rounds=7))
    elif case == "even":
        report(against_stock(EVEN_CORES, BATCH, steps=2, rounds=15))
    elif case in ("uneven_shards", "lending_shards"):
        cores, lends = UNEVEN_CORES[rank], case == "lending_shards"
        report(against_stock(cores, BATCH, _MEMORY[rank], lends=lends, steps=3, rounds=7))
    elif case == "even_shards":
        report(against_stock(EVEN_CORES, BATCH, max(_MEMORY), lends=False, steps=2, rounds=15))
    else:
        report(against_stock(None, 6, steps=2, rounds=5))
    limit_own_cpu(None)
    dist.barrier()
