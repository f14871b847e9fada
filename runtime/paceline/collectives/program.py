"""Turns a schedule into one rank's pipelined list of instructions.

All ranks walk the pairs of (segment, stage) in one order, and wait only for messages that every
peer posts earlier in that order. So no rank can deadlock, and the messages between two ranks
match without tags, which NCCL lacks.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from paceline.collectives import schedules
from paceline.collectives.phases import Move, Stage
from paceline.collectives.plan import STRIPED, Plan


class Receive(NamedTuple):
    """A move as its receiver sees it."""

    move: Move
    in_place: bool
    """Whether the data may land in the buffer itself. Otherwise it lands in scratch memory."""


class Post(NamedTuple):
    """Start these transfers."""

    sends: Sequence[Move]
    receives: Sequence[Receive]


class Finish(NamedTuple):
    """Wait for the `Post` at this index, then add or copy what it received."""

    post: int


Program = list[Post | Finish]


def segment_length(plan: Plan, length: int, itemsize: int) -> int:
    """Elements in each segment but the last. Segments are evened out, so none is tiny."""
    if not plan.segment_bytes:
        return length
    # A little over is let pass: a layer's bias should not cost its weights another segment.
    count = -(-length // max(1, plan.segment_bytes * 65 // 64 // itemsize))
    return -(-length // count)


@lru_cache(maxsize=256)
def compile_program(
    plan: Plan,
    rank: int,
    size: int,
    lengths: tuple[int, ...],
    itemsize: int,
    src: int,
    is_stream_ordered: bool,
) -> Program:
    """Elements are numbered through tensors of these `lengths`; no move spans two tensors.

    A transport that `is_stream_ordered` needs both ends of a transfer posted in the same group.
    """

    @cache
    def own_moves(elements: int) -> list[Stage]:
        schedule = schedules.build(plan, size, elements, src)
        return [stage for phase in schedule for stage in phase.moves(rank)]

    @cache
    def own_posts(elements: int) -> list[Post]:
        return _posts(own_moves(elements), rank)

    segments = []
    for begin, end in pairwise(accumulate(lengths, initial=0)):
        step = segment_length(plan, end - begin, itemsize)
        starts = range(begin, end, step)
        if plan.algorithm in STRIPED:
            stripes = (_striped(own_moves(end), k, len(starts)) for k in range(len(starts)))
            segments += [_Segment(_posts(stages, rank), 0) for stages in stripes]
        else:
            segments += [_Segment(own_posts(min(step, end - start)), start) for start in starts]
    return (
        _grouped(segments, plan.depth) if is_stream_ordered else _overlapped(segments, plan.depth)
    )


class _Segment(NamedTuple):
    """Segments of one length share their stages, and differ only in where they start."""

    stages: list[Post]
    start: int

    def sends(self, stage: int) -> list[Move]:
        return [self._shifted(move) for move in self.stages[stage].sends]

    def receives(self, stage: int) -> list[Receive]:
        receives = self.stages[stage].receives
        return [Receive(self._shifted(move), in_place) for move, in_place in receives]

    def _shifted(self, move: Move) -> Move:
        src, dst, start, stop, add = move
        return Move(src, dst, self.start + start, self.start + stop, add)


def _striped(stages: list[Stage], index: int, count: int) -> list[Stage]:
    """The same part of every shard. A run of adjoining elements would load one owner at a time."""

    def part(move: Move) -> Move:
        src, dst, start, stop, add = move
        first, last = ((stop - start) * k // count for k in (index, index + 1))
        return Move(src, dst, start + first, start + last, add)

    return [list(map(part, stage)) for stage in stages]


def _posts(stages: list[Stage], rank: int) -> list[Post]:
    posts = []
    previous: Stage = []
    for stage in stages:
        moves = [move for move in stage if move.stop > move.start]
        # Receives are posted a stage early, when that stage may still be using the same elements.
        in_use = _overlaps_any(previous)
        receives = [
            Receive(move, not move.add and not in_use(move)) for move in moves if move.dst == rank
        ]
        posts.append(Post([move for move in moves if move.src == rank], receives))
        previous = moves
    return posts


def _overlaps_any(others: Stage) -> Callable[[Move], bool]:
    """A test of whether a move shares elements with one of `others`, which may be thousands."""
    spans = sorted((other.start, other.stop) for other in others)
    furthest = list(accumulate((stop for _, stop in spans), max, initial=0))
    return lambda move: move.start < furthest[bisect_left(spans, (move.stop,))]


def _overlapped(segments: list[_Segment], depth: int) -> Program:
    """Stage s of segment k is sent at tick k + s * depth, and finished `depth` ticks later.

    Its receives are posted `depth` ticks earlier. Gloo sends nothing until it hears that the
    receiver is ready, and that notice queues behind data; posted late, it idles the link.
    """
    program: Program = []
    posted: dict[tuple[int, int], list[int]] = defaultdict(list)
    stages = len(segments[0].stages) if segments else 0
    for k, s in _walk(len(segments), stages, depth):
        segment = segments[k]
        # Sends first: adding what arrived may change the elements that they read.
        program += map(Finish, reversed(posted.pop((k, s - 1), ())))
        if s + 1 < stages and (receives := segment.receives(s + 1)):
            posted[k, s + 1].append(len(program))
            program.append(Post((), receives))
        if 0 <= s < stages and (sends := segment.sends(s)):
            posted[k, s].append(len(program))
            program.append(Post(sends, ()))
    return program


def _walk(segments: int, stages: int, depth: int) -> Iterator[tuple[int, int]]:
    """Each (segment, stage) by tick and then stage, with one more stage at either end."""
    for tick in range(-depth, segments + stages * depth):
        first = max(-1, (tick - segments) // depth + 1)
        for s in range(first, min(stages, tick // depth) + 1):
            yield tick - s * depth, s


def _grouped(segments: list[_Segment], depth: int) -> Program:
    """Each group moves `depth` segments through every stage."""
    groups: dict[int, tuple[list[Move], list[Receive]]] = defaultdict(lambda: ([], []))
    for k, segment in enumerate(segments):
        for s, post in enumerate(segment.stages):
            if post.sends or post.receives:
                sends, receives = groups[k // depth + s]
                sends += segment.sends(s)
                receives += segment.receives(s)
    program: Program = []
    for tick in sorted(groups):
        program += [Post(*groups[tick]), Finish(len(program))]
    return program
