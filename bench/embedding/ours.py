"""Paceline as a contender, whole and with one part taken out."""

import functools
from typing import Any

import numpy as np
import torch.distributed as dist

import paceline
from bench.embedding.case import Clicks, Model, Trainer, skewed
from bench.embedding.sizes import CACHE_ROWS, DIM, FIELDS, IDS, LEARNING_RATE, STEPS, WORKERS
from paceline import embedding
from paceline.embedding.division import Division
from paceline.embedding.keys import Ints, Virtual, first_values, of_fields

SETTLE_STEPS = 40
"""Untimed. In them the cache fills, and the exchanges of rows and of dense gradients are chosen."""


class Paceline(Trainer):
    def __init__(self, data: Clicks, **options: Any) -> None:
        options = {"cache_rows": CACHE_ROWS, "ids": lambda batch: batch[0], **options}
        self.table = embedding.Embedding(DIM, fields=FIELDS, **options)
        model, loader = paceline.prepare(Model(self.table), data.loader())
        rows = embedding.SGD(model, lr=LEARNING_RATE)
        super().__init__(model, model.dense.parameters(), data, loader, rows.step)
        self._settled = self.table.statistics()
        self._steps = 0

    def run(self) -> float:
        self._steps += self.data.steps
        return super().run()

    def settle(self) -> None:
        for _ in range(SETTLE_STEPS // STEPS):
            self.run()
        self._settled, self._steps = self.table.statistics(), 0

    def figures(self) -> dict[str, Any]:
        """For each step since it settled, over all ranks."""
        now = self.table.statistics()
        figures = {name: (now[name] - self._settled[name]) / self._steps for name in now}
        return figures | {
            "rows": now["rows"],
            "hit_ratio": figures["hits"] / (figures["hits"] + figures["misses"]),
            "exchange": self.table._table.chooser.leader,
        }


def settled(**options: Any) -> Paceline:
    (trainer := filled(**options)).settle()
    return trainer


def filled(*, per_field: int = IDS, deduplicate: bool = True, **options: Any) -> Paceline:
    """With every row made beforehand, as the other contenders' are."""
    trainer = Paceline(Clicks(functools.partial(skewed, per_field)), **options)
    table = trainer.table._table
    if not deduplicate:
        table.virtual = _every_occurrence  # type: ignore[method-assign]
    shard = table.holding.current()
    values = first_values(np.arange(IDS), dim=DIM, seed=0, std=0.01)
    for start in range(0, per_field, IDS):
        for field in range(FIELDS):
            keys = of_fields(np.arange(start, start + IDS), np.array([field]))
            own = keys[shard.division.owners(keys) == dist.get_rank()]
            shard.insert(own, values[: len(own)])
    return trainer


def _every_occurrence(keys: Ints) -> Virtual:
    order = np.argsort(Division.even(WORKERS).owners(keys).astype(np.uint8), kind="stable")
    index = np.empty_like(order)
    index[order] = np.arange(len(keys))
    return Virtual(keys[order], index, order, np.arange(len(keys)))
