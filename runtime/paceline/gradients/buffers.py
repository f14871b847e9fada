"""Keeping a model's buffers alike on all ranks, as DDP does.

A buffer that a rank has given another shape or type since `prepare` is that rank's own, like a
cache or the hidden state of its rows, and is left alone.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from paceline.collectives import communicator
from paceline.collectives.plan import LIBRARY, MIB
from paceline.common.log import logger
from paceline.compat import internals
from paceline.gradients import checksums
from paceline.gradients.replication import copy_from
from paceline.job.peers import Peers

# A larger one travels in every step only if the first step changed it.
_SMALL = MIB


@dataclass(frozen=True)
class _Buffer:
    """Looked up each time, since a forward pass may put a new tensor in its place."""

    module: nn.Module
    attribute: str
    kind: tuple[torch.Size, torch.dtype, torch.device]

    def now(self) -> Tensor | None:
        tensor = getattr(self.module, self.attribute, None)
        return tensor.data if tensor is not None and _kind(tensor) == self.kind else None


class Buffers:
    """The methods that share are collective."""

    def __init__(self, model: nn.Module, peers: Peers) -> None:
        self._peers = peers
        self.find(model)

    def find(self, model: nn.Module) -> None:
        self._all = {
            f"{path}.{name}".lstrip("."): _Buffer(module, name, _kind(tensor))
            for path, module in model.named_modules()
            for name, tensor in module.named_buffers(recurse=False)
            if tensor.layout is torch.strided and tensor.numel() and all(tensor.stride())
        }
        self._rows: list[_Row] | None = None

    def have_changed(self) -> bool:
        """Since they were last shared. Most never do, such as masks and tables of positions."""
        return self._rows is None or any(row.has_changed() for row in self._rows)

    def after_exchange(self, src: int) -> None:
        """After the first call, the host waits for nothing."""
        if self._rows is None:
            self._rows = self._choose() if self._all else []
        for row in self._rows:
            row.share(src, is_src=src == self._peers.rank)

    def share_all(self, src: int) -> None:
        if self._all:
            copy_from(src, self._intact().values())

    def _intact(self) -> dict[str, Tensor]:
        """Those that no rank has made its own."""
        own = {name: t for name, buffer in self._all.items() if (t := buffer.now()) is not None}
        everywhere = set.intersection(*self._peers.gather(set(own)))
        return {name: tensor for name, tensor in own.items() if name in everywhere}

    def _choose(self) -> list["_Row"]:
        intact = self._intact()
        changed = checksums.differing(intact, self._peers)
        unusual = [n for n in changed if not isinstance(self._all[n].module, internals.BatchNorm)]
        if unusual and self._peers.rank == 0:
            logger.warning(
                "buffer %r is computed from each rank's share, so it differs from that of one "
                "process. After each step, all ranks take it from the one with the largest share.",
                unusual[0],
            )
        alike: dict[object, list[_Buffer]] = {}
        for name, tensor in intact.items():
            if tensor.nbytes < _SMALL or name in changed:
                alike.setdefault((tensor.dtype, tensor.device.type), []).append(self._all[name])
        return [_Row(buffers) for buffers in alike.values()]


class _Row:
    """Buffers of one type, which travel as one. It holds the last values that all agreed on."""

    def __init__(self, buffers: list[_Buffer]) -> None:
        self._buffers = buffers
        tensors = [tensor for buffer in buffers if (tensor := buffer.now()) is not None]
        self._flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        parts = self._flat.split([tensor.numel() for tensor in tensors])
        self._views = [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)]

    def has_changed(self) -> bool:
        found = zip(map(_Buffer.now, self._buffers), self._views, strict=True)
        return not all(tensor is None or torch.equal(tensor, view) for tensor, view in found)

    def share(self, src: int, *, is_src: bool) -> None:
        found = zip(map(_Buffer.now, self._buffers), self._views, strict=True)
        pairs = [(tensor, view) for tensor, view in found if tensor is not None]
        tensors, views = [tensor for tensor, _ in pairs], [view for _, view in pairs]
        if pairs and is_src:
            internals.copy_all(views, tensors)
        communicator.for_tensors([self._flat]).broadcast(self._flat, src, LIBRARY)
        if pairs and not is_src:
            internals.copy_all(tensors, views)


def _kind(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device
