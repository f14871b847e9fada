"""Uneven shares over a model that FSDP2 has sharded.

FSDP averages the ranks' gradients. So a gathered parameter's gradient is multiplied by the rank's
weight and by the number of ranks as it comes, and FSDP is left to accumulate and reduce as before.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paceline.collectives import communicator
from paceline.compat import fsdp2, internals, shards
from paceline.hardware import devices
from paceline.hardware.clock import Clock
from paceline.job import sharded
from paceline.job.seams import DrawnBatch
from paceline.job.session import Session
from paceline.sharding.strategy import ShardedModel


class FullySharded(ShardedModel):
    """The gradient strategy of a model under FSDP2. Constructing it is collective."""

    def __init__(
        self, model: nn.Module, session: Session, *, batch: DrawnBatch, clock: Clock
    ) -> None:
        super().__init__(model, session, batch)
        self._clock, self._groups = clock, fsdp2.groups_of(model)
        self._factor: float | None = None
        """Of the running backward pass."""
        self._weighed: set[Tensor] = set()
        self._service = sharded.IdleService(session.peers, self._serve)
        _start_alike(model)
        for number, group in enumerate(self._groups):
            self._take_over(number, group)
        session.part(sharded.idle_rank_servers).append(weakref.WeakMethod(self._serving))

    def before_step(self) -> None:
        self._factor = None
        self._session.progress.gathered_bytes = sum(map(fsdp2.gathered_bytes, self._groups))

    def _take_over(self, number: int, group: Any) -> None:
        (first, *_), peers = fsdp2.sharded_parameters(group), self._session.peers
        all_gather, reduce_scatter = fsdp2.collectives_of(group)
        device = devices.of(group.device)
        # The tuner's groups hold all ranks, in their order.
        whole = first.device_mesh.mesh.tolist() == [*range(peers.size)]  # type: ignore[attr-defined]
        tuned = whole and fsdp2.has_stock_collectives(group)
        if tuned:
            comm = communicator.shared(device.is_async)
            all_gather = _Collective(all_gather, functools.partial(self._all_gather, comm))
            summing = functools.partial(self._reduce_scatter, comm)
            reduce_scatter = _Collective(reduce_scatter, summing)
        announcing = _Collective(all_gather, functools.partial(self._announce, number))
        fsdp2.set_collectives(group, announcing, reduce_scatter)
        if device.is_async or not tuned:
            pause = functools.partial(self._clock.pause, exchange=True)
            vars(group).update(fsdp2.waits_inside(group, pause))
        group.wait_for_unshard = functools.partial(self._weigh, group, group.wait_for_unshard)

    def _weigh(self, group: Any, wait: Callable[[], None]) -> None:
        """Called once a group is gathered. The script may have thawed a parameter."""
        wait()
        if internals.in_backward():
            return
        pairs = zip(fsdp2.sharded_parameters(group), fsdp2.gathered_parameters(group), strict=False)
        for own, parameter in pairs:
            if own.requires_grad and parameter not in self._weighed:
                self._weighed.add(parameter)
                with internals.thawed([parameter]):
                    parameter.register_hook(self._on_gradient)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def _on_gradient(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not internals.backward_fills_grads():
            return None
        if self._factor is None:
            self._factor = self._batch.gradient_weight() * self._session.peers.size
            internals.after_backward(functools.partial(setattr, self, "_factor", None))
        if not self._factor:
            return torch.zeros_like(gradient)  # It may be NaN, which no factor clears.
        return None if abs(self._factor - 1) < 1e-15 else gradient * self._factor

    def _all_gather(self, comm: communicator.Communicator, stock: Any, **call: Any) -> Any:
        """FSDP has put this rank's shard in its place in the output."""
        with self._clock.pause(exchange=True):
            if call["group"].size() != comm.transport.size:  # After `reshard_after_forward=n`.
                return stock(**call)
            return comm.all_gather(call["output_tensor"].detach())

    def _reduce_scatter(self, comm: communicator.Communicator, stock: Any, **call: Any) -> Any:
        output, op = call["output_tensor"], call["op"]
        with self._clock.pause(exchange=True):
            if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
                return stock(**call)
            summed = comm.reduce_scatter(call["input_tensor"], into=output)
        if op == dist.ReduceOp.AVG:
            torch.div(summed, comm.transport.size, out=output)
        elif summed.data_ptr() != output.data_ptr():
            output.copy_(summed)
        return None

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        self._reshard()
        with self._service.serving():
            yield
        self._reshard()

    def _serve(self, number: int) -> None:
        fsdp2.gather_and_drop(self._groups[number])

    def _announce(self, number: int, stock: Any, **call: Any) -> Any:
        self._service.announce(number)
        return stock(**call)

    def _reshard(self) -> None:
        for group in self._groups:
            group.reshard()


class _Collective:
    """FSDP's own, with another call in its place, which is given it."""

    def __init__(self, stock: Any, call: Callable[..., Any]) -> None:
        self.allocate = stock.allocate
        self._call = functools.partial(call, stock)

    def __call__(self, **call: Any) -> Any:
        return self._call(**call)


@torch.no_grad()
def _start_alike(model: nn.Module) -> None:
    """Each shard has one value by construction, unless the mesh also replicates it."""
    parameters: list[Any] = list(model.parameters())
    for parameter in filter(fsdp2.is_distributed, parameters):
        for dimension in fsdp2.replica_dimensions(parameter):
            own, group = shards.local(parameter), parameter.device_mesh.get_group(dimension)
            sent = own.to(parameter.device_mesh.device_type).contiguous()
            dist.broadcast(sent, group=group, group_src=0)
            own.copy_(sent)
