"""One optimiser step of a Hugging Face Trainer, whose samples may be computed on any rank.

Only the gradients' sum over the ranks has to be kept. So the step's rows are dealt by their cost,
if its loss is seen to follow from theirs. Or else whole micro-batches are, if they call no peer and
leave nothing in the model. Otherwise each rank runs its own, and lends rows.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paceline.balance.assignment import Size
from paceline.common.attributes import replaced
from paceline.common.nested import tensors_in
from paceline.compat import internals, shards
from paceline.job.waiting import OwnCollectives
from paceline.lending.calls import IGNORED, LABELS
from paceline.reporting import verdict
from paceline.reporting.process import report
from paceline.sampling.deal import Pieces
from paceline.trainers.attribution import Attribution
from paceline.trainers.redealing import Dealt, Redealer
from paceline.trainers.run import Run
from paceline.trainers.splitting import Objection, Splitter
from paceline.trainers.units import MicroBatches, Units, Work

_FINE_ENOUGH = 4
"""With so many accumulated batches, dealing them beats lending their rows."""

_PATIENCE = 3
"""After so many steps in a row whose rows could not be merged, another way is taken."""

_REST = 8
"""After so many steps in a row in which dealing gains nothing, only one in so many is tried."""

_COMPARISONS = 3
"""The most in one step."""


class Inputs(Mapping[str, Tensor]):
    """Stands where the Trainer expects one batch. It only counts the values in it."""

    def __init__(self, pieces: Pieces, dealt: Sequence[Dealt] = ()) -> None:
        self.pieces, self.dealt = pieces, dealt

    def __getitem__(self, name: str) -> Tensor:
        pairs = zip(self.pieces.batches, self.pieces.samples, strict=True)
        found = [batch[name].reshape(-1)[: None if n and self.dealt else 0] for batch, n in pairs]
        return torch.cat(found)

    def __iter__(self) -> Iterator[str]:
        first = self.pieces.batches[0]
        return (name for name in first if isinstance(first[name], Tensor))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in [*self]


class Stepper:
    def __init__(self, trainer: Any, run: Run, piece: int, *, has_own_step: bool) -> None:
        """`has_own_step` if code of the script's runs in a micro-batch, beside the model's."""
        assert run.parts and run.same_loss
        self._same_loss = run.same_loss
        self._trainer, self._run, self._parts, self._piece = trainer, run, run.parts, piece
        self._training_step: Callable[..., Tensor] = trainer.training_step
        self._backward: Callable[..., None] = trainer.accelerator.backward
        self._peers, self._clock, self._divider = run.peers, run.loop.clock, run.parts.divider
        self._redealer = Redealer(run.session, self._divider.costs)
        self._attribution = Attribution(trainer)
        self._is_sharded = shards.within(trainer.model_wrapped)
        self._steps = self._misses = self._undealt = 0
        self._calls_peers = self._is_dealt = False
        self._passes = 1
        self._sizes: Iterator[Size] = iter(())
        self._losses: list[Tensor] = []
        self._thread: int | None = None
        """The one that is in a micro-batch."""
        self._state: object = None
        """The model's, before the step in which whole micro-batches are watched."""
        alone, arguments = run.peers.size == 1, trainer.args
        may_move = not has_own_step and (alone or arguments.average_tokens_across_devices)
        is_fine = arguments.gradient_accumulation_steps >= min(max(piece, 2), _FINE_ENOUGH)
        self._may_deal_whole = may_move and is_fine and not (alone or self._is_sharded)
        self._splitter: Splitter | None = None
        if may_move and piece > 1:
            self._splitter = Splitter(trainer, run.peers, self._divider.device)
        elif not self._may_deal_whole:
            self._parts.lend()
        if may_move and not (alone or self._is_sharded):
            run.session.part(OwnCollectives).listen(self._on_collective)
        if not alone:
            run.session.part(OwnCollectives).listen(self._see_shared_rows)

    def batch_samples(self, pieces: Pieces, passes: int, device: Any) -> tuple[list[Any], Any]:
        """Collective. The Trainer counts its passes, so it gets as many. The last holds all."""
        self._passes, self._steps = passes, self._steps + 1
        pairs = [*zip(pieces.batches, pieces.samples, strict=True)]
        counted = [batch if samples else _without_labels(batch) for batch, samples in pairs]
        tokens = self._trainer._get_num_items_in_batch(counted, device)
        self._same_loss.tokens = tokens
        self._same_loss.keeps_batches |= self._steps > 1  # Later ones may be cut into pieces.
        # In the first step a model may fill its caches.
        looks = self._steps > 1 and (self._undealt < _REST or not self._undealt % _REST)
        if self._splitter:
            self._splitter.begin_step(self._steps - 1)
        units = self._units([batch for batch, n in pairs if n], tokens) if looks else None
        lockstep = len(pairs) if self._is_sharded else None
        apart = self._attribution.needs_owners_apart
        dealt = self._redealer.deal(units, lockstep, apart=apart) if units else None
        self._undealt = self._undealt + 1 if dealt is None and (units or not looks) else 0
        self._is_dealt, self._divider.growth = dealt is not None, self._redealer.growth_of(dealt)
        self._sizes = iter(units.sizes if units and dealt is None else ())
        if dealt is None and self._parts.current.is_stock and all(pieces.samples):
            return pieces.batches, tokens
        if dealt is None:
            own, sizes = [self._peers.rank], self._sizes
            dealt = [Dealt(Work(batch, next(sizes, None), n > 0), own) for batch, n in pairs]
        idle = [Dealt(Work(pieces.batches[0], None, 0), [])] * ((lockstep or 1) - len(dealt))
        return [*[Inputs(pieces)] * (passes - 1), Inputs(pieces, [*dealt, *idle])], tokens

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(inputs, Inputs):
            loss = self._train_on(model, Work(inputs, next(self._sizes, None)), *args, **kwargs)
        elif inputs.dealt:
            loss = self._own_part(self._train_on_all(model, inputs.dealt, *args, **kwargs))
        else:
            loss = torch.zeros((), device=self._trainer.args.device)
        self._losses.append(loss)
        return loss

    def end_step(self) -> None:
        """Collective."""
        if self._losses:
            report(loss=sum(self._losses))
            self._losses.clear()
        state, self._state = self._state, None
        if not state:
            return
        is_kept = not self._calls_peers and state == _state_of(self._trainer.model)
        if all(self._peers.gather(is_kept)):
            self._begin("whole micro-batches are dealt to the ranks by their cost")
        else:
            self._fall_back()

    def _units(self, batches: list[Any], tokens: Any) -> Units | None:
        """Collective. None unless all ranks' can be dealt."""
        if self._splitter:
            rows = self._rows(self._splitter, batches, tokens)
            if self._splitter:
                return rows
        if self._may_deal_whole and not self._divider.by_cost:
            self._state = _state_of(self._trainer.model)
        elif self._may_deal_whole:
            if not self._agree(whole := MicroBatches(batches)):
                return whole
            self._fall_back()
        return None

    def _rows(self, splitter: Splitter, batches: list[Any], tokens: Any) -> Units | None:
        for left in reversed(range(_COMPARISONS + 1)):
            objection = self._agree(rows := splitter.rows(batches, tokens))
            if objection != Objection.NEEDS_COMPARISON or not left:
                break
            with self._clock.pause():
                if not splitter.compare(self._steps, int(self._divider.costs.speeds.argmax())):
                    objection = Objection.FOR_GOOD
                    break
        self._misses = self._misses + 1 if objection else 0
        if objection == Objection.FOR_GOOD or self._misses == _PATIENCE:
            self._fall_back()
        if objection or isinstance(rows, Objection):
            return None
        self._begin(
            "each step's samples are dealt by their cost, in pieces that give the micro-batches' "
            f"loss and gradient within {max(splitter.difference, 1e-16):.0e}"
        )
        return rows

    def _agree(self, units: Units | Objection) -> Objection:
        most, growth = max(self._parts.current.shares), self._divider.room / self._piece
        units = Objection.FOR_GOOD if self._calls_peers else units
        return self._redealer.agree(units, most, growth)

    def _begin(self, way: str) -> None:
        if not self._divider.by_cost:
            self._divider.by_cost = True
            verdict.moves(self._run.session.progress, way)

    def _fall_back(self) -> None:
        """Collective. From rows to whole micro-batches, and from those to lending."""
        self._may_deal_whole &= self._splitter is not None
        self._splitter, self._divider.by_cost = None, False
        if not self._may_deal_whole:
            self._parts.lend()

    def _train_on(self, model: Any, work: Work, *args: Any, **kwargs: Any) -> Tensor:
        self._thread = threading.get_ident()
        self._clock.split(work.size)
        try:
            return self._training_step(model, work.batch, *args, **kwargs).detach()
        finally:
            self._thread = None
            self._clock.split(None)

    def _train_on_all(
        self, model: Any, dealt: Sequence[Dealt], *args: Any, **kwargs: Any
    ) -> Tensor:
        """Returns the loss of each rank's samples, as far as this one has computed them.

        A run that was resized keeps its first number of ranks, in the Trainer's eyes too.
        """
        accelerator, size = self._trainer.accelerator, self._peers.size
        ranks = sum(self._counts()) / self._passes
        losses = torch.zeros(size, device=self._trainer.args.device)
        for number, (work, owners) in enumerate(dealt):
            # FSDP would hold whole gradients back, for which there may be no room.
            exchanges = number == len(dealt) - 1 or self._is_sharded
            with (
                contextlib.nullcontext() if exchanges else accelerator.no_sync(model),
                replaced(accelerator, backward=self._scaled(work.factor * size / ranks)),
                replaced(accelerator.state, num_processes=round(ranks) or 1),
                self._attribution.watching(),
            ):
                loss = self._train_on(model, work, *args, **kwargs)
            if work.factor:
                self._attribution.add(losses, loss * (work.factor * size / ranks), owners)
        return losses

    def _scaled(self, factor: float) -> Callable[..., None]:
        if factor == 1:
            return self._backward
        return lambda loss, **options: self._backward(loss * factor, **options)

    def _counts(self) -> list[int]:
        """Each rank's stock micro-batches in this step."""
        return [-(-share // self._piece) for share in self._parts.current.shares]

    def _own_part(self, losses: Tensor) -> Tensor:
        """Collective. What this rank would have summed, which the Trainer logs."""
        sums = self._peers.start_gather(losses.tolist())().sum(0)
        is_even = len(set(self._counts())) == 1
        return losses.new_tensor(sums[self._peers.rank] if is_even else sums.mean())

    def _see_shared_rows(self, group: object, *arguments: object) -> None:
        """Metrics are numbers, or lists of them. Rows are such as other ranks' negatives."""
        is_own = group is dist.group.WORLD and self._thread == threading.get_ident()
        if is_own and any(t.ndim > 1 and t.is_floating_point() for t in tensors_in(arguments)):
            self._same_loss.keep_size("its step gathers the other ranks' rows")

    def _on_collective(self, group: object, *_: object) -> None:
        # Backward may run in another thread, and there Paceline's own groups carry the gradients.
        in_backward, here = internals.in_backward(), threading.get_ident()
        is_own = group is dist.group.WORLD if in_backward else self._thread == here
        self._calls_peers |= bool(self._thread and is_own)
        if self._calls_peers and self._is_dealt:
            raise RuntimeError(
                "a micro-batch has begun to call the other ranks, which now run different numbers "
                "of them. Make that call in every step, or in none."
            )


def _state_of(model: nn.Module) -> object:
    """A value that changes if a forward pass leaves anything in the model."""
    held = [v for m in model.modules() for n, v in vars(m).items() if n != "_parameters"]
    numbers = [value for value in held if type(value) in (int, float)]
    return numbers, [(t.untyped_storage(), internals.version(t)) for t in tensors_in(held)]


def _without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    labels = [name for name in LABELS if isinstance(batch.get(name), Tensor)]
    return {**batch, **{name: torch.full_like(batch[name], IGNORED) for name in labels}}
