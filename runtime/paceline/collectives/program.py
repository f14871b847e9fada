"""Turns a schedule into one rank's pipelined list of instructions.

All ranks walk the pairs of (segment, stage) in one order, and wait only for messages that every
peer posts earlier in that order. So no rank can deadlock, and the messages between two ranks
match without tags, which NCCL lacks.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from paceline.collectives import schedules
from paceline.collectives.plan import Plan
from paceline.collectives.schedules import Move, Schedule, Stage


class Receive(NamedTuple):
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
    grouped: bool,
) -> Program:
    """Elements are numbered through tensors of these `lengths`; no move spans two tensors.

    `grouped` is for transports that need both ends of a transfer posted in the same group.
    """

    @cache
    def own_moves(elements: int) -> Schedule:
        stages = schedules.build(plan, size, elements, src)
        return [[move for move in stage if rank in (move.src, move.dst)] for stage in stages]

    cut = []
    for begin, end in pairwise(accumulate(lengths, initial=0)):
        step = segment_length(plan, end - begin, itemsize)
        starts = range(begin, end, step)
        if plan.algorithm == "direct":
            cut += [_striped(own_moves(end), k, len(starts)) for k in range(len(starts))]
        else:
            cut += [_shifted(own_moves(min(step, end - start)), start) for start in starts]
    segments = [_posts(stages, rank) for stages in cut]
    return _grouped(segments, plan.depth) if grouped else _overlapped(segments, plan.depth)


def _shifted(stages: Schedule, by: int) -> Schedule:
    return [[m._replace(start=m.start + by, stop=m.stop + by) for m in stage] for stage in stages]


def _striped(stages: Schedule, index: int, count: int) -> Schedule:
    """The same part of every shard. A run of adjoining elements would load one owner at a time."""

    def part(move: Move) -> Move:
        start, length = move.start, move.stop - move.start
        return move._replace(
            start=start + length * index // count, stop=start + length * (index + 1) // count
        )

    return [list(map(part, stage)) for stage in stages]


def _posts(stages: Schedule, rank: int) -> list[Post]:
    posts = []
    previous: Stage = []
    for stage in stages:
        moves = [move for move in stage if move.stop > move.start]
        # Receives are posted a stage early, when that stage may still be using the same elements.
        receives = [
            Receive(move, not move.add and not any(_overlap(move, other) for other in previous))
            for move in moves
            if move.dst == rank
        ]
        posts.append(Post([move for move in moves if move.src == rank], receives))
        previous = moves
    return posts


def _overlap(a: Move, b: Move) -> bool:
    return a.start < b.stop and b.start < a.stop


def _overlapped(segments: list[list[Post]], depth: int) -> Program:
    """Stage s of segment k is sent at tick k + s * depth, and finished `depth` ticks later.

    Its receives are posted `depth` ticks earlier. Gloo sends nothing until it hears that the
    receiver is ready, and that notice queues behind data; posted late, it idles the link.
    """
    finish, receive, send = range(3)
    events = []
    for k, stages in enumerate(segments):
        for s, post in enumerate(stages):
            if post.receives:
                events.append((k + (s - 1) * depth, s - 1, receive, k, s))
            if post.sends:
                events.append((k + s * depth, s, send, k, s))
            if post.sends or post.receives:
                events.append((k + (s + 1) * depth, s + 1, finish, k, s))
    program: Program = []
    posted: dict[tuple[int, int], list[int]] = defaultdict(list)
    for _, _, kind, k, s in sorted(events):
        if kind == finish:
            # Sends first: adding what arrived may change the elements that they read.
            program += map(Finish, reversed(posted.pop((k, s))))
        else:
            posted[k, s].append(len(program))
            sends, receives = segments[k][s]
            program.append(Post(sends, ()) if kind == send else Post((), receives))
    return program


def _grouped(segments: list[list[Post]], depth: int) -> Program:
    """Each group moves `depth` segments through every stage."""
    ticks: dict[int, list[Post]] = defaultdict(list)
    for k, stages in enumerate(segments):
        for s, post in enumerate(stages):
            if post.sends or post.receives:
                ticks[k // depth + s].append(post)
    program: Program = []
    for _, posts in sorted(ticks.items()):
        sends = [move for post in posts for move in post.sends]
        receives = [receive for post in posts for receive in post.receives]
        program += [Post(sends, receives), Finish(len(program))]
    return program
