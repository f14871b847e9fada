"""TorchRec as a contender, with its fused SGD: by its default plan, and by others."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.embedding.case import Clicks, Model, Trainer
from bench.embedding.sizes import BATCH, DIM, FIELDS, IDS, LEARNING_RATE, WORKERS

PLANS = ("default", "table_wise", "column_wise")
"""Sharding by row and dropping repeated ids need CUDA. Replicating would sum the whole table."""

_NAMES = [f"field{number}" for number in range(FIELDS)]


def _torchrec(module: str = "") -> Any:
    """It is on the path only in the benchmark's ranks."""
    return importlib.import_module(f"torchrec.{module}".rstrip("."))


class Collection(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torchrec = _torchrec()
        tables = [
            torchrec.EmbeddingBagConfig(
                name=name, embedding_dim=DIM, num_embeddings=IDS, feature_names=[name]
            )
            for name in _NAMES
        ]
        self.tables = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self._features = torchrec.KeyedJaggedTensor
        self._lengths = torch.ones(BATCH // WORKERS * FIELDS, dtype=torch.int32)

    def forward(self, ids: Tensor) -> Any:
        return self.tables(self._features(_NAMES, ids.T.flatten(), lengths=self._lengths)).values()


def torchrec(plan: str) -> Trainer:
    model, data = Model(Collection()), Clicks()
    _torchrec("optim.apply_optimizer_in_backward").apply_optimizer_in_backward(
        torch.optim.SGD, model.table.parameters(), {"lr": LEARNING_RATE}
    )
    sharded = _torchrec("distributed").DistributedModelParallel(
        model, device=torch.device("cpu"), plan=None if plan == "default" else _plan(model, plan)
    )
    return Trainer(sharded, model.dense.parameters(), data, data)


def _plan(model: Model, kind: str) -> Any:
    planner = _torchrec("distributed.planner")
    only = planner.ParameterConstraints(sharding_types=[kind], min_partition=DIM // WORKERS)
    sharder = _torchrec("distributed.embeddingbag").EmbeddingBagCollectionSharder()
    return planner.EmbeddingShardingPlanner(
        topology=planner.Topology(WORKERS, "cpu", local_world_size=1),
        batch_size=BATCH // WORKERS,
        constraints=dict.fromkeys(_NAMES, only),
    ).collective_plan(model, [sharder], dist.group.WORLD)
