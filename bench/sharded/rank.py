"""One rank of the timed cases: the trainers' language model, with each layer a unit of FSDP2."""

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


def script(batch: int, job: Job) -> None:
    data, model, ranks = job.data()[: job.steps * batch], llama(), dist.get_world_size()
    mesh = dist.init_device_mesh("cpu", (ranks,))  # type: ignore[attr-defined]
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    loader: Any = DataLoader(data, batch // ranks, sampler=DistributedSampler(data))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    if job.with_paceline:
        model, loader = paceline.prepare(model, loader)
    for _ in range(job.epochs):
        job.pause()
        for inputs in loader:
            model(**inputs).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    job.pause()


def against_stock(cores: float | None, batch: int, *, steps: int, rounds: int) -> dict[str, Any]:
    limit_own_cpu(cores)
    make = functools.partial(
        Contender, functools.partial(script, batch), steps=steps, rounds=rounds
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
    else:
        report(against_stock(None, 6, steps=2, rounds=5))
    limit_own_cpu(None)
    dist.barrier()
