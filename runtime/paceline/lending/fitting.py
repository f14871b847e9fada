"""Calls that a small rank cannot hold. It computes them in pieces, and each again in backward.

No peer takes part, so this serves from the first step. The script gets the whole call's outputs,
and the pieces rest on the same comparison as loans do, made on as many rows as fit.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from paceline.balance.shares import UNLIMITED
from paceline.common.log import logger
from paceline.common.nested import tensors_in
from paceline.compat import graphs, internals, operators, shards
from paceline.gradients.attached import attach
from paceline.hardware.devices import Device
from paceline.job.session import Session
from paceline.job.updates import Updates
from paceline.lending import comparison, joining
from paceline.lending.calls import Call, Flat, UnfitError, flatten
from paceline.lending.comparison import Proof
from paceline.lending.dry_run import DryRun
from paceline.lending.sites import Callee, first_sites, is_due
from paceline.sampling.deal import evenly
from paceline.sampling.memory import USABLE, free_bytes

_ROWS_TO_COMPARE = 16
_LEAST_FOR_ACTIVATIONS = 0.1
"""Of the free memory. The optimiser may keep less than is set aside for it."""

_thread = threading.local()


def fit(session: Session, roots: Sequence[nn.Module], device: Device, most: int) -> None:
    """Collective. A rank as large as the largest is left alone: there the batch is the script's."""
    free = session.peers.gather(own := free_bytes(device, session.world.local_size))
    if (own < USABLE * max(free) or most < UNLIMITED) and not any(map(shards.within, roots)):
        budget = _Budget(session, roots, device, most)
        for root in roots:
            model = root.module if isinstance(root, DistributedDataParallel) else root
            for name, module in first_sites(model):
                _Fitted(name, module, root, device, budget, is_part=False)


def is_at_work() -> bool:
    """Whether this is a call that no peer makes: a piece, or a run that measures or compares."""
    return bool(getattr(_thread, "is_at_work", False))


class _Budget:
    """The memory for activations, which the calls before one backward pass share."""

    def __init__(
        self, session: Session, roots: Sequence[nn.Module], device: Device, most: int
    ) -> None:
        self.rank, self.most, self.held = session.world.rank, most, 0.0
        self.stock_rows = 1
        """Of the outermost call. A part may have several rows for each."""
        self.has_told = False
        self._free = functools.partial(free_bytes, device, session.world.local_size)
        self._trained = sum(p.nbytes for r in roots for p in r.parameters() if p.requires_grad)
        self._updates = session.part(Updates)
        self._updates_before, self._bytes = self._updates.count, 0.0

    @property
    def left(self) -> float:
        return max(self._bytes - self.held, 0)

    def revise(self) -> None:
        """Gradients are yet to come, and before the first update Adam's two moments too."""
        free, copies = self._free(), 1 if self._updates.count > self._updates_before else 3
        found = USABLE * free - copies * self._trained
        self._bytes = max(self._bytes, found, _LEAST_FOR_ACTIVATIONS * free)

    def hold(self, nbytes: float, output: Any) -> Any:
        self.held += nbytes
        for node in {tensor.grad_fn for tensor in tensors_in(output)} - {None}:
            node.register_prehook(lambda _: setattr(self, "held", 0.0))  # type: ignore[union-attr]
        return output


class _Fitted(Callee):
    """A module that cannot be taken in pieces gives way to its parts."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        root: nn.Module,
        device: Device,
        budget: _Budget,
        *,
        is_part: bool,
    ) -> None:
        super().__init__(name, module, root, device)
        self._budget, self._is_part, self._calls = budget, is_part, 0
        self._has_given_way = False
        self._proofs: dict[Hashable, Proof] = {}
        self._saved_per_value: dict[int, float] = {}
        """By the order of magnitude of a row's values, since attention grows faster than they."""
        attach(module, self.entry, operators.uncompiled(self._around, self.call))

    def _around(self, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # What the script's own checkpointing computes again must be the same both times.
        is_recomputed = operators.saves_through_hooks() or internals.in_backward()
        if is_recomputed or not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        if not self._is_part:
            rows = (len(tensor) for tensor in tensors_in((args, kwargs)) if tensor.ndim)
            self._budget.stock_rows = next(rows, 1) or 1
        try:
            with _at_work():
                fitted = 0.0 if self._has_given_way else self._in_pieces(plain, args, kwargs)
        except (UnfitError, joining.UndecidedError) as error:
            fitted = 0.0
            self._give_way(str(error) or "returns a mean whose divisor no comparison shows")
        if isinstance(fitted, Flat):
            return graphs.sealed(fitted.build())
        return self._budget.hold(fitted, plain(*args, **kwargs))

    def _in_pieces(self, plain: Callable[..., Any], args: Any, kwargs: Any) -> Flat | float:
        """The call's output, or if it is to be made whole, the bytes that it will hold."""
        call, budget = Call.of(args, kwargs, self._device.place), self._budget
        if not operators.is_watched():
            self._calls += 1
            if self._calls == 1 or is_due(self._calls):
                budget.revise()
                self._proofs.clear()
        each = self._saved_per_row(call)
        room = min(budget.left / each, budget.most * call.rows / budget.stock_rows)
        # Parts must leave room for the pieces of those that follow.
        if call.rows <= room and (not self._is_part or 2 * each * call.rows <= budget.left):
            return 0.0 if operators.is_watched() else each * call.rows
        if room < 1 and self.children(only_backbone=False):
            raise UnfitError("has rows of which not one fits")
        if not (proof := self._proof(call, int(room))):
            return 0.0
        count = min(math.ceil(call.rows / max(int(room), 1)), call.rows // proof.least)
        pieces = call.parts(evenly(call.rows, max(count, 1)))
        outputs = [self._recomputed(plain, piece) for piece in pieces]
        self._tell(pieces[0].rows, call.rows)
        return joining.join(proof.rules, pieces, outputs)

    def _saved_per_row(self, call: Call) -> float:
        values = sum(t.numel() for t, rows in zip(call.tensors, call.has_rows, strict=True) if rows)
        values, known = max(values // call.rows, 1), self._saved_per_value
        if (size := values.bit_length()) not in known and not operators.is_watched():
            self._refuse_hooks()
            comparison.check_divisible(call)
            # What does not grow with the rows, such as the casts of parameters, drops out.
            (two, _), (four, largest) = (self._saved(call, rows) for rows in (2, 4))
            known[size] = max((four - two) / 2 + largest / 2, 1) / values
        return known.get(size, max(known.values(), default=0)) * values or 1

    def _saved(self, call: Call, rows: int) -> tuple[int, int]:
        """The bytes kept for backward, and the most in one tensor, whose gradients come on top."""
        own = {p.untyped_storage() for p in self.module.parameters()}
        sizes: list[int] = []

        def note(tensor: Tensor) -> None:
            if tensor.layout is torch.strided and (memory := tensor.untyped_storage()) not in own:
                own.add(memory)
                sizes.append(memory.nbytes())

        def noting(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
                output = self.call(*args, **kwargs)
            own.clear()
            return output

        few = call.select([row % call.rows for row in range(rows)]).detached()
        DryRun(self.module, noting, self.root, self._device.place).forward(few)
        return sum(sizes), max(sizes, default=0)

    def _proof(self, call: Call, room: int) -> Proof | None:
        key = call.kind, self.settings()
        if key not in self._proofs and not operators.is_watched():
            self._refuse_hooks()
            few = call.part(0, min(max(room, 2), _ROWS_TO_COMPARE, call.rows)).detached()
            run = DryRun(self.module, self.call, self.root, self._device.place)
            proof = comparison.prove(run, few, None)
            if proof.normalises:
                raise UnfitError("has a BatchNorm")
            self._proofs[key] = proof
        return self._proofs.get(key)

    def _refuse_hooks(self) -> None:
        if any(any(operators.forward_hooks(module)) for module in self._modules):
            raise UnfitError("has a hook, which would see each piece twice")

    def _recomputed(self, plain: Callable[..., Any], piece: Call) -> Flat:
        settings = self.settings()

        def forward(*tensors: Tensor) -> Flat:
            if self.settings() != settings:
                raise RuntimeError(
                    f"the script changes {self} between its call and backward, so a rank with "
                    "little memory cannot compute it again. Lower the batch size."
                )
            args, kwargs = Flat(piece.skeleton, [*tensors]).build()
            with _at_work(), operators.without_reentrant_checkpoints():
                return flatten(plain(*args, **kwargs, **piece.layout))

        output: Flat = checkpoint(forward, *piece.tensors, use_reentrant=False)
        return output

    def _give_way(self, reason: str) -> None:
        if operators.is_watched():  # A comparison must leave the model as it was.
            return
        logger.debug("%s %s, so it is not taken in pieces", self, reason)
        self._has_given_way = True
        for name, part in self.children(only_backbone=False):
            _Fitted(name, part, self.root, self._device, self._budget, is_part=True)

    def _tell(self, rows: int, of: int) -> None:
        if not self._budget.has_told:
            self._budget.has_told = True
            logger.info(
                "rank %d has too little room for its batch, so it takes %s in pieces of %d of "
                "the %d rows, and computes each again in backward",
                *(self._budget.rank, self, rows, of),
            )


@contextmanager
def _at_work() -> Iterator[None]:
    before, _thread.is_at_work = is_at_work(), True
    try:
        yield
    finally:
        _thread.is_at_work = before
