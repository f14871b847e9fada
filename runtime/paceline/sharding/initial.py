"""First values for the tensors of a model that was built on the meta device."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.compat import shards
from paceline.gradients.replication import copy_from
from paceline.job.session import Session

_UNSET = 0xFE
"""No script means a tensor of such bytes. As a float it is huge, or no number."""

_INITIALISERS = "reset_parameters", "_reset_parameters"
_DONE = "_is_hf_initialized"


def mark(tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        tensor.untyped_storage().fill_(_UNSET)  # type: ignore[attr-defined]
    return tensor


def move_buffers(session: Session, model: nn.Module) -> list[Tensor]:
    """Collective. Every rank keeps all, on its device. Returns those that have no values."""
    place, buffers = session.device.place, [*model.buffers()]
    moved = {
        each: mark(torch.empty_like(each, device=place)) if each.is_meta else each.to(place)
        for each in buffers
    }
    for module in model.modules():
        for name, buffer in [*module.named_buffers(recurse=False, remove_duplicate=False)]:
            setattr(module, name, moved[buffer])
    copy_from(0, moved.values())
    empty = session.peers.from_first([buffer.is_meta for buffer in buffers])
    return [moved[buffer] for buffer, is_empty in zip(buffers, empty, strict=True) if is_empty]


@torch.no_grad()
def fill(model: nn.Module, unset: Sequence[Tensor]) -> None:
    """Collective. Run the modules' own initialisers, as constructing them would have."""
    if not unset:
        return
    for initialise in _initialisers(model, {*unset}, set()):
        initialise()
    model.register_forward_pre_hook(_Refusal(), prepend=True)


def _initialisers(module: Any, unset: set[Tensor], seen: set[nn.Module]) -> Iterator[Any]:
    """None that would overwrite values which the script has given."""
    if module in seen:
        return
    seen.add(module)
    is_blank = all(parameter in unset for parameter in module.parameters())
    if hasattr(module, "initialize_weights"):  # A Hugging Face model.
        yield functools.partial(_as_hugging_face, module, unset)
        return
    for child in module.children():
        yield from _initialisers(child, unset, seen)
    if is_blank and any(tensor in unset for tensor in (*module.parameters(), *module.buffers())):
        yield from [getattr(module, name) for name in _INITIALISERS if hasattr(module, name)][:1]


def _as_hugging_face(model: Any, unset: set[Tensor]) -> None:
    """One that names a checkpoint may be meant to have its weights, so it gets no random ones."""
    drawn = set() if model.name_or_path else unset
    for module in model.modules():
        vars(module)[_DONE] = not drawn.issuperset(module.parameters())
    model.initialize_weights()
    for module in model.modules():
        vars(module)[_DONE] = not (unset - drawn).intersection(module.parameters())


class _Refusal:
    """A hook for a model's first call."""

    def __init__(self) -> None:
        self._has_looked = False

    def __call__(self, model: nn.Module, _: object) -> None:
        if self._has_looked:
            return
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            own = shards.local(tensor)
            if own.numel() and own.layout is torch.strided and _is_marked(own):
                raise ValueError(
                    f"{name!r} was on the meta device, and still has no values. After shard_model, "
                    "load them with load_state_dict, or set them with torch.nn.init. A Hugging "
                    "Face model gets its weights from from_pretrained, or from initialize_weights."
                )
        self._has_looked = True


def _is_marked(tensor: Tensor) -> bool:
    least, most = tensor.reshape(-1).view(torch.uint8).aminmax()
    return bool(least == most == _UNSET)
