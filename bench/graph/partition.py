"""The baseline that splits snapshots across workers, and passes hidden states between them.

It uses PyTorch Geometric's layers. All of a step's windows are pipelined, every transfer is
asynchronous, and a worker does a snapshot's graph work before it waits for the state.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from paceline import graph
from paceline.graph.models import NodeRecurrent, State
from paceline.graph.worker import Loss

Owner = Callable[[graph.Group, int], int]
Place = tuple[graph.Group, int]
"""A window, and a position in it."""


def by_time(group: graph.Group, position: int) -> int:
    """A snapshot has one owner, who encodes it once for all the windows of a step."""
    return (group.start + position) % dist.get_world_size()


def by_position(group: graph.Group, position: int) -> int:
    """Every window goes down one pipeline. Neighbouring snapshots are alike, so loads are even."""
    return position % dist.get_world_size()


class Step:
    """Autograd stops at each piece, so that backward can retrace the pieces and transfers."""

    def __init__(self, groups: Sequence[graph.Group], owner: Owner, loss: Loss) -> None:
        self._groups, self._owner, self._loss = groups, owner, loss
        self._length = len(groups[0].window)
        self._ops = graph.Operators()
        self._undo: list[Callable[[], None]] = []
        self._sending: list[Any] = []
        self._chains = 0

    def backward(self, model: graph.Model) -> None:
        """Leave the gradient of the groups' mean loss on every rank."""
        if isinstance(model, NodeRecurrent):
            self._recurrent(model)
        else:
            assert isinstance(model, graph.EvolveGCN)
            self._evolving(model)
        while self._undo:
            self._undo.pop()()
        for work in self._sending:
            work.wait()
        parameters = list(model.parameters())
        flat = torch.cat([_gradient(parameter).flatten() for parameter in parameters])
        dist.all_reduce(flat)
        for parameter, piece in zip(
            parameters, flat.split([p.numel() for p in parameters]), strict=True
        ):
            parameter.grad = piece.view_as(parameter)

    def _recurrent(self, model: NodeRecurrent) -> None:
        @functools.cache
        def encode(time: int) -> Tensor:
            return self._cut((model.encode(self._ops, snapshots[time]),))[0]

        def advance(group: graph.Group, position: int, x: Tensor, state: State | None) -> State:
            last = group.window[-1]
            rows = graph.common_nodes(group.window[position], last)
            return model.advance(x, state, rows, last.num_nodes)

        snapshots = {g.start + k: s for g in self._groups for k, s in enumerate(g.window)}
        parts = 2 if isinstance(model.cell, torch.nn.LSTMCell) else 1
        self._chain(
            lambda group: [(group.window[-1].num_nodes, model.cell.hidden_size)] * parts,
            lambda group, position: encode(group.start + position),
            advance,
            lambda group, _, state: model.read_out(state),
        )

    def _evolving(self, model: graph.EvolveGCN) -> None:
        def evolve(cell: Any, start: Tensor) -> Callable[..., State]:
            return lambda _, __, x, state: (cell(x, state[0] if state else start),)

        def convolve(group: graph.Group, position: int) -> Tensor:
            snapshot, (weight,) = group.window[position], weights[group, position]
            hidden = self._ops.convolve(model.first, snapshot, weight=weight, then=F.silu)
            return self._cut((hidden,))[0]

        def read_out(group: graph.Group, x: Tensor, state: State) -> Any:
            last = group.window[-1]
            return model.head(
                self._ops.convolve(model.second, last, x, weight=state[0], then=F.silu)
            )

        first, second = model.first.lin.weight, model.second.lin.weight
        weights = self._chain(
            lambda _: [first.shape],
            lambda group, position: group.window[position].x,
            evolve(model.evolve_first, first),
        )
        self._chain(
            lambda _: [second.shape], convolve, evolve(model.evolve_second, second), read_out
        )

    def _chain(
        self,
        shapes: Callable[[graph.Group], Sequence[Sequence[int]]],
        prepare: Callable[[graph.Group, int], Tensor],
        advance: Callable[[graph.Group, int, Tensor, State | None], State],
        read_out: Callable[[graph.Group, Tensor, State], Tensor] | None = None,
    ) -> dict[Place, State]:
        """Run one recurrence along every window."""
        self._chains += 1
        places = [(group, k) for k in range(self._length) for group in self._groups]
        own = [place for place in places if self._owner(*place) == dist.get_rank()]
        tags = {place: 4 * (self._chains * len(places) + n) for n, place in enumerate(places)}
        arriving = {
            (g, k): _expect(shapes(g), self._owner(g, k - 1), tags[g, k]) for g, k in own if k
        }
        states = {}
        for group, k in own:
            x = prepare(group, k)
            state = None
            if k:
                state = tuple(part.requires_grad_() for part in arriving[group, k]())
                source, tag = self._owner(group, k - 1), tags[group, k] + 2
                self._undo.append(functools.partial(self._return, state, source, tag))
            state = states[group, k] = self._cut(advance(group, k, x, state))
            if k + 1 < self._length:
                self._pass_on(state, self._owner(group, k + 1), tags[group, k + 1])
            elif read_out:
                loss = self._loss(read_out(group, x, state), group) / len(self._groups)
                self._undo.append(loss.backward)
        return states

    def _cut(self, outputs: State) -> State:
        copies = tuple(output.detach().requires_grad_() for output in outputs)
        self._undo.append(lambda: torch.autograd.backward(outputs, list(map(_gradient, copies))))
        return copies

    def _pass_on(self, state: State, rank: int, tag: int) -> None:
        self._send([part.detach() for part in state], rank, tag)
        returning = _expect([part.shape for part in state], rank, tag + 2)
        self._undo.append(lambda: torch.autograd.backward(state, returning()))

    def _return(self, state: State, rank: int, tag: int) -> None:
        self._send([_gradient(part) for part in state], rank, tag)

    def _send(self, tensors: Sequence[Tensor], rank: int, tag: int) -> None:
        self._sending += [
            dist.isend(t.contiguous(), rank, tag=tag + n) for n, t in enumerate(tensors)
        ]


def _expect(shapes: Sequence[Sequence[int]], rank: int, tag: int) -> Callable[[], list[Tensor]]:
    """Start receiving, and give a function that waits for the tensors."""
    tensors = [torch.empty(tuple(shape)) for shape in shapes]
    works: list[Any] = [dist.irecv(tensor, rank, tag=tag + n) for n, tensor in enumerate(tensors)]

    def wait() -> list[Tensor]:
        for work in works:
            work.wait()
        return tensors

    return wait


def _gradient(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
