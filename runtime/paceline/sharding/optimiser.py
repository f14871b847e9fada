"""The smallest case of owners: every rank keeps the parameters, and only their state is divided.

The optimiser is left as it is. It skips a parameter that has no gradient, so a rank hides those of
the others for the length of the step. New values are fetched, and state is saved, as `Owned`.
"""

import functools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.collectives.plan import MIB
from paceline.common.log import logger
from paceline.compat import operators, shards
from paceline.compat.owned import Owned
from paceline.hardware import devices
from paceline.job import sharded
from paceline.job.session import Session
from paceline.job.updates import before_update
from paceline.sharding import rehearsal
from paceline.sharding.gathering import Gatherer
from paceline.sharding.plan import Plan, rounded
from paceline.sharding.transfers import Fetch

_FETCHED_BYTES = 4 * MIB
"""At once. Two fetches are under way, and each needs a buffer."""


def divide(session: Session, optimiser: Optimizer) -> None:
    """Collective."""
    if not isinstance(optimiser, Optimizer):
        raise TypeError(f"pass a torch.optim.Optimizer, not a {type(optimiser).__name__}")
    if sharded.owners_of(optimiser):
        raise ValueError("the optimiser is already sharded")
    if any(map(shards.is_divided, _parameters(optimiser))):
        raise ValueError("this optimiser's state is sharded with its parameters already")
    state_per_byte = rehearsal.rehearse(optimiser)
    if session.peers.size > 1:
        Owners(optimiser, session, state_per_byte)


class Owners(sharded.OwnedState):
    """The rank that updates each of an optimiser's parameters. Constructing it is collective."""

    def __init__(self, optimiser: Optimizer, session: Session, state_per_byte: float) -> None:
        super().__init__(optimiser)
        self._optimiser, self._session, self._rank = optimiser, session, session.peers.rank
        trained = [parameter for parameter in _parameters(optimiser) if parameter.requires_grad]
        self._ownership = self._plan(trained, state_per_byte)
        self._keeper = session.part(Gatherer)
        self._owners: dict[Tensor, int] = {}
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._stepped: list[Tensor] = []
        self._reading = False
        self._assign([*trained, *optimiser.state])
        self._drop_others()
        if self._rank == 0:
            state = rounded(session.progress.sharded_bytes or 0)
            logger.info("the optimiser's %s of state is divided: %s", state, self._ownership)
        optimiser.register_step_pre_hook(before_update(self._before_update))
        optimiser.register_step_post_hook(self._after_update)
        optimiser.register_state_dict_pre_hook(self._refuse_a_part)
        optimiser.register_load_state_dict_post_hook(self._drop_others)
        # The gradients' allreduce gathers that much already.
        session.progress.gathered_bytes = 2 * sum(parameter.nbytes for parameter in trained)

    def own_state_dict(self) -> dict[str, Any]:
        self._reading = True
        try:
            return self._optimiser.state_dict()
        finally:
            self._reading = False

    def divided_state_dict(self) -> dict[str, Any]:
        own, state = self.own_state_dict(), dict[int, Any]()
        outline = operators.map_only(Tensor, _outline, own["state"])
        for owner, entries in enumerate(self._session.peers.gather(outline)):
            held = own["state"] if owner == self._rank else entries
            state |= operators.map_only(Tensor, functools.partial(self._as_state, owner), held)
        return own | {"state": state}

    def own_among(self, parameters: Sequence[Tensor]) -> list[bool]:
        self._assign(parameters)
        return [self._owners[parameter] == self._rank for parameter in parameters]

    def _plan(self, trained: list[Tensor], state_per_byte: float) -> Plan:
        session, nbytes = self._session, sum(parameter.nbytes for parameter in trained)
        shapes = zlib.crc32(repr([(p.shape, p.dtype) for p in trained]).encode())
        if len(set(session.peers.gather(shapes))) > 1:
            raise ValueError("every rank's optimiser must hold the same parameters, in one order")
        device = devices.of(trained[0].device) if trained else devices.HOST
        to_come = sum(parameter.nbytes for parameter in trained if parameter.grad is None)
        state = session.progress.sharded_bytes = int(state_per_byte * nbytes)
        return Plan(session, device, state, taken=to_come)

    def _assign(self, parameters: Iterable[Tensor]) -> None:
        """Those that are thawed or added later get an owner when they first need one."""
        if new := [p for p in dict.fromkeys(parameters) if p not in self._owners]:
            owners = self._ownership.assign([parameter.nbytes for parameter in new])
            self._owners.update(zip(new, owners, strict=True))

    def _before_update(self, optimiser: Optimizer) -> None:
        stepped = [parameter for parameter in _parameters(optimiser) if parameter.grad is not None]
        self._stepped = list(dict.fromkeys([*self._stepped, *stepped]))
        for parameter, own in zip(stepped, self.own_among(stepped), strict=True):
            if not own and parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_update(self, *_: Any) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient
        stepped, self._stepped = self._stepped, []
        arriving: list[tuple[Fetch, list[Tensor]]] = []
        for parts, owned in self._in_groups(stepped):
            arriving.append((Fetch(self._session, owned), parts))
            if len(arriving) > 1:
                _put(*arriving.pop(0))
        for last in arriving:
            _put(*last)

    def _in_groups(self, stepped: list[Tensor]) -> Iterator[tuple[list[Tensor], list[Owned]]]:
        parts, owned, nbytes = list[Tensor](), list[Owned](), 0
        for parameter in stepped:
            values = torch.atleast_1d(parameter.data)
            for part in values.chunk(values.nbytes // _FETCHED_BYTES + 1):
                if parts and (nbytes >= _FETCHED_BYTES or part.device != parts[0].device):
                    yield parts, owned
                    parts, owned, nbytes = [], [], 0
                parts.append(part)
                owned.append(self._owned(self._owners[parameter], part))
                nbytes += part.nbytes
        if parts:
            yield parts, owned

    def _owned(self, owner: int, tensor: Tensor) -> Owned:
        own = tensor if owner == self._rank else torch.empty_like(tensor, device="meta")
        place = self._session.device.place if tensor.is_meta else tensor.device
        return Owned(own, owner, self._keeper, place)

    def _as_state(self, owner: int, tensor: Tensor) -> Tensor:
        return self._owned(owner, tensor) if _is_large(tensor) else tensor

    def _drop_others(self, *_: Any) -> None:
        state = self._optimiser.state
        held = [parameter for parameter in _parameters(self._optimiser) if parameter in state]
        for parameter, own in zip(held, self.own_among(held), strict=True):
            if not own:
                del state[parameter]

    def _refuse_a_part(self, _: Optimizer) -> None:
        if not self._reading:
            raise RuntimeError(
                "each rank holds only a part of a sharded optimiser's state, so its state_dict "
                "would lose the rest. Give the optimiser to paceline.checkpoint."
            )


def _parameters(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def _put(fetch: Fetch, parts: list[Tensor]) -> None:
    fetch.wait()
    for number, part in enumerate(parts):
        if not fetch.layout.tensors[number].is_here:
            part.copy_(fetch.whole(number))


def _is_large(state: Tensor) -> bool:
    """Counts of steps and the like are saved whole."""
    return bool(state.ndim) and state.layout is torch.strided


def _outline(state: Tensor) -> Tensor:
    return state.to("meta" if _is_large(state) else "cpu")
