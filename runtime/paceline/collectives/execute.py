"""Carries out a plan on a transport. Tensors here are flat, contiguous and not empty."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from paceline.collectives.plan import LIBRARY_ALGORITHMS, Plan
from paceline.collectives.program import Finish, compile_program, segment_length
from paceline.collectives.schedules import Move
from paceline.collectives.transports.base import Transport, Wait
from paceline.hardware import devices

# Up to this many elements torch adds on the calling thread. Beyond, it wakes a team of OpenMP
# threads for that thread, which then spin on the cores that backward needs.
_SERIAL_ELEMENTS = 32768
# MPI counts in 32 bits.
_LARGEST_CALL = 1 << 30


class Staging:
    """Reusable memory in which tensors are joined, converted or brought to the host."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None

    def take(self, length: int, dtype: torch.dtype, device: torch.device, pinned: bool) -> Tensor:
        nbytes = length * dtype.itemsize
        if self._memory is None or self._memory.nbytes < nbytes or self._memory.device != device:
            self.release()
            if pinned:
                self._memory = devices.pinned_empty(nbytes)
            else:
                self._memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return self._memory[:nbytes].view(dtype)

    def release(self) -> None:
        self._memory = None


def all_reduce(transport: Transport, plan: Plan, tensor: Tensor) -> None:
    for part in _countable(tensor):
        if plan.algorithm == "library":
            transport.all_reduce(part)
        elif plan.algorithm in LIBRARY_ALGORITHMS:
            _in_flight(plan.depth, map(transport.start_all_reduce, _segments(plan, part)))
        else:
            _run(transport, plan, _Row([part]))


def start_all_reduce(transport: Transport, tensor: Tensor) -> Wait:
    """The library's own."""
    waits = [transport.start_all_reduce(part) for part in _countable(tensor)]
    return lambda: [wait() for wait in waits]


def all_reduce_together(
    transport: Transport,
    plan: Plan,
    tensors: Sequence[Tensor],
    dtype: torch.dtype,
    staging: Staging,
) -> None:
    """Sum several tensors as one, which travels as `dtype`."""
    first = tensors[0]
    to_host = first.is_cuda and not transport.carries_cuda
    if dtype == first.dtype and not to_host:
        if len(tensors) == 1:
            return all_reduce(transport, plan, first)
        if plan.segment_bytes and plan.algorithm not in LIBRARY_ALGORITHMS:
            # One pipeline runs through them all, so nothing needs joining.
            return _run(transport, plan, _Row(tensors))
    lengths = [tensor.numel() for tensor in tensors]
    joined = staging.take(
        sum(lengths), dtype, transport.device if to_host else first.device, to_host
    )
    parts = zip(tensors, joined.split(lengths), strict=True)
    pieces = [piece for part in parts for piece in _serial_pieces(*part)]
    for own, staged in pieces:
        staged.copy_(own)
    all_reduce(transport, plan, joined)
    for own, staged in pieces:
        own.copy_(staged)
    return None


def broadcast(transport: Transport, plan: Plan, tensor: Tensor, src: int) -> None:
    for part in _countable(tensor):
        if plan.algorithm == "library":
            transport.broadcast(part, src)
        elif plan.algorithm in LIBRARY_ALGORITHMS:
            starts = (transport.start_broadcast(segment, src) for segment in _segments(plan, part))
            _in_flight(plan.depth, starts)
        else:
            _run(transport, plan, _Row([part]), src=src)


def reduce_scatter(
    transport: Transport, plan: Plan, tensor: Tensor, output: Tensor, counts: tuple[int, ...]
) -> None:
    """`output` gets this rank's `counts[rank]` elements of the sum. `tensor` is left as it was."""
    offset = sum(counts[: transport.rank])
    own = slice(offset, offset + len(output))
    if plan.algorithm not in LIBRARY_ALGORITHMS:
        output.copy_(tensor[own])
        _run(transport, replace(plan, shares=counts), _Row([tensor]), _Row([output], offset))
    elif len(set(counts)) > 1:
        # The libraries' calls want equal shards.
        total = tensor.clone()
        all_reduce(transport, plan, total)
        output.copy_(total[own])
    elif plan.algorithm == "library":
        transport.reduce_scatter(output, tensor)
    else:
        step = segment_length(plan, len(output), tensor.itemsize * transport.size)
        stripes = (s.contiguous().view(-1) for s in tensor.view(transport.size, -1).split(step, 1))
        _in_flight(plan.depth, map(transport.start_reduce_scatter, output.split(step), stripes))


def all_gather(transport: Transport, plan: Plan, tensor: Tensor, counts: tuple[int, ...]) -> None:
    """Each rank's `counts[rank]` elements replace those in the same place on all others."""
    if plan.algorithm not in LIBRARY_ALGORITHMS:
        _run(transport, replace(plan, shares=counts), _Row([tensor]))
    elif len(set(counts)) == 1 and counts[0] <= _LARGEST_CALL:
        transport.all_gather(tensor, tensor.split(counts)[transport.rank])
    else:
        for src, shard in enumerate(tensor.split(counts)):
            if len(shard):
                broadcast(transport, plan, shard, src)


def _countable(tensor: Tensor) -> Iterable[Tensor]:
    if tensor.nbytes <= _LARGEST_CALL:
        return (tensor,)
    parts: tuple[Tensor, ...] = tensor.split(_LARGEST_CALL // tensor.itemsize)
    return parts


def _segments(plan: Plan, tensor: Tensor) -> Iterable[Tensor]:
    parts: tuple[Tensor, ...] = tensor.split(segment_length(plan, len(tensor), tensor.itemsize))
    return parts


def _in_flight(depth: int, starts: Iterable[Wait]) -> None:
    """Draw from `starts`, which starts one call each time, with at most `depth` unfinished."""
    running: deque[Wait] = deque()
    for wait in starts:
        running.append(wait)
        if len(running) == depth:
            running.popleft()()
    for wait in running:
        wait()


class _Row:
    """Tensors laid end to end, with the first element numbered `start`."""

    def __init__(self, tensors: Sequence[Tensor], start: int = 0) -> None:
        self.tensors = tensors
        self.lengths = tuple(tensor.numel() for tensor in tensors)
        self._starts = list(accumulate(self.lengths, initial=start))

    def __getitem__(self, move: Move) -> Tensor:
        index = bisect_right(self._starts, move.start) - 1
        start = self._starts[index]
        return self.tensors[index][move.start - start : move.stop - start]


def _run(
    transport: Transport, plan: Plan, source: _Row, output: _Row | None = None, *, src: int = 0
) -> None:
    """Send from `source`, and receive into `output` or else in place."""
    target, like = output or source, source.tensors[0]
    program = compile_program(
        plan,
        transport.rank,
        transport.size,
        source.lengths,
        like.itemsize,
        src,
        transport.is_stream_ordered,
    )
    spare: dict[int, list[Tensor]] = defaultdict(list)
    posted: dict[int, tuple[Wait, list[tuple[Move, Tensor]]]] = {}

    def scratch(length: int) -> Tensor:
        return spare[length].pop() if spare[length] else like.new_empty(length)

    for index, instruction in enumerate(program):
        if isinstance(instruction, Finish):
            wait, aside = posted.pop(instruction.post)
            wait()
            for move, data in aside:
                _merge(move, target[move], data)
                spare[move.stop - move.start].append(data)
            continue
        receives, aside = [], []
        for move, in_place in instruction.receives:
            data = target[move] if in_place else scratch(move.stop - move.start)
            receives.append((move.src, data))
            if not in_place:
                aside.append((move, data))
        sends = [(move.dst, source[move]) for move in instruction.sends]
        posted[index] = (transport.post(sends, receives), aside)


def _merge(move: Move, own: Tensor, data: Tensor) -> None:
    for mine, theirs in _serial_pieces(own, data):
        if not move.add:
            mine.copy_(theirs)
        elif move.dst < move.src:
            mine.add_(theirs)
        else:
            # The lower rank's operand goes first on both sides: a + b and b + a differ for NaNs.
            torch.add(theirs, mine, out=mine)


def _serial_pieces(a: Tensor, b: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Matching pieces of two flat tensors, small enough for torch to use only this thread."""
    if a.numel() <= _SERIAL_ELEMENTS or not a.is_cpu:
        return [(a, b)]
    return zip(a.split(_SERIAL_ELEMENTS), b.split(_SERIAL_ELEMENTS), strict=True)
