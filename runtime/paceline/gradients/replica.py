"""Making a model's backward pass give every rank the gradient of the whole batch.

The script keeps its own model object, with its keys, attributes and methods. Hooks on the
parameters see the gradients come, and `forward` is only watched: its outputs are returned as they
are.

A rank's mean loss over its share, times its weight `w`, sums over the ranks to the batch's mean.
Gradients left by earlier synchronised passes are the same everywhere, and the weights sum to 1, so
they come through unchanged, and each `grad` can be weighted whole just before it is summed.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from paceline.collectives.buckets import USUAL_BYTES
from paceline.common.nested import tensors_in
from paceline.compat import internals
from paceline.gradients import sparse
from paceline.gradients.accumulation import Accumulation
from paceline.gradients.attached import attach
from paceline.gradients.buffers import Buffers
from paceline.gradients.ddp import Exchange
from paceline.gradients.reducer import Reducer
from paceline.gradients.replication import copy_from
from paceline.gradients.trained import TrainedSet
from paceline.hardware.clock import Clock
from paceline.job.seams import DrawnBatch
from paceline.job.session import Session

_RESIZED = (
    "Paceline has just changed the ranks' shares. If the script carries state from one batch to "
    "the next, pass balance=False to paceline.prepare."
)


class Watcher(Protocol):
    """Sees what goes into each training forward pass, and what comes out."""

    def before_forward(self, inputs: Any) -> contextlib.AbstractContextManager[Any]:
        """The pass runs inside what this returns."""

    def after_forward(self, inputs: Any, output: Any) -> None: ...


@dataclasses.dataclass
class _Pass:
    """A backward pass that has reached the model."""

    exchanges: bool
    outermost: bool
    """Whether it is known not to be the recomputation of a reentrant checkpoint."""
    ending: bool = False
    """Whether autograd is to call back at its end."""


class Replica:
    """This rank's copy of the model. Constructing it is collective."""

    def __init__(
        self,
        model: nn.Module,
        session: Session,
        exchange: Exchange,
        *,
        batch: DrawnBatch,
        clock: Clock,
    ) -> None:
        self._model, self._session, self._batch, self._clock = model, session, batch, clock
        self._void = session.void
        self._exchange, self._all_used = exchange, not exchange.find_unused_parameters
        self.exchanges = self.generation = 0
        """Counts of the backward passes that were exchanged, and of the changes to `trained`."""
        self.watchers: list[Watcher] = []
        self._trained = TrainedSet(model, session)
        self._accumulation = Accumulation()
        self._quiet = False
        self._asked_to_exchange: bool | None = None
        """By the forward passes since the last backward pass. None if there were none."""
        self._pass: _Pass | None = None
        self._rivals: weakref.WeakSet[Replica] = weakref.WeakSet()
        """Other prepared models that share a parameter. Only the one called last is active."""
        self._hooks = internals.GradientHooks({})
        self._buffers_owner = model if exchange.share_buffers else nn.Module()
        self._buffers = Buffers(self._buffers_owner, session.peers)
        self._build()
        self._run = model.forward
        # What the model calls is compiled, and the bookkeeping around it is not.
        attach(model, "forward", torch.compiler.disable(self._forward, recursive=False))
        attach(model, "no_sync", self._no_sync)

    @property
    def trained(self) -> dict[str, Tensor]:
        return self._trained.named

    @property
    def holds_unexchanged(self) -> bool:
        return self._accumulation.weight is not None

    def before_step(self) -> None:
        if not self._trained.may_have_changed():
            return
        before = [*map(id, self.trained.values())]
        if new := self._trained.look():
            # Each rank has its own random numbers by now.
            copy_from(0, [*new, *self._model.buffers()])
            self._buffers.find(self._buffers_owner)
        if has_changed := before != [*map(id, self.trained.values())]:
            self._build()
        if new or has_changed:
            self._session.obstacles.add("the script has added or thawed parameters")

    def regroup(self) -> None:
        """Collective. The parameters hold no gradients, so the old buckets can go first."""
        self._pass = self._asked_to_exchange = None
        self._accumulation.clear()
        self._buffers.find(self._buffers_owner)
        vars(self).pop("_reducer", None)
        self._build()

    def share_buffers(self, src: int) -> None:
        self._buffers.share_all(src)

    def can_adopt(self, parameter: Tensor) -> bool:
        """Whether its gradient is still as one backward pass left it, where ours lie."""
        gradient, device = parameter.grad, self._reducer.parameters[0].device
        fresh = gradient is None or not (gradient.is_sparse or internals.version(gradient))
        return fresh and parameter.device == device

    def adopt(self, parameters: dict[str, Tensor]) -> None:
        """Collective. Exchange these gradients now, and from now on with the model's."""
        Reducer(parameters, (), self._session.peers, Exchange()).add_up(self._batch.weight())
        self._trained.adopt(parameters)
        self._trained.look()
        self._session.obstacles.add("the script trains a parameter outside the model")
        self._all_used = False
        self._build()

    def _build(self) -> None:
        left_out = sparse.parameters_of(self._model)
        self._hooks.pause()
        with internals.thawed([*self.trained.values()]):
            peers, changed = self._session.peers, self._buffers.have_changed
            self._reducer = Reducer(self.trained, left_out, peers, self._exchange, changed)
            numbered, own = enumerate(self._reducer.parameters), weakref.ref(self)
            self._hooks = internals.GradientHooks({p: _gradient_hook(own, n) for n, p in numbered})
        self._accumulation.parameters = self._reducer.parameters
        self._first_pass = True
        self.generation += 1
        self._meet_rivals(self._session.part(_replicas))
        self._activate()

    def _meet_rivals(self, living: "weakref.WeakSet[Replica]") -> None:
        own = set(self._reducer.parameters)
        for other in living:
            if other is not self and not own.isdisjoint(other._reducer.parameters):
                self._rivals.add(other)
                other._rivals.add(self)
        living.add(self)

    def _activate(self) -> None:
        self.active = True
        for rival in self._rivals:
            rival.active = False

    def wants_exchange(self) -> bool:
        """Scripts for DDP also set its flag themselves."""
        return not self._quiet and vars(self._model).get("require_backward_grad_sync", True)

    @contextlib.contextmanager
    def _no_sync(self) -> Iterator[None]:
        before, self._quiet = self._quiet, True
        try:
            yield
        finally:
            self._quiet = before

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._void.cause or not torch.is_grad_enabled():
            return _call(self._run, args, kwargs)
        with self._before_forward((args, kwargs)), internals.compiling_in_buckets(USUAL_BYTES):
            try:
                output = _call(self._run, args, kwargs)
            except (RuntimeError, ValueError) as error:
                if self._batch.resized:
                    error.add_note(_RESIZED)
                raise
        self._after_forward((args, kwargs), output)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, inputs: Any) -> contextlib.AbstractContextManager[Any]:
        if internals.in_backward():  # The whole model is checkpointed.
            return contextlib.nullcontext()
        if self._pass:
            self._abandon(self._pass)
        if self._batch.is_active:
            self.before_step()
        if not self.active:
            self._activate()
        watching = contextlib.ExitStack()
        for watcher in self.watchers:
            watching.enter_context(watcher.before_forward(inputs))
        return watching if self.watchers else contextlib.nullcontext()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, inputs: Any, output: Any) -> None:
        if self._pass:
            return
        for watcher in self.watchers:
            watcher.after_forward(inputs, output)
        # As under DDP, the forward pass decides whether its backward pass exchanges.
        self._asked_to_exchange = self._asked_to_exchange or self.wants_exchange()
        if self._accumulation.weight is not None:
            self._accumulation.make_ready_for(self._batch.weight())
        for node in {tensor.grad_fn for tensor in tensors_in(output)}:
            if node is not None:
                node.register_prehook(self._on_output)

    def _on_output(self, _: object) -> None:
        if self._pass or self._void.cause or not internals.backward_fills_grads():
            return
        if not self.active:
            raise RuntimeError(
                "two prepared models share a parameter, and the other was called between this "
                "one's forward and backward passes. Put both in one module, and prepare that."
            )
        if self._begin(outermost=True).exchanges and not self._all_used:
            self._reducer.skip_unreached()

    def _begin_unannounced(self) -> _Pass | None:
        """A gradient came before any output's. Outside the loop, one rank may use a part."""
        ours = self._batch.is_active or self._asked_to_exchange is not None
        return self._begin(outermost=False) if ours else None

    def _begin(self, *, outermost: bool) -> _Pass:
        asked, self._asked_to_exchange = self._asked_to_exchange, None
        weight = self._accumulation.begin_pass(self._batch.gradient_weight())
        self._pass = _Pass(self.wants_exchange() if asked is None else asked, outermost)
        self._call_back(self._pass)
        # A quiet pass needs no more calls. And the script's own hooks must come before a send.
        if self._first_pass or not self._pass.exchanges:
            self._first_pass = False
            self._hooks.pause()
            if self._pass.exchanges:
                self._hooks.resume()
        if self._pass.exchanges:
            self._reducer.begin(weight)
        return self._pass

    def _call_back(self, running: _Pass) -> None:
        running.ending = True
        internals.after_backward(functools.partial(self._end, running))

    def _end(self, running: _Pass) -> None:
        if self._void.cause:
            return
        if running.exchanges and self._all_used and self._reducer.awaited():
            running.ending = False  # The pass that recomputed this one may yet reach the rest.
            if running.outermost:
                self._abandon(running)
            return
        self._pass = None
        if running.exchanges:
            shares = self._batch.shares or (1,)
            with self._clock.pause(exchange=True), self._void.absorbing():
                self._accumulation.clear()
                if self._reducer.finish(all_used=self._all_used):
                    self._buffers.after_exchange(shares.index(max(shares)))
            self.exchanges += 1
            progress, pipeline = self._session.progress, self._reducer.pipeline
            progress.allreduce, progress.tuning = vars(pipeline.choice), pipeline.tuning
        else:
            self._hooks.resume()

    def _abandon(self, running: _Pass) -> None:
        """A pass did not come to its end. That is harmless only if no gradient had come."""
        self._pass = None
        self._hooks.resume()
        if not running.ending:
            raise RuntimeError(
                f"parameter {self._reducer.awaited()[0].name!r} got no gradient, though "
                "find_unused_parameters=False promises that every step uses every parameter. "
                "Leave that option out."
            )
        if running.exchanges and self._reducer.has_begun():
            raise RuntimeError(
                "the last backward pass failed while its gradients were being exchanged, so the "
                "ranks are out of step and training cannot go on."
            )


def _replicas(session: Session) -> "weakref.WeakSet[Replica]":
    return weakref.WeakSet()


def exchanged_in(session: Session) -> set[Tensor]:
    """The parameters whose gradients some prepared model exchanges."""
    return {p for replica in session.part(_replicas) for p in replica.trained.values()}


def _call(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A frame for torch.compile to start in. It starts in none of torch's own modules."""
    return forward(*args, **kwargs)


def _gradient_hook(owner: "weakref.ref[Replica]", number: int) -> Callable[[Tensor], None]:
    """Runs for every parameter in every pass. Held strongly, a model would never be freed."""

    def on_gradient(_: Tensor) -> None:
        replica = owner()
        if replica is None or not replica.active or replica._void.cause:
            return
        running = replica._pass or replica._begin_unannounced()
        if running and running.exchanges:
            if not running.ending:
                replica._call_back(running)
            replica._reducer.add(number)

    return on_gradient
