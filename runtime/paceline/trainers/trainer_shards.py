"""A Hugging Face Trainer over a model that `shard_model` has divided.

It writes and reads its usual files, so they serve any other run too. Whole tensors pass through
mapped files, whose pages the kernel takes back when it needs them.
"""

import functools
import mmap
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.common.attributes import replaced
from paceline.common.nested import tensors_in
from paceline.compat import libraries, operators, shards
from paceline.compat.owned import Owned

_ALIGNMENT = 64
_NEEDS = "_save _save_optimizer_and_scheduler _load_optimizer_and_scheduler"


def adapt(trainer: Any) -> None:
    if reason := libraries.obstacle("transformers", trainer, _NEEDS):
        raise RuntimeError(reason)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError("shard_model has divided the model already. Leave fsdp and deepspeed out.")
    changes: dict[str, Callable[..., None]] = {
        "save_model": _save_model,
        "_save_optimizer_and_scheduler": _save_optimiser,
        "_load_optimizer_and_scheduler": _load_optimiser,
    }
    for name, change in changes.items():
        setattr(trainer, name, functools.partial(change, trainer, getattr(trainer, name)))
    accelerator = trainer.accelerator
    accelerator.prepare_model = functools.partial(_prepare_model, accelerator.prepare_model)


def _prepare_model(stock: Callable[..., Any], model: Any, *args: Any, **options: Any) -> Any:
    """With its mixed precision, and without DDP."""
    own = {"evaluation_mode": True} if shards.has_owners(model) else {}
    return stock(model, *args, **options | own)


def _save_model(
    trainer: Any, stock: Any, output_dir: str | None = None, *args: Any, **options: Any
) -> None:
    model, save = trainer.model, trainer._save
    state = model.state_dict()
    wanted = _adapters(model, state) if hasattr(model, "peft_config") else state
    whole = _whole(trainer, state, wanted, output_dir or trainer.args.output_dir)
    with replaced(trainer, _save=lambda folder=None, state_dict=None: save(folder, whole)):
        stock(output_dir, *args, **options)


def _adapters(model: Any, state: dict[str, Any]) -> list[Any]:
    """All of its state that PEFT saves."""
    from peft import get_peft_model_state_dict

    return [get_peft_model_state_dict(model, state, name) for name in model.peft_config]


def _save_optimiser(trainer: Any, stock: Any, folder: str) -> None:
    state = trainer.optimizer.state_dict()
    whole = _whole(trainer, state, state, folder)
    with replaced(trainer.optimizer, state_dict=lambda: whole):
        stock(folder)


def _load_optimiser(trainer: Any, stock: Any, folder: str | None) -> None:
    optimiser, load = trainer.optimizer, torch.load
    load_state = optimiser.load_state_dict

    def load_mapped(*args: Any, **options: Any) -> Any:
        options |= {"map_location": "cpu", "mmap": True}
        return load(*args, **options)

    def load_own(saved: dict[str, Any]) -> None:
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        live = (parameter for group in optimiser.param_groups for parameter in group["params"])
        for number, parameter in zip(numbers, live, strict=False):
            if number in saved["state"]:
                own = functools.partial(_divided_like, parameter.detach())
                saved["state"][number] = operators.map_only(Tensor, own, saved["state"][number])
        load_state(saved)

    with replaced(torch, load=load_mapped), replaced(optimiser, load_state_dict=load_own):
        stock(folder)


def _divided_like(parameter: Tensor, saved: Tensor) -> Tensor:
    if not saved.ndim:
        return saved.clone()
    return parameter.new_empty(saved.shape, dtype=saved.dtype).copy_(saved)


def _whole(trainer: Any, state: Any, wanted: Any, folder: str) -> Any:
    """Collective. For the ranks that save: `state`, with the values of what is in `wanted` too."""
    owned = {shards.identity(t): t for t in tensors_in(wanted) if isinstance(t, Owned)}
    arriving = (tensor.full_tensor() for tensor in owned.values())
    try:
        values = _mapped(arriving, Path(folder)) if trainer.args.should_save else []
    finally:
        for _ in arriving:  # The others must not be left waiting if the disk is full.
            pass
    found = dict(zip(owned, values, strict=False))
    return operators.map_only(Owned, lambda t: found.get(shards.identity(t), t), state)


def _mapped(tensors: Iterator[Tensor], folder: Path) -> list[Tensor]:
    """Copies that lie in a file without a name. Each has a storage of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    places = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor in tensors:
            places.append((file.tell(), tensor.shape, tensor.dtype))
            file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        file.flush()
        memory = mmap.mmap(file.fileno(), 0) if places else b""
    return [
        torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=start).view(shape)
        if shape.numel()
        else torch.empty(shape, dtype=dtype)
        for start, shape, dtype in places
    ]
