"""One rank of the timed cases: the trainers' language model, with each layer a unit."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from bench.harness import interleave
from bench.language import BATCH, llama
from bench.ranks import limit_own_cpu, report
from bench.trainers import EVEN_CORES, UNEVEN_CORES
from bench.trainers.contender import Contender, join_ranks
from bench.trainers.scripts import Job
from paceline.reporting import process
from paceline.sharding import plan

_MEMORY = 0.5, 1.0, 2.0


def script(batch: int, memory: float, lends: bool, job: Job) -> None:
    """With a `memory`, `shard_model` is told that this rank has so many times the state free.

    A script that `lends` keeps its DistributedSampler. Otherwise Paceline gets the global batch.
    """
    data, model, ranks = job.data()[: job.steps * batch], llama(), dist.get_world_size()
    if memory and job.with_paceline:
        state = 4 * sum(parameter.nbytes for parameter in model.parameters())
        vars(plan)["free_bytes"] = lambda *_: memory * state
        paceline.shard_model(model, model.model.layers)
    else:
        mesh = dist.init_device_mesh("cpu", (ranks,))  # type: ignore[attr-defined]
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
    loader: Any = DataLoader(data, batch // ranks, sampler=DistributedSampler(data))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    if job.with_paceline:
        model, loader = paceline.prepare(model, loader if lends else DataLoader(data, batch))
    for _ in range(job.epochs):
        job.pause()
        for inputs in loader:
            model(**inputs).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    job.pause()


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
    make = functools.partial(
        Contender, functools.partial(script, batch, memory, lends), steps=steps, rounds=rounds
    )
    contenders = {"stock": make(with_paceline=False), "paceline": make(with_paceline=True)}
    epochs = {name: contender.epoch for name, contender in contenders.items()}
    seconds = interleave(epochs, rounds=rounds, warmup=0)
    for contender in contenders.values():
        contender.finish()
    return {**seconds, "shares": [rank.share for rank in process.current().ranks]}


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
