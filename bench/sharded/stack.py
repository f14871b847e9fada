"""One rank that trains a plain stack of layers under AdamW, for the cases about memory."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import paceline
from bench.ranks import report
from bench.sharded import LAYER_BYTES

WIDTH, STEPS = int((LAYER_BYTES / 4) ** 0.5), 4


def stack(layers: int, width: int) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))


def sharded(layers: int, width: int) -> nn.Module:
    """No rank ever holds all of it."""
    with torch.device("meta"):
        model = stack(layers, width)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))  # type: ignore[attr-defined]
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, 1 / width)
    return model


def owned(layers: int, width: int) -> nn.Module:
    with torch.device("meta"):
        model = stack(layers, width)
    return paceline.shard_model(model, model)


def train(way: str, layers: int, width: int) -> None:
    model: Any = {"fsdp": sharded, "shard_model": owned}.get(way, stack)(layers, width)
    loader: Any = DataLoader(torch.ones(6 * STEPS, width), 6)  # type: ignore[arg-type]
    optimizer: Any = torch.optim.AdamW(model.parameters(), fused=True)
    if way in ("shard_model", "shard_optimizer"):
        model, loader = paceline.prepare(model, loader)
    if way == "shard_optimizer":
        optimizer = paceline.shard_optimizer(optimizer)
    if way in ("ddp", "zero"):
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
    if way == "zero":
        optimizer = ZeroRedundancyOptimizer([*model.parameters()], torch.optim.AdamW, fused=True)
    for batch in loader:
        model(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=way in ("fsdp", "shard_model"))  # Others have buckets.
    dist.barrier()


def save(layers: int) -> dict[str, int]:
    model, loader = paceline.prepare(sharded(layers, WIDTH), DataLoader(torch.ones(12, WIDTH), 6))  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        paceline.checkpoint(loader, {"optimizer": optimizer}, directory=folder[0])
        for batch in loader.steps(2):
            model(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
            before = _peak()
        extra = _peak() - before
        dist.barrier()
    return {"extra": extra, "part": 3 * layers * LAYER_BYTES // dist.get_world_size()}


def _peak() -> int:
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return next(int(row[1]) << 10 for row in rows if row[0] == "VmHWM:")


if __name__ == "__main__":
    paceline.init()
    way, layers = sys.argv[1], int(sys.argv[2])
    if way == "saving":
        report(save(layers))
    else:
        train(way, layers or 1, WIDTH if layers else 6)
