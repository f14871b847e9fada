"""Noticing state that goes from each batch to the next, row by row, like an RNN's hidden state.

A row's state lives on the rank that had that row, so such a run is exact only while the shares stay
as they are. They never change in the first steps, which is when this looks.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline.common.nested import tensors_in
from paceline.gradients.checksums import checksum
from paceline.gradients.replica import Replica
from paceline.guards.rebalancing import Rebalancing
from paceline.job.peers import Peers
from paceline.job.seams import DrawnBatch, StepParticipant
from paceline.sharding.strategy import ShardedModel

_STEPS = 3

_Fingerprint = tuple[float, ...]


class CarriedState(StepParticipant):
    """Finds a result of one batch's forward pass among what the next batch's reads."""

    def __init__(
        self,
        model: nn.Module,
        strategy: Replica | ShardedModel,
        batch: DrawnBatch,
        peers: Peers,
        rebalancing: Rebalancing,
    ) -> None:
        self._model, self._strategy, self._batch, self._peers = model, strategy, batch, peers
        self._rebalancing = rebalancing
        self._earlier: set[_Fingerprint] = set()
        self._latest: set[_Fingerprint] = set()
        self._steps = 0
        self._first: dict[int, Tensor] = {}
        self._first = {id(tensor): tensor for _, tensor in self._attributes()}
        strategy.watchers.append(self)

    def after_step(self, step: int) -> None:
        if self._latest:
            self._earlier, self._latest = self._latest, set()
        self._steps += 1
        if self._rebalancing.is_disabled or self._steps == _STEPS:
            self._strategy.watchers = [w for w in self._strategy.watchers if w is not self]
            self._first = {}

    def after_regroup(self) -> None:
        self._earlier, self._latest = set(), set()  # The next batch may be the last one again.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_forward(self, inputs: Any) -> contextlib.AbstractContextManager[Any]:
        if not self._earlier:
            return contextlib.nullcontext()
        if any(self._is_earlier(tensor) for tensor in tensors_in(inputs)):
            self._rebalancing.disable("an output of the last batch is an input to this one")
        kept = {id(t): name for name, t in self._attributes() if self._is_earlier(t)}
        # An attribute may be kept only to be looked at afterwards.
        return _Reads(kept, self) if kept else contextlib.nullcontext()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(self, inputs: Any, output: Any) -> None:
        results = (*tensors_in(output), *(tensor for _, tensor in self._attributes()))
        given = set(map(self._fingerprint, tensors_in(inputs)))
        self._latest |= set(map(self._fingerprint, results)) - given - {()}

    def note_read(self, name: str) -> None:
        self._rebalancing.disable(f"the model reads {name!r}, which it kept from the last batch")

    def _attributes(self) -> Iterator[tuple[str, Tensor]]:
        """Those that a forward pass made: the model had others in their place, or none."""
        for path, module in self._model.named_modules():
            held = {name: value for name, value in vars(module).items() if name != "_parameters"}
            for name, value in (held.pop("_buffers") | held).items():
                for tensor in tensors_in(value):
                    if not isinstance(tensor, nn.Parameter) and id(tensor) not in self._first:
                        yield f"{path}.{name}".lstrip("."), tensor

    def _is_earlier(self, tensor: Tensor) -> bool:
        return self._fingerprint(tensor) in self._earlier

    def _fingerprint(self, tensor: Tensor) -> _Fingerprint:
        """Empty unless it may hold a different state for each of this rank's samples."""
        share = self._batch.shares[self._peers.rank] if self._batch.shares else 0
        dense = tensor.layout is torch.strided and not tensor.is_nested
        if not (dense and tensor.is_floating_point() and tensor.numel() and share in tensor.shape):
            return ()
        return () if tensor.min() == tensor.max() else (*tensor.shape, *checksum(tensor).tolist())


class _Reads(TorchFunctionMode):
    def __init__(self, names: dict[int, str], guard: CarriedState) -> None:
        super().__init__()
        self._names, self._guard = names, guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._look((args, kwargs))
        return func(*args, **(kwargs or {}))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look(self, arguments: Any) -> None:
        for tensor in tensors_in(arguments):
            if name := self._names.get(id(tensor)):
                self._guard.note_read(name)
