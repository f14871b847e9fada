"""A table as the training thread sees it: lookups, gradients and the optimiser's step.

Whether a call is collective depends only on what all ranks share, never on a rank's own ids.
"""

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from paceline.collectives.communicator import CollectiveError, shared
from paceline.common.log import logger
from paceline.embedding import files, plan
from paceline.embedding.channel import Call, Channel
from paceline.embedding.device_rows import CachedRows, sum_rows, to_device
from paceline.embedding.exchange import AllToAll, Chooser, Delivery, Early, Method
from paceline.embedding.holding import Holding
from paceline.embedding.keys import Ints, Virtual
from paceline.embedding.on_device import Deduplicator
from paceline.embedding.plan import BatchPlan, PlanChoices
from paceline.embedding.shard import Patience, Shard
from paceline.embedding.stages import Booking, Stages
from paceline.hardware import devices
from paceline.hardware.clock import Clock
from paceline.job.seams import DataSource, DrawnBatch, Source
from paceline.job.session import Session
from paceline.job.sharded import Sharded, idle_rank_servers
from paceline.reporting.progress import TableProgress

Update = Callable[[int, Tensor, CachedRows], None]
"""Given the number of the step, it changes the rows by their gradients, which it may overwrite."""
_Change = Callable[[Tensor, CachedRows], None]


@dataclass(frozen=True)
class _Rest:
    """The end of a step, for rows that the next batch does not use. They are still pinned."""

    delivery: Delivery
    update: _Change
    next_batch: Booking


class _Tables:
    """A session's tables, by the numbers that all ranks know them by."""

    def __init__(self, session: Session) -> None:
        self._living: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        session.part(idle_rank_servers).append(weakref.WeakMethod(self._serving))

    def add(self, table: "Table") -> int:
        self._living[number := next(self._numbers)] = table
        return number

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        yield
        channel = Channel(shared(False))
        while True:
            call, number, counts = channel.announce(Call.IDLE, 0)
            if call is Call.IDLE:
                return
            self._living[number]._answer(np.empty(0, dtype=np.int64), counts)


class Table(Sharded):
    """One rank's side of an embedding table."""

    def __init__(
        self,
        session: Session,
        holding: Holding,
        keys_of: Callable[[Any], Ints] | None,
        methods: Sequence[Method],
    ) -> None:
        """`keys_of` gives the keys that a batch will look up."""
        self.holding, self._keys_of, self.chooser = holding, keys_of, Chooser(methods)
        self._session, self._number = session, session.part(_Tables).add(self)
        self.name = f"table {self._number}"
        self.looks_ahead, self.in_pass = keys_of is not None, False
        self.counts: tuple[TableProgress, ...] = ()
        self._deduplicator = Deduplicator(devices.HOST)
        self._host = Channel(shared(False))
        self._weight: Callable[[], float] = lambda: 1 / shared(False).transport.size
        self._clock: Clock | None = None
        self._held: list[BatchPlan] = []
        """Plans whose rows were handed out, and wait for the optimiser's step."""
        self._current: BatchPlan | None = None
        self._later: Sequence[Booking] = ()
        self._rest: _Rest | None = None
        self._ordered = self._begun = self._trusted_from = 0

    @classmethod
    def supply(
        cls,
        tables: Mapping[str, Self],
        source: DataSource,
        batch: DrawnBatch,
        clock: Clock,
    ) -> Source:
        for name, table in tables.items():
            table.name = name or table.name
            table._weight, table._clock = batch.gradient_weight, clock
        return Stages(source, list(tables.values()), table.holding.handle.device)

    def settle(self) -> None:
        """Collective. Finish the updates that are under way."""
        if rest := self._rest:
            self._rest = None
            self.holding.current().release(self._apply(rest.update, *rest.delivery.arrive()))

    def describe(self) -> dict[str, Any]:
        return self.holding.describe()

    def freeze(self) -> files.Frozen:
        self.settle()
        return files.Frozen(self.holding.current())

    def read_shards(self, description: dict[str, Any], stems: Sequence[Path]) -> None:
        self.vacate("be restored")
        self.holding.restore(description, stems)

    def vacate(self, purpose: str) -> None:
        """Before the shard is replaced."""
        if self.in_pass:
            raise RuntimeError(f"{self.name} cannot {purpose} inside a loop over the loader")
        self.settle()
        self._release(self._held)

    def virtual(self, keys: Ints) -> Virtual:
        if (device := devices.of(self.holding.handle.device)) is not self._deduplicator.device:
            self._deduplicator = Deduplicator(device)
        return self._deduplicator(keys)

    # For the stages.

    def order(self) -> PlanChoices | None:
        if not (self.holding.rule and self.holding.handle.requires_grad):
            return None
        shard = self._trainable_shard()
        if not self.looks_ahead:
            return None
        self._ordered += 1
        return PlanChoices(self._number, self.name, shard, self.chooser.pick(), Patience(True))

    def wanted_by(self, batch: Any) -> Virtual:
        assert self._keys_of is not None
        return self.virtual(self._keys_of(batch))

    def begin_batch(
        self, booking: Booking | None, later: Sequence[Booking], loading_seconds: float
    ) -> None:
        self.holding.counts.loading_stall_seconds += loading_seconds
        self._current, self._later = None, later
        self._keep_trained(Call.NEXT_BATCH)
        if self._rest and self._rest.next_batch is not booking:
            self.settle()
        if booking:
            self._begun += 1
            try:
                self._current = self._hand_out(booking.collect, self._begun > self._trusted_from)
            except BaseException:
                if not booking.plan.done():
                    booking.abandon()
                raise
        if self._rest:
            self._rest.delivery.start()
        if later:
            later[0].comes_next()

    def end_pass(self) -> None:
        self._current, self._later, self._begun, self.in_pass = None, (), self._ordered, False
        if self._rest and self._rest.delivery.started:  # So it needs nothing more of the others.
            with contextlib.suppress(CollectiveError):  # The next call raises it again.
                self.settle()

    # For the modules and optimisers.

    def train_on(self, keys: Ints) -> tuple[Tensor, Virtual, Callable[[Tensor], None]]:
        """Distinct rows, the keys in terms of them, and where their gradient goes."""
        held = self._current
        if held is None:
            self.settle()
            shard, method = self._trainable_shard(), self.chooser.pick()
            method = "alltoall" if method == "early" else method
            order = PlanChoices(self._number, self.name, shard, method, Patience(False))
            held = self._hand_out(lambda: plan.make(self._host, order, lambda: self.virtual(keys)))
            # This jumps the queue, so it may change rows that have already travelled early.
            self._trusted_from = self._ordered
        virtual = held.wanted.find(keys)
        if virtual is None:
            raise ValueError(
                f"{self.name} was asked for an id that its `ids` function did not return for the "
                "batch in hand. It must return every id that training looks up. Look up others "
                "under torch.no_grad(), or leave `ids` out."
            )
        assert held.rows is not None
        return held.rows, virtual, functools.partial(self._add_gradient, held)

    def read(self, keys: Ints) -> tuple[Tensor, Virtual]:
        """Collective. Like `train_on`, but it changes nothing."""
        wanted = self.virtual(keys)
        with self._timed():
            sends = self.holding.current().division.counts(wanted.distinct)
            counts = self._host.announce(Call.EVALUATE, self._number, sends)[2]
            rows, handle = self._answer(wanted.distinct, counts), self.holding.handle
        return to_device(rows, handle.device).to(handle.dtype), wanted

    def step(self, update: Update) -> None:
        """Collective."""
        self._keep_trained(Call.STEP)
        if not self._held:
            return
        self.holding.steps += 1
        change, last = functools.partial(update, self.holding.steps), self._held[-1]
        alone = len(self._held) == 1 and last is self._current
        with self._timed(last):
            if alone and self._later and isinstance(last.route, Early):
                self._step_in_two(last, last.route, change)
            else:
                self._step_at_once(change)
        self._held, self._current = [], None
        self._score(last)

    def drop_gradients(self) -> None:
        for held in self._held:
            held.gradient = None

    @property
    def _rows_channel(self) -> Channel:
        return Channel(shared(devices.of(self.holding.current().layout.device).is_async))

    def _step_at_once(self, update: _Change) -> None:
        channel, slots = self._rows_channel, self._held[0].slots
        gradients = [held.route.collect(channel, held.final_gradient()) for held in self._held]
        if len(gradients) > 1:
            joined = Virtual.of(np.concatenate([held.slots for held in self._held]))
            slots, gradients = joined.distinct, [sum_rows(torch.cat(gradients), joined)]
        self.settle()
        self._apply(update, slots, gradients[0])
        self._release(self._held)

    def _step_in_two(self, held: BatchPlan, route: Early, update: _Change) -> None:
        # Once the next batch has pinned its rows, the pins tell which of these it needs.
        known = self._later[0].plan.done()
        can_wait = held.order.shard.unshared(held.slots) & known
        urgent, rest = route.divide(self._rows_channel, self._host, held.final_gradient(), can_wait)
        urgent.start()
        self.settle()
        held.release(self._apply(update, *urgent.arrive()))
        self._rest = _Rest(rest, update, self._later[0])

    def _apply(self, update: _Change, slots: Ints, gradient: Tensor) -> Ints:
        with torch.no_grad():
            self.holding.current().update(slots, functools.partial(update, gradient))
        return slots

    def _trainable_shard(self) -> Shard:
        if not self.holding.fits():
            self.vacate("change its device, dtype or optimiser")
            self.holding.convert()
        return self.holding.current()

    def _hand_out(self, get_plan: Callable[[], BatchPlan], trusted: bool = True) -> BatchPlan:
        stopwatch, started = self._host.transport.stopwatch(), time.perf_counter()
        with self._timed():
            held = get_plan()
        held.timings.append(stopwatch.stop())
        self.holding.counts.cache_stall_seconds += time.perf_counter() - started
        self._held.append(held)
        self.counts, progress = held.counts, self._session.progress
        progress.tables = {**progress.tables, self.name: held.counts}
        if not trusted:
            held.route = AllToAll(held.route.demand)
        with self._timed(held), torch.no_grad():
            held.rows = held.route.hand_out(self._rows_channel)
        return held

    def _answer(self, keys: Ints, counts: Ints) -> Tensor:
        self.settle()
        channel, shard = self._host, self.holding.current()
        sends = counts[channel.rank, : channel.size].tolist()
        receives = counts[:, channel.rank].tolist()
        rows = shard.read(channel.swap_ints(keys, sends, receives))[:, : shard.layout.dim]
        return channel.swap(torch.from_numpy(np.ascontiguousarray(rows)), receives, sends)

    def _add_gradient(self, held: BatchPlan, gradient: Tensor) -> None:
        if held.rows is None:
            raise RuntimeError(
                f"a gradient reached {self.name} after its rows were let go. Run the backward "
                "pass before the optimiser's step, and before drawing the next batch."
            )
        for booking in self._later:
            booking.may_start.set()
        weight = self._weight()
        # A sample with no targets can give NaN, and NaN * 0 is NaN.
        weighted = gradient.detach().mul_(weight) if weight else torch.zeros_like(gradient)
        held.gradient = weighted if held.gradient is None else held.gradient.add_(weighted)

    def _keep_trained(self, call: Call) -> None:
        """Let go of the plans for which no rank has a gradient."""
        if not self._held:
            return
        trained = [held.gradient is not None for held in self._held]
        with self._timed():
            if self._host.announce(call, self._number, [all(trained)])[2][:, 0].any():
                return
            ranks = self._host.agree(trained).sum(axis=0)
        self._release([held for held, count in zip(self._held, ranks, strict=True) if not count])

    def _release(self, plans: Sequence[BatchPlan]) -> None:
        for held in plans:
            held.release()
        self._held = [held for held in self._held if held.rows is not None]
        if self._current is not None and self._current.rows is None:
            self._current = None

    def _score(self, held: BatchPlan) -> None:
        if self.chooser.racing:
            for stopwatch in held.timings:
                stopwatch.wait()
            seconds = [stopwatch.cost() for stopwatch in held.timings]
            # The last rank to arrive at each part waits for nobody.
            self.chooser.record(held.order.method, self._host.agree(seconds).min(axis=0).sum())
            if not self.chooser.racing and self._host.rank == 0:
                logger.info("%s: exchange='%s' is the fastest", self.name, self.chooser.leader)

    @contextlib.contextmanager
    def _timed(self, held: BatchPlan | None = None) -> Iterator[None]:
        """Time with other ranks must not count as compute, by which shares are set."""
        clock = self._clock if self.in_pass else None
        with clock.pause(exchange=bool(held)) if clock else contextlib.nullcontext():
            stopwatch = self._rows_channel.transport.stopwatch() if held else None
            yield
            if held and stopwatch:
                held.timings.append(stopwatch.stop())
