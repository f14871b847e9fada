"""The ways in, and what a run does besides training. Without Paceline, each is its own peer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

import paceline
from bench.trainers import scripts
from bench.trainers.job import Job
from bench.trainers.scripts import adamw, in_ddp, in_fsdp, layers_of, own_loader, train

_SHARDS = 12


def _one_process(job: Job, model: Any = None) -> tuple[Any, Any]:
    """Its peer is the same script written for DDP."""
    if not job.with_paceline:
        return in_ddp(job), own_loader(job)
    loader = DataLoader(job.data(), job.language.batch, shuffle=True)
    return paceline.prepare(model or job.language.model(), loader)


def plain(job: Job) -> None:
    train(job, *_one_process(job))


def stream(job: Job) -> None:
    def read(shards: list[int]) -> Iterator[Any]:
        for shard in shards:
            yield from rows[shard::_SHARDS]

    rows = [{name: tensor.tolist() for name, tensor in row.items()} for row in job.data()]
    data = datasets.IterableDataset.from_generator(read, gen_kwargs={"shards": [*range(_SHARDS)]})
    data = data.with_format("torch")
    if job.with_paceline:
        train(job, *paceline.prepare(job.language.model(), DataLoader(data, job.language.batch)))
    else:
        own = split_dataset_by_node(data, dist.get_rank(), dist.get_world_size())
        train(job, in_ddp(job), DataLoader(own, job.own_batch))


def unedited(job: Job) -> None:
    job.run_unedited()
    train(job, in_ddp(job), own_loader(job))


def fsdp(job: Job) -> None:
    job.run_unedited()
    train(job, in_fsdp(job), own_loader(job))


def shard_model(job: Job) -> None:
    if not job.with_paceline:
        return fsdp(job)
    model = job.language.model()
    return train(job, *_one_process(job, paceline.shard_model(model, layers_of(model))))


WAYS = {each.__name__: each for each in (plain, stream, unedited, fsdp, shard_model)}
WAYS |= scripts.SCRIPTS


def evaluation(job: Job) -> None:
    """An epoch is a pass without gradients, after 20 steps of training."""
    model, loader = _one_process(job)
    for _ in range(20 // job.steps):
        for batch in loader:
            model(**batch).loss.backward()
    if job.with_paceline:
        loader = paceline.split(DataLoader(job.data(), job.language.batch))
    model.eval()
    for _ in range(job.epochs):
        job.pause()
        with torch.no_grad():
            dist.all_reduce(sum(model(**batch).loss for batch in loader))
    job.pause()


def saving(job: Job) -> None:
    """Each step is saved. The peer's rank 0 calls `torch.save`, and every rank loads that."""
    model, loader = _one_process(job)
    optimizer, file = adamw(model), Path(job.folder or "", "stock.pt")
    if job.with_paceline:
        paceline.checkpoint(loader, {"optimizer": optimizer}, every_steps=1)
    elif file.exists():
        for each, state in zip((model, optimizer), torch.load(file), strict=True):
            each.load_state_dict(state)
    job.pause()
    count = job.epochs * job.steps
    for number, batch in enumerate(
        loader.steps(loader.step + count) if job.with_paceline else [*loader] * job.epochs, start=1
    ):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not (job.with_paceline or dist.get_rank()):
            torch.save([model.state_dict(), optimizer.state_dict()], file)
        if not number % job.steps:
            job.pause()
