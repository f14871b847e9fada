"""Giving each of a model's parameters to one rank, without ever holding them all."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.collectives import communicator
from paceline.collectives.plan import LIBRARY
from paceline.common.log import logger
from paceline.compat import fsdp2, operators
from paceline.compat.owned import Owned
from paceline.gradients import ddp
from paceline.gradients.attached import is_prepared
from paceline.gradients.replication import check_alike
from paceline.job import sharded
from paceline.job.session import Session
from paceline.sharding import gathering, initial
from paceline.sharding.gathering import Gatherer
from paceline.sharding.plan import Plan, rounded


def divide(
    session: Session,
    model: nn.Module,
    units: Sequence[nn.Module],
    dtype: torch.dtype | None,
    moments: float,
) -> None:
    """Collective. Parameters that have an owner keep it."""
    peers = session.peers
    _check(model, units)
    check_alike(model, peers)
    if len({tuple(each) for each in peers.gather(_names(model, units))}) > 1:
        raise ValueError("every rank must name the same units")
    new = [parameter for parameter in model.parameters() if not isinstance(parameter, Owned)]
    if peers.size > 1:
        gathering.follow(model, units)
    owners = _owners(session, model, units, new, dtype, moments)
    empty = peers.from_first([parameter.is_meta for parameter in new])
    operators.forget_weak_references(model)
    for parameter, owner, is_empty in zip(new, owners, empty, strict=True):
        _move(session, parameter, owner, _type_of(parameter, dtype), is_empty=is_empty)
    for parameter in new if peers.size > 1 else ():
        session.part(Gatherer).enrol(parameter)  # type: ignore[arg-type]
    unset = [parameter for parameter, is_empty in zip(new, empty, strict=True) if is_empty]
    initial.fill(model, [*unset, *initial.move_buffers(session, model)])


def _check(model: nn.Module, units: Sequence[nn.Module]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    parts = {*model.modules()}
    for unit in units:
        if not (isinstance(unit, nn.Module) and unit in parts):
            raise ValueError(f"each unit must be a module of the model, but one is {unit!r:.60}")
        if type(unit).forward is nn.Module.forward:
            raise ValueError(f"a {type(unit).__name__} is never called. Pass its parts as units.")
    if ddp.within(model) or fsdp2.shards(model) or any(map(fsdp2.is_fsdp1, parts)):
        raise ValueError("shard_model does the work of DDP and FSDP. Pass it the plain model.")
    if any(map(is_prepared, parts)):
        raise ValueError("the model is already prepared. Call shard_model before prepare.")
    if sharded.within(model):
        raise ValueError("a model with embedding tables cannot also be sharded")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is lazy. Run one batch before shard_model.")
        if type(parameter) not in (nn.Parameter, Owned) or parameter.layout is not torch.strided:
            raise TypeError(
                f"parameter {name!r} is a {type(parameter).__name__} in {parameter.layout}. Only "
                "plain, dense parameters can be sharded."
            )


def _names(model: nn.Module, units: Sequence[nn.Module]) -> list[str]:
    chosen = {*units}
    return [name for name, module in model.named_modules() if module in chosen]


def _owners(
    session: Session,
    model: nn.Module,
    units: Sequence[nn.Module],
    new: Sequence[Tensor],
    dtype: torch.dtype | None,
    moments: float,
) -> list[int]:
    def nbytes(parameters: Iterable[Tensor]) -> int:
        return sum(each.numel() * _type_of(each, dtype).itemsize for each in parameters)

    def state(parameter: Tensor) -> int:
        return int(nbytes([parameter]) * (2 + moments if parameter.requires_grad else 1))

    def of_unit(unit: nn.Module) -> tuple[int, int]:
        """The bytes of its parameters, and of those that train."""
        own = {p for member in gathering.members(unit) for p in member.parameters(recurse=False)}
        return nbytes(own), nbytes(p for p in own if p.requires_grad)

    peers, device, sizes = session.peers, session.device, [*map(state, new)]
    taken, working = -_freed(new, device.place), 0
    if peers.size > 1:
        reduction = session.part(Gatherer).reduction
        working = _working_bytes(of_unit(model), [*map(of_unit, units)])
        taken += reduction.promised + working
    # The scheduler needs these most if the model is refused.
    session.progress.sharded_bytes = sum(map(state, model.parameters()))
    session.progress.unit_bytes = working
    plan = Plan(session, device, sum(sizes), taken=taken)
    owners = plan.assign(sizes)
    if missing := plan.missing():
        rooms = ", ".join(rounded(max(room, 0)) for room in plan.rooms)
        raise MemoryError(
            f"the model does not fit: {rounded(missing)} of memory is missing. Its state takes "
            f"{rounded(sum(sizes))}, and beside the units in use the ranks have room for {rooms}. "
            "Add workers or memory, name smaller units, or freeze parameters before shard_model."
        )
    if peers.size > 1:
        held = (p for p, owner in zip(new, owners, strict=True) if owner == peers.rank)
        reduction.promised += plan.held[peers.rank] - nbytes(held)
        if peers.rank == 0 and new:
            logger.info("the model's %s of state is divided: %s", rounded(sum(sizes)), plan)
    return owners


def _working_bytes(root: tuple[int, int], units: Sequence[tuple[int, int]]) -> int:
    """What every rank needs beside its own part and the activations.

    That is a unit and the next, and its gradients as they come, as they wait and as they travel.
    """
    unit = max((2 * whole + 3 * trained for whole, trained in units), default=0)
    whole, trained = root
    return whole + trained + max(trained, unit)


def _freed(parameters: Sequence[Tensor], place: torch.device) -> int:
    """The memory that they hold now. That of a mapped file does not count as taken."""
    storages = {p.untyped_storage() for p in parameters if p.device == place}
    return sum(storage.nbytes() for storage in storages if storage.resizable())


def _type_of(parameter: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    is_cast = parameter.is_floating_point() and not isinstance(parameter, Owned)
    return dtype if dtype and is_cast else parameter.dtype


@torch.no_grad()
def _move(
    session: Session, parameter: Tensor, owner: int, dtype: torch.dtype, *, is_empty: bool
) -> None:
    """It gets rank 0's values, and stays the same object, so ties and optimisers still hold it."""
    peers, place = session.peers, session.device.place
    is_needed = owner == peers.rank or not is_empty
    own = torch.empty_like(parameter, dtype=dtype, device=place if is_needed else "meta")
    if is_empty:
        initial.mark(own)
    else:
        if peers.rank == 0:
            own.copy_(parameter)
        if owner:
            communicator.for_tensors([own]).broadcast(own, 0, LIBRARY)
    moved: Any = own
    if peers.size > 1:
        own = own if owner == peers.rank else torch.empty_like(own, device="meta")
        moved = Owned(own, owner, session.part(Gatherer), place)
    moved = nn.Parameter(moved, parameter.requires_grad)
    vars(moved).update(vars(parameter))
    try:
        torch.utils.swap_tensors(parameter, moved)
    except RuntimeError as error:
        raise ValueError(
            "something still uses the model's parameters, such as an output with its graph. Call "
            "shard_model before the model is called or compiled."
        ) from error
