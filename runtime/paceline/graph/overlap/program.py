"""A step's operators as tasks, forward and backward, with what each must wait for."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from paceline.graph.overlap.cache import Cache
from paceline.graph.overlap.deferred import Operator
from paceline.graph.overlap.topology import Kind, Task, TaskTimes
from paceline.hardware.devices import Stream

_OVERHEAD = 200
"""A call costs about as much as so many nodes or edges."""


class Label(NamedTuple):
    """What a task's time is booked under."""

    group: int
    sort: Hashable
    work: float


class _Pass(NamedTuple):
    operator: Operator
    backward: bool


class Program:
    """Its tasks are numbered in an order that one lane can run, a group at a time."""

    def __init__(
        self, operators: Sequence[Operator], ends: Sequence[Operator], scale: float, cache: Cache
    ) -> None:
        """`ends` are the groups' losses. Operators that none of them needs are left out."""
        self._ends, self._scale, self._cache = set(ends), scale, cache
        self._consumers: dict[Operator, list[Operator]] = {end: [] for end in ends}
        self._last_stage: dict[Operator, int] = {}
        needed = []
        for operator in reversed(operators):
            if operator in self._consumers and not operator.done:
                needed.append(operator)
                later = (self._last_stage[consumer] for consumer in self._consumers[operator])
                self._last_stage[operator] = max(later, default=operator.group)
                for source in operator.inputs:
                    self._consumers.setdefault(source, []).append(operator)
        passes = [_Pass(operator, False) for operator in reversed(needed)]
        passes += [_Pass(operator, True) for operator in needed]
        self._passes = sorted(passes, key=self._stage)
        self.labels = [_label(*one) for one in self._passes]
        self.losses: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._passes)

    def tasks(self, times: TaskTimes) -> list[Task]:
        place = {one: index for index, one in enumerate(self._passes)}
        tasks = []
        for one, label in zip(self._passes, self.labels, strict=True):
            operator, beside = one.operator, None
            if one.backward:
                beside = place[_Pass(operator, False)]
                needs = [beside, *(place[_Pass(c, True)] for c in self._consumers[operator])]
            else:
                needs = [place[_Pass(s, False)] for s in operator.inputs if not s.done]
            seconds = times.predict(label.sort, label.work)
            tasks.append(Task(operator.kind, seconds, tuple(needs), self._stage(one), beside))
        return tasks

    def is_backward(self, task: int) -> bool:
        return self._passes[task].backward

    def run(self, task: int, stream: Stream | None = None) -> None:
        operator, backward = self._passes[task]
        if backward:
            operator.backward(stream)
            return
        operator.forward(stream)
        if operator.key is not None:
            self._cache.put(operator.key, operator.result)
        if operator in self._ends:
            self.losses[operator.group] = operator.result.detach()
            operator.seed(self._scale)

    def _stage(self, one: _Pass) -> int:
        return self._last_stage[one.operator] if one.backward else one.operator.group


def _label(operator: Operator, backward: bool) -> Label:
    nodes, edges = operator.size
    work = _OVERHEAD + nodes + (edges if operator.kind is Kind.GRAPH else 0)
    return Label(operator.group, (operator.name, operator.kind, backward), work)
