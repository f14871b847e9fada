"""Finding out by its numbers whether a loss is a sum of one term for each sample.

Such a loss gives the same total for two batches after they have swapped some rows. So it is
computed again on four batches of the step's shape. That shows whatever joins samples, in the loop
or in the model, and detached or not.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.common.attributes import replaced
from paceline.common.log import logger
from paceline.common.nested import leaves
from paceline.compat import operators, shards
from paceline.gradients import ddp
from paceline.gradients.attached import attach
from paceline.guards.losses import Losses
from paceline.guards.tape import Tape
from paceline.hardware.devices import Device
from paceline.job.seams import DrawnBatch, StepParticipant
from paceline.job.session import Session
from paceline.lending import comparison
from paceline.lending.calls import Call, UnfitError
from paceline.lending.dry_run import DryRun, Traits
from paceline.lending.padding import Padding
from paceline.lending.sites import Callee, first_sites
from paceline.sampling import randomness
from paceline.sampling.deal import Pieces
from paceline.sampling.divider import Weight

Tell = Callable[[str], None]
"""Hears what follows "the loss"."""

_KEEPING_NOTHING = "accelerate.", "peft.", "torch.", "transformers."
"""Any other's hook may have kept a part of the script's call, which a replay would overwrite."""

_LEAST_GAP = 1e-5
"""Of the loss. Sums over many values round by more than their type's precision."""


class Replay:
    """One step's loss as a function of its batch. For a sharded model, `mixes` is collective."""

    def __init__(
        self, roots: Sequence[nn.Module], session: Session, device: Device, weight: Weight | None
    ) -> None:
        self.session, self._device, self._weight = session, device, weight
        self.is_collective = any(map(shards.within, roots))
        self._recording = contextlib.ExitStack()
        self._tape: Tape | None = None
        self._batch: Call | None = None
        self._is_recording = False
        self._traits: list[Traits] = []
        self.may_pad = False
        """Whether a batch's padding may follow its samples, and must then count for nothing."""
        for root in roots:
            for name, module in first_sites(w.module if (w := ddp.within(root)) else root):
                callee = Callee(name, module, root, device)
                around = functools.partial(self._call, callee)
                attach(module, callee.entry, operators.uncompiled(around, callee.call))

    def start(self, batch: Any) -> None:
        self.drop()
        with contextlib.suppress(UnfitError):
            call = Call.of((batch,), {}, self._device.place)
            self._batch = call.with_rows(call.rows, lambda _, tensor: tensor.detach().clone())
            self._tape, self._is_recording = Tape(_rows_of(call)), True
            self._recording.enter_context(self._tape.recording())

    def drop(self) -> None:
        self._recording.close()
        self._tape, self._batch, self._traits, self._is_recording = None, None, [], False

    def mixes(self, loss: Tensor, samples: int, *, surely: bool) -> bool:
        """Raises `UnfitError` if that cannot be told, or told `surely`."""
        self._recording.close()
        self._is_recording = False
        try:
            with torch.no_grad():
                batch = self._checked_batch(samples, surely)
                for copied in 1, 2:  # Copies of one row have no spread, which a loss may divide by.
                    totals = self._totals(loss, batch, copied)
                    self._go_on()
                    if self._agree(all(map(math.isfinite, totals))):
                        break
                else:
                    raise _AgreedError("is not finite on other rows")
                refilled = self._refilled(loss, batch) if self.may_pad else totals[0]
        except UnfitError as error:
            if not isinstance(error, _AgreedError):
                self._agree(False)
            raise
        gaps = sum(totals[:2]) - sum(totals[2:]), refilled - totals[0]
        gap = max(map(abs, gaps)) / (max(map(abs, totals)) or 1)
        if gap <= max(torch.finfo(loss.dtype).eps, _LEAST_GAP):
            return False
        # At one shape a row's bits seldom depend on the others, but they may.
        if any(gap <= comparison.noise(each, self._device.place) ** 2 for each in self._traits):
            raise UnfitError("mixes the samples of a batch, or else rounds coarsely")
        return True

    def _checked_batch(self, samples: int, surely: bool) -> Call:
        batch = self._batch
        if not (batch and batch.rows == samples > 1):
            raise UnfitError("takes its samples in something other than the rows of tensors")
        if surely and any(tensor.shape[1:2] == (samples,) for tensor in batch.tensors):
            raise UnfitError("may take its samples along another axis")
        if self._weight and len([*leaves(batch.arguments())]) > len(_rows_of(batch)):
            raise UnfitError("may have a weight that does not follow the rows")
        return batch

    def _totals(self, loss: Tensor, batch: Call, copied: int) -> list[float]:
        assert self._tape
        play, own, totals = self._tape.towards(loss), [*range(batch.rows)], []
        # Copies of the last rows have other statistics than the batch.
        other = [own[-1 - place % copied] for place in own]
        some = batch.rows // 4 | 1  # Odd and under half, so that pairs of rows are parted.
        for places in own, other, own[:some] + other[some:], other[:some] + own[some:]:
            mixed = batch.select(places)
            weight = float(self._weight(*mixed.arguments()[0])) if self._weight else 1.0
            with randomness.aside():
                totals.append(weight * play(_rows_of(mixed)))
        return totals

    def _refilled(self, loss: Tensor, batch: Call) -> float:
        """The loss with other values in the padding."""
        assert self._tape
        padding = Padding.guess(batch)
        with randomness.aside():
            found = self._tape.towards(loss)(
                _rows_of(padding.refilled(batch) if padding else batch)
            )
        self._go_on()
        return found if math.isfinite(found) else math.inf

    def _call(self, callee: Callee, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The model's call is one entry, so that it may be compiled, sharded or lent."""
        if not (self._is_recording and self._tape) or operators.is_watched():
            return call(*args, **kwargs)
        with replaced(self, _is_recording=False), operators.unwatched():
            output = call(*args, **kwargs)
            try:
                makers = (getattr(hook, "__module__", "") for *_, hook in callee.hooks())
                if not all(maker.startswith(_KEEPING_NOTHING) for maker in makers):
                    raise UnfitError("has hooks")
                given = Call.of(args, kwargs, self._device.place)
            except UnfitError as error:
                self._tape.note(call, None, output, f"comes from a model that {error}")
                return output
            run = DryRun(callee.module, callee.call, callee.root, self._device.place)
            self._traits.append(run.traits)
            again = functools.partial(self._call_again, callee, run, replace(given, tensors=[]))
            self._tape.note(again, given.tensors, output)
        return output

    def _call_again(self, callee: Callee, run: DryRun, call: Call, tensors: list[Tensor]) -> Any:
        self._go_on()
        with contextlib.ExitStack() as synced:  # These give the same at any number of ranks.
            for layer in callee.module.modules():
                if isinstance(layer, nn.SyncBatchNorm):
                    synced.enter_context(replaced(layer, training=False))
            try:
                return run.forward(replace(call, tensors=tensors)).build()
            except UnfitError as error:
                raise UnfitError(f"comes from a model that {error}") from None

    def _go_on(self) -> None:
        if not self._agree(True):
            raise _AgreedError("cannot be computed again on another rank")

    def _agree(self, own: bool) -> bool:
        return all(self.session.peers.gather(own)) if self.is_collective else own


def _rows_of(call: Call) -> list[Tensor]:
    return [*itertools.compress(call.tensors, call.has_rows)]


class _AgreedError(UnfitError):
    """All ranks know of it."""


class MixingGuard(StepParticipant):
    """Looks at the first loss of steps 1, 4, 16 and so on, since a term may start late."""

    def __init__(
        self,
        replay: Replay,
        batch: DrawnBatch,
        on_fault: Tell,
        on_doubt: Tell | None,
        rests: Callable[[], bool],
    ) -> None:
        """With no `on_doubt`, the script has the benefit of it."""
        self._replay, self._batch, self._session = replay, batch, replay.session
        self._on_fault, self._on_doubt, self._rests = on_fault, on_doubt, rests
        self._losses = self._session.part(Losses)
        self._steps, self._due = 0, 1

    def after_draw(self, batch: Any) -> None:
        self._steps += 1
        shares = self._batch.shares
        if self._steps < self._due or self._rests() or max(shares) < 2:
            return
        # On a slow rank it would cost several steps.
        is_fastest = self._session.peers.rank == shares.index(max(shares))
        is_chosen = is_fastest or self._on_doubt or self._due == 1
        if self._replay.is_collective or (is_chosen and self._batch.at_once > 1):
            self._replay.start(batch.batches[0] if isinstance(batch, Pieces) else batch)
            self._losses.listen(self._check)
        else:
            self._due = 4 * self._steps

    def before_update(self, optimiser: Optimizer) -> None:
        self.between_steps()

    def between_steps(self) -> None:
        self._losses.forget(self._check)
        self._replay.drop()

    leave_pass = leave_look = between_steps

    def _check(self, loss: Tensor) -> None:
        self._due, clock = 4 * self._steps, self._session.clock
        try:
            with clock.aside() if clock else contextlib.nullcontext():
                samples, surely = self._batch.at_once, not self._on_doubt
                mixes = not self._rests() and self._replay.mixes(loss, samples, surely=surely)
        except UnfitError as error:
            (self._on_doubt or functools.partial(logger.debug, "the loss %s"))(str(error))
            return
        finally:
            self.between_steps()
        if mixes:
            self._on_fault(
                "mixes the samples of a batch, as by a statistic, a choice among them, a count of "
                "their tokens or the padding that they share"
            )
