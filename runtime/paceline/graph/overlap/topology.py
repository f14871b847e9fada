"""The topology manager's decisions: the order of operators, and their lanes. Pure."""

from collections.abc import Hashable, Sequence
from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    GRAPH = "graph"
    DENSE = "dense"


class Task(NamedTuple):
    """The forward or the backward pass of one operator."""

    kind: Kind
    seconds: float
    needs: tuple[int, ...]
    """Earlier tasks, none of a later stage."""
    stage: int
    """The group that it belongs to, counted from 0."""
    beside: int | None = None
    """A task whose lane it must share: autograd runs a backward pass on its forward's stream."""


class Slot(NamedTuple):
    task: int
    lane: int
    start: float


def schedule(tasks: Sequence[Task]) -> list[Slot]:
    """List-schedule on two lanes. Every task comes after all that it needs.

    Of the tasks that could start first, take one of the kind that the other lane is not running,
    then one of the oldest group, then the one with the longest path behind it. Only two groups are
    under way at a time, which bounds the memory for activations.
    """
    followers, path = _look_ahead(tasks)
    waiting = [len(task.needs) for task in tasks]
    stages = max((task.stage for task in tasks), default=0) + 2
    ready: list[list[int]] = [[] for _ in range(stages)]
    for index, task in enumerate(tasks):
        if not task.needs:
            ready[task.stage].append(index)
    possible, lane_of = [0.0] * len(tasks), [0] * len(tasks)
    free, oldest = [0.0, 0.0], 0
    running: list[Kind | None] = [None, None]
    slots = []
    for _ in tasks:
        while not ready[oldest]:
            oldest += 1
        options = []
        for index in ready[oldest] + ready[oldest + 1]:
            task = tasks[index]
            for lane in (0, 1) if task.beside is None else (lane_of[task.beside],):
                start = max(free[lane], possible[index])
                clash = running[1 - lane] is task.kind and free[1 - lane] > start
                options.append((start, clash, task.stage, -path[index], index, lane))
        start, _, stage, _, index, lane = min(options)
        slots.append(Slot(index, lane, start))
        ready[stage].remove(index)
        free[lane], running[lane] = start + tasks[index].seconds, tasks[index].kind
        lane_of[index] = lane
        for follower in followers[index]:
            possible[follower] = max(possible[follower], free[lane])
            waiting[follower] -= 1
            if not waiting[follower]:
                ready[tasks[follower].stage].append(follower)
    return slots


def _look_ahead(tasks: Sequence[Task]) -> tuple[list[list[int]], list[float]]:
    """What waits for each task, and the seconds from its start to the end at the least."""
    followers: list[list[int]] = [[] for _ in tasks]
    path = [0.0] * len(tasks)
    for index in reversed(range(len(tasks))):
        path[index] = tasks[index].seconds + max((path[f] for f in followers[index]), default=0.0)
        for need in tasks[index].needs:
            followers[need].append(index)
    return followers, path


class TaskTimes:
    """What each sort of task has lately taken for each node or edge."""

    _MEMORY = 0.9
    _UNMEASURED = 1e-7

    def __init__(self) -> None:
        self._totals: dict[Hashable, tuple[float, float]] = {}

    def predict(self, sort: Hashable, work: float) -> float:
        seconds, done = self._totals.get(sort, (self._UNMEASURED, 1.0))
        return work * seconds / done

    def observe(self, sort: Hashable, work: float, seconds: float) -> None:
        before, done = self._totals.get(sort, (0.0, 0.0))
        self._totals[sort] = self._MEMORY * before + seconds, self._MEMORY * done + work
