"""One rank's part of a step: record its groups, run them, and learn what they cost."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from paceline.balance.rates import RateFit, Terms
from paceline.graph import gradients
from paceline.graph.balance import costs
from paceline.graph.catalogue import Catalogue, Fetcher
from paceline.graph.model import Model
from paceline.graph.overlap.cache import Cache
from paceline.graph.overlap.lanes import Lanes, Span
from paceline.graph.overlap.program import Label, Program
from paceline.graph.overlap.recorder import Recorder
from paceline.graph.overlap.trial import Trial
from paceline.graph.snapshots import Group
from paceline.hardware.devices import Device

Loss = Callable[[Any, Group], Tensor]

_CHECKED_STEPS = 3


@dataclass(frozen=True)
class _Timed:
    groups: list[Terms]
    lanes: int
    stock: bool
    tries_stock: bool
    whole: Span
    labels: list[Label]
    spans: dict[int, Span]


class Worker:
    def __init__(
        self,
        model: nn.Module,
        catalogue: Catalogue,
        device: Device,
        *,
        lanes: int | None,
        cache_bytes: int,
    ) -> None:
        self.model, self.catalogue, self.device = model, catalogue, device
        self.cache, self.costs = Cache(cache_bytes), RateFit(costs.GUESS)
        self.sharing = bool(cache_bytes) and isinstance(model, Model)
        self.lanes = lanes or 1
        """Those of the last step."""
        self.operators = self.reused = 0
        # A model that does not name its operators may not be safe to enter twice.
        self._two_lanes = Trial() if lanes is None and isinstance(model, Model) else None
        self._stock_layers = Trial()
        self._lanes = Lanes(device)
        self._unread: deque[_Timed] = deque()
        self._steps = 0

    def train(self, groups: Sequence[int], loss: Loss, scale: float) -> list[Tensor]:
        """Add to `grad` the gradient of `scale` times each group's loss, and return the losses."""
        if not groups:
            self.costs.rest()
            return []
        start = self.device.mark()
        # Our kernels pay for preparing a snapshot, so they can lose only if that is not kept.
        tries_stock = self.cache.overflowed and (not self._two_lanes or self._two_lanes.is_resting)
        stock = self._stock_layers.next() if tries_stock else self._stock_layers.other_wins
        if self._two_lanes and self._steps:
            self.lanes = 2 if self._two_lanes.next() else 1
        program = self._record(groups, loss, scale, stock=stock)
        spans = self._lanes.run(program, self.lanes)
        self.operators += len(program) // 2
        self._steps += 1
        if self._steps > 1:  # The first loads libraries and kernels.
            windows = [self.catalogue.windows[group] for group in groups]
            terms = costs.terms(windows, self.catalogue.sizes, sharing=self.sharing)
            whole = start, self.device.mark()
            way = self.lanes, stock, tries_stock
            self._unread.append(_Timed(terms, *way, whole, program.labels, spans))
        # A GPU's times are read once it has done the step, so that the host never waits for them.
        while self._unread and self._unread[0].whole[1].reached():
            self._learn(self._unread.popleft())
        return [program.losses[place] for place in range(len(groups))]

    def _record(self, groups: Sequence[int], loss: Loss, scale: float, *, stock: bool) -> Program:
        fetcher = Fetcher(self.catalogue, self.device.place, self.cache)
        recorder = Recorder(self.cache, fetcher.known, stock=stock, lanes=self.lanes)
        ends = []
        for number in groups:
            group = fetcher.group(number)
            recorder.begin_group()
            if isinstance(self.model, Model):
                output = self.model.operators(recorder, group.window)
            else:
                output = recorder.graph(self.model, group.window)
            ends.append(recorder.dense(self._judge, loss, output, group).operator)
        self.reused += recorder.reused
        return Program(recorder.operators, ends, scale, self.cache)

    def _judge(self, loss: Loss, output: Any, group: Group) -> Tensor:
        value = loss(output, group)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(
                f"the loss must return a tensor of one number, but for the group that starts at "
                f"snapshot {group.start} it gave {found}"
            )
        if self._steps < _CHECKED_STEPS:
            gradients.check_reach(value, list(self.model.parameters()))
        return value.reshape(()).to(self.device.place)

    def _learn(self, step: _Timed) -> None:
        whole = max(_seconds(step.whole), 1e-9)
        by_group = [1e-9] * len(step.groups)
        for task, label in enumerate(step.labels):
            seconds = _seconds(step.spans[task])
            by_group[label.group] += seconds
            self._lanes.times.observe(label.sort, label.work, seconds)
        # Lanes overlap, and planning takes time too: only the whole step's time is to be trusted.
        factor = whole / sum(by_group)
        self.costs.observe(step.groups, [seconds * factor for seconds in by_group])
        seconds = whole / self.costs.work(step.groups)
        if step.tries_stock:
            self._stock_layers.observe(step.stock, seconds)
        elif self._two_lanes:
            self._two_lanes.observe(step.lanes == 2, seconds)


def _seconds(span: Span) -> float:
    start, end = span
    return end.since(start)
