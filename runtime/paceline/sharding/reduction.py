"""Taking a backward pass's gradients to the parameters' owners, while that pass goes on."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline.collectives import communicator
from paceline.compat import internals, operators
from paceline.compat.owned import Owned
from paceline.job.seams import DrawnBatch
from paceline.job.session import Session
from paceline.sharding.transfers import Sum

_TRACE_BITS = 32


class Reduction:
    """Every backward pass is summed. Holding one back would take the memory that sharding saves."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.batch: Callable[[], DrawnBatch | None] = lambda: None
        """Without one, all ranks weigh alike, as under DDP."""
        self.promised = 0
        """The bytes of gradients and moments that this rank is to own, until training begins."""
        self._weight: float | None = None
        self._running: Sum | None = None
        self._used: dict[Owned, bool] = {}
        self._first: dict[Owned, Owned] = {}
        """The sums of parameters that had no `grad`, and keep none unless some rank used them."""

    @torch.no_grad()
    def add(self, parameters: Sequence[Owned], gradients: Sequence[Tensor | None]) -> None:
        """Collective."""
        alike: dict[torch.dtype, dict[Owned, Tensor | None]] = defaultdict(dict)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            alike[parameter.dtype][parameter] = operators.through_hooks(parameter, gradient)
        if not internals.backward_fills_grads():
            return
        if self._weight is None:
            batch = self.batch()
            self._weight = batch.gradient_weight() if batch else 1 / self._session.peers.size
        for own in alike.values():
            for parameter, gradient in own.items():
                self._used[parameter] = self._used.get(parameter, False) or gradient is not None
            self._take_over(Sum(self._session, [*own], [*own.values()], self._weight))

    @torch.no_grad()
    def finish(self, trace: int) -> None:
        """Collective. `trace` stands for all that this rank has gathered."""
        if not self._used:
            return
        bits = [bool(trace >> place & 1) for place in range(_TRACE_BITS)]
        flags = [*bits, *(not bit for bit in bits), *self._used.values()]
        answer = self._session.peers.start_any(flags)
        self._take_over(None)
        anywhere = answer().tolist()
        if sum(anywhere[: 2 * _TRACE_BITS]) > _TRACE_BITS:
            raise RuntimeError(
                "the ranks have called different parts of a sharded model, so they got the wrong "
                "parameters. Whatever only some ranks call must lie inside one unit."
            )
        for parameter, is_used in zip(self._used, anywhere[2 * _TRACE_BITS :], strict=True):
            if is_used and parameter in self._first:
                parameter.grad = self._first[parameter]
            for hook in operators.hooks_after_accumulation(parameter) if is_used else ():
                hook(parameter)
        comm = communicator.shared(self._session.device.is_async)
        comm.finish("the sum of the gradients")
        comm.tuner.end_step()
        self.promised = 0
        self.clear()

    def clear(self) -> None:
        if self._running:
            self._running.wait()
        self._weight, self._running, self._used, self._first = None, None, {}, {}

    def _take_over(self, started: Sum | None) -> None:
        """One sum travels at a time."""
        ended, self._running = self._running, started
        for parameter, total in ended.result() if ended else ():
            before = self._first.get(parameter) if parameter.grad is None else parameter.grad
            if before is None:
                self._first[parameter] = total
            else:
                before.add_(total)
