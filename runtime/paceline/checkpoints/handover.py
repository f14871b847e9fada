"""Giving one member's state to those that lack it, without the disk."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.checkpoints.snapshot import load_state, state_of
from paceline.hardware import devices
from paceline.job.peers import Peers


class Standing(NamedTuple):
    """What a member brings to a new group."""

    epoch: int | None = None
    """That in which its script is. A newcomer's is in none yet."""
    step: int | None = None
    """Its last whole step, if it can go back to one."""
    is_like_first: bool = True
    """Whether it has all that the old rank 0 kept."""
    obstacle: str | None = None


def choose(standings: Sequence[Standing]) -> tuple[int, list[int]] | str:
    """Whose state counts and who needs it, or else why training cannot go on.

    The earliest step counts, so that every script runs each later one with all its peers.
    """
    if obstacle := next(filter(None, (each.obstacle for each in standings)), None):
        return obstacle
    if len({each.epoch for each in standings} - {None}) > 1:
        return "the ranks are in different epochs"
    able = [
        (s.step, rank) for rank, s in enumerate(standings) if s.step is not None and s.is_like_first
    ]
    if not able:
        return "no rank has the whole state of a step in this epoch"
    step, source = min(able)
    needy = [r for r, s in enumerate(standings) if s.step != step or not (r or s.is_like_first)]
    return source, needy


def hand_over(items: Mapping[str, Any], peers: Peers, source: int, needy: Sequence[int]) -> None:
    """Collective. A rank changes nothing until all has arrived."""
    if not needy:
        return
    packer = _Packer(file := io.BytesIO())
    if peers.rank == source:
        packer.dump({name: (state_of(item), _unsaved(item)) for name, item in items.items()})
    outline = peers.from_rank(source, file.getvalue())
    for tensor in packer.tensors:
        on_host = tensor if tensor.is_cpu else devices.of(tensor.device).read(tensor)
        peers.send(_bytes_of(on_host.contiguous()), needy)
    if peers.rank in needy:
        for name, (state, buffers) in _Unpacker(outline, peers, source).load().items():
            load_state(items[name], state)
            for path, buffer in _unsaved(items[name]).items():
                if path in buffers and buffers[path].shape == buffer.shape:
                    buffer.data = buffers[path].to(buffer.device)


def _unsaved(item: Any) -> dict[str, Tensor]:
    """The buffers that `state_dict` leaves out. `prepare` makes them alike too."""
    if not isinstance(item, nn.Module):
        return {}
    saved = item.state_dict().keys()
    return {name: buffer for name, buffer in item.named_buffers() if name not in saved}


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Packer(pickle.Pickler):
    """Tensors travel by themselves, so that the sender needs no second copy of its state."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.layout is torch.strided and value.numel()):
            return None
        self.tensors.append(value.detach())
        return tuple(value.shape), value.dtype


class _Unpacker(pickle.Unpickler):
    def __init__(self, outline: bytes, peers: Peers, source: int) -> None:
        super().__init__(io.BytesIO(outline))
        self._peers, self._source = peers, source

    def persistent_load(self, kind: Any) -> Tensor:
        tensor = torch.empty(kind[0], dtype=kind[1], device="cpu")
        self._peers.receive(_bytes_of(tensor), self._source)
        return tensor
