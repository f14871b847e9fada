"""The gradient strategies' common part for sharded models, and that of `shard_model`."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline.common.attributes import replaced
from paceline.compat import shards
from paceline.gradients.attached import attach
from paceline.gradients.buffers import Buffers
from paceline.gradients.replica import Watcher
from paceline.gradients.replication import check_alike, copy_from
from paceline.job.seams import DrawnBatch
from paceline.job.session import Session
from paceline.sharding.gathering import Gatherer


class ShardedModel:
    """Constructing it is collective."""

    def __init__(self, model: nn.Module, session: Session, batch: DrawnBatch) -> None:
        self._session, self._batch = session, batch
        self.watchers: list[Watcher] = []
        check_alike(model, session.peers)
        tensors = *model.parameters(), *model.buffers()
        copy_from(0, [tensor for tensor in tensors if not shards.is_divided(tensor)])
        self._buffers = Buffers(model, session.peers)
        attach(model, "forward", functools.partial(self._forward, model.forward))
        # Holding gradients back would take the memory that sharding saves.
        attach(model, "no_sync", contextlib.nullcontext)

    def share_buffers(self, src: int) -> None:
        self._buffers.share_all(src)

    def _forward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (self.watchers and torch.is_grad_enabled()):
            return run(*args, **kwargs)
        with contextlib.ExitStack() as watching:
            for watcher in self.watchers:
                watching.enter_context(watcher.before_forward((args, kwargs)))
            output = run(*args, **kwargs)
        for watcher in self.watchers:
            watcher.after_forward((args, kwargs), output)
        return output


class OwnedModel(ShardedModel):
    """Its gradients are summed as they come. This only says how each rank's are weighted."""

    def __init__(self, model: nn.Module, session: Session, batch: DrawnBatch) -> None:
        super().__init__(model, session, batch)
        self._gatherer = session.part(Gatherer)
        self._gatherer.reduction.batch = weakref.ref(batch)

    def before_step(self) -> None:
        self._gatherer.reduction.batch = weakref.ref(self._batch)
        self._session.progress.gathered_bytes = self._gatherer.gathered_bytes

    def fenced(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, whatever would need the other ranks raises."""
        return replaced(self._gatherer, is_fenced=True)
