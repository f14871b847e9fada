"""Putting a unit's values in place for the length of its call, and again for its backward pass.

Autograd keeps only a note of each parameter that it will need, so no call holds their memory.
Importing this loads torch.compile's machinery, which takes seconds.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from paceline.common.nested import tensors_in
from paceline.compat import internals, operators, shards
from paceline.compat.owned import Owned, refuse_gradient
from paceline.job import session as sessions
from paceline.job.session import Session
from paceline.sharding.prefetch import Prefetcher
from paceline.sharding.reduction import Reduction
from paceline.sharding.transfers import Fetch, Reader

_UNIT = "_paceline_unit"

_FRESH = 1
"""The version of a gathered tensor that nothing has changed."""


def follow(model: nn.Module, units: Sequence[nn.Module]) -> None:
    """A part that is called by itself, as when it is recomputed, is a unit for that call."""
    for unit in (model, *units):
        vars(unit)[_UNIT] = True
    for module in model.modules():
        is_followed = _before_call in operators.forward_hooks(module)[0].values()
        if not is_followed and next(module.parameters(), None) is not None:
            module.register_forward_pre_hook(_before_call, prepend=True)
            module.register_forward_hook(_after_call, always_call=True)


def members(unit: nn.Module) -> Iterator[nn.Module]:
    """It and the modules below it, as far as the next units."""
    yield unit
    for child in unit.children():
        if _UNIT not in vars(child):
            yield from members(child)


def _before_call(module: nn.Module, _: object) -> None:
    if _UNIT in vars(module) or not torch.compiler.is_compiling():
        _enter(module)


def _after_call(module: nn.Module, _: object, output: object) -> None:
    if _UNIT in vars(module) or not torch.compiler.is_compiling():
        _leave(module, output)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(module: nn.Module) -> None:
    sessions.current().part(Gatherer).enter(module)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(module: nn.Module, output: object) -> None:
    sessions.current().part(Gatherer).leave(module, output)


@dataclass
class _Call:
    module: nn.Module
    members: set[nn.Module]
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    fetch: Fetch | None = None
    gathered: dict[Owned, Tensor] = field(default_factory=dict)
    numbers: dict[object, int] = field(default_factory=dict)
    """The place of each gathered tensor, by its id and by its edge in autograd's graph."""
    nested: int = 0
    """How often it has called itself, and not yet returned."""


class _Note(NamedTuple):
    """Stands for a tensor that backward needs: a view of a parameter, or of a cast of one."""

    parameters: Sequence[Owned]
    number: int
    version: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    start: int


class Gatherer(Reader):
    """A part of the session: the keeper of its owned tensors. Constructing it is collective."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.rank = session.peers.rank
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.prefetcher, self.reduction = Prefetcher(session), Reduction(session)
        self.is_fenced = False
        """Set while only this rank looks into the graph, and so cannot fetch."""
        self._calls: list[_Call] = []
        self._counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._in_backward = False
        self.gathered_bytes = 0
        """In the last forward pass and its backward pass."""

    def enrol(self, parameter: Owned) -> None:
        self.prefetcher.enrol(parameter)
        if parameter.is_floating_point() or parameter.is_complex():
            with internals.thawed([parameter]):
                parameter.register_hook(refuse_gradient)  # type: ignore[no-untyped-call]

    def enter(self, module: nn.Module) -> None:
        if self._calls and module in self._calls[-1].members:
            self._calls[-1].nested += module is self._calls[-1].module
            return
        if not (self._calls or internals.in_backward()):
            self._begin_forward()
        self._calls.append(call := _Call(module, {*members(module)}))
        places = [
            (member, name, parameter)
            for member in members(module)
            for name, parameter in operators.own_parameters(member).items()
            if isinstance(parameter, Owned)
        ]
        if parameters := [*dict.fromkeys(parameter for *_, parameter in places)]:
            with operators.unwatched():
                call.fetch = self._get(parameters)
                call.gathered = self._attached(call.fetch)
        for number, each in enumerate(call.gathered.values()):
            call.numbers[id(each)] = call.numbers[each.grad_fn, each.output_nr] = number
        for member, name, parameter in places:
            operators.put_parameter(member, name, call.gathered[parameter])
            call.undo.callback(operators.put_parameter, member, name, parameter)
        if torch.is_grad_enabled() and not operators.saves_through_hooks():
            call.undo.enter_context(saved_tensors_hooks(self._pack, self._unpack))

    def leave(self, module: nn.Module, output: object) -> None:
        if not self._calls or (call := self._calls[-1]).module is not module:
            return
        if call.nested:
            call.nested -= 1
            return
        self._calls.pop().undo.close()
        ends = {tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn}
        nodes = {parameter: each.grad_fn for parameter, each in call.gathered.items()}
        hook = functools.partial(self._before_backward, [nodes] if nodes else [])
        for node in ends:
            node.register_prehook(hook)
        if not (self._calls or internals.in_backward()):
            self.prefetcher.end_pass()
            self.prefetcher.held = call.fetch if ends else None  # Backward begins with it.
        self._check_unchanged(call)

    def _begin_forward(self) -> None:
        if (wrapper := internals.running_ddp()) and shards.has_owners(wrapper):
            raise RuntimeError(
                "a model that shard_model has divided cannot be wrapped in DDP, as Lightning and "
                "Accelerate would. Use paceline.prepare, or the Hugging Face Trainer."
            )
        self._in_backward = False  # The last one may have failed.
        self.reduction.clear()
        self.prefetcher.end_pass()
        self.prefetcher.fetched_bytes = 0

    def _get(self, parameters: Sequence[Owned]) -> Fetch:
        if self.is_fenced:
            if (held := self.prefetcher.held) and held.is_of(parameters):
                return held
            raise RuntimeError("the other ranks are not here to give their parameters")
        if internals.in_backward():
            self._begin_backward()
        return self.prefetcher.get(parameters)

    def _attached(self, fetch: Fetch) -> dict[Owned, Tensor]:
        parameters = fetch.layout.tensors
        whole = {parameter: fetch.whole(number) for number, parameter in enumerate(parameters)}
        if torch.is_grad_enabled() and (trained := [p for p in parameters if p.requires_grad]):
            inputs = [None if _has_hooks(parameter) else parameter for parameter in trained]
            values = [*map(whole.get, trained)]
            attached = _Gathered.apply(self, trained, values, self.anchor, *inputs)  # type: ignore[no-untyped-call]
            whole.update(zip(trained, attached, strict=True))
        return whole

    def _check_unchanged(self, call: _Call) -> None:
        """A write through `data` leaves no mark, so now and then the values are compared."""
        count = self._counts[call.module] = self._counts.get(call.module, 0) + 1
        for parameter, gathered in call.gathered.items():
            compares = count.bit_count() == 1 and parameter.is_here
            with operators.unwatched():
                differs = compares and not torch.equal(_bytes(gathered), _bytes(parameter.own))
            if differs or internals.version(gathered) > _FRESH:
                raise RuntimeError(
                    f"{type(call.module).__name__} changes a parameter of shape "
                    f"{[*parameter.shape]} while it is called, which a sharded model would lose. "
                    "Change it between the calls, or make it a buffer."
                )

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int] | _Note:
        base = operators.viewed(tensor)
        source = operators.cast_from(base) or id(base)
        for call in reversed(self._calls):
            if (number := call.numbers.get(source)) is not None:
                parameter = (parameters := [*call.gathered])[number]
                whole, version = call.gathered[parameter], internals.version(parameter)
                if _is_laid_alike(base, whole) and tensor.dtype == base.dtype:
                    start = int(tensor.storage_offset() - base.storage_offset())
                    view = tensor.shape, tensor.stride(), start
                    return _Note(parameters, number, version, tensor.dtype, *view)
        with operators.unwatched():
            return tensor.detach(), internals.version(tensor)

    def _unpack(self, saved: tuple[Tensor, int] | _Note) -> Tensor:
        if not isinstance(saved, _Note):
            _check_version(*saved)
            return saved[0]
        _check_version(saved.parameters[saved.number], saved.version)
        with operators.unwatched():
            base = self._get(saved.parameters).whole(saved.number).to(saved.dtype)
            return base.as_strided(saved.shape, saved.strides, base.storage_offset() + saved.start)

    def _before_backward(self, once: list[dict[Owned, Any]], _: object) -> None:
        """At a call's outputs. A rank that used none of its parameters still joins the others."""
        if not internals.backward_fills_grads():
            return
        self._begin_backward()
        if once:
            self._get([*(nodes := once.pop())])
            trained = [parameter for parameter, node in nodes.items() if node]
            if trained and not internals.backward_will_run(nodes[trained[0]]):
                self.reduction.add(trained, [None] * len(trained))

    def _begin_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            internals.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._in_backward = False
        self.prefetcher.end_pass()
        self.reduction.finish(self.prefetcher.trace)
        self.gathered_bytes = self.prefetcher.fetched_bytes

    def take_gradients(self, parameters: Sequence[Owned], gradients: Sequence[Any]) -> None:
        self._begin_backward()
        self.reduction.add(parameters, gradients)


class _Gathered(torch.autograd.Function):
    """Autograd comes to it once a call's gradients are complete.

    Parameters are inputs only so that `autograd.grad` reaches them, and is refused by name. One
    with hooks is left out, or they would be called again with no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, gatherer: Gatherer, parameters: list[Owned], values: list[Tensor], *_: Any
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gatherer, ctx.parameters = gatherer, parameters
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.gatherer.take_gradients(ctx.parameters, gradients)
        is_taken = internals.backward_fills_grads()
        places = zip(ctx.parameters, gradients, ctx.needs_input_grad[4:], strict=True)
        own = (None if is_taken or not asked or _has_hooks(p) else g for p, g, asked in places)
        return None, None, None, None, *own


def _has_hooks(parameter: Tensor) -> bool:
    return operators.has_gradient_hooks(parameter) or bool(
        operators.hooks_after_accumulation(parameter)
    )


def _is_laid_alike(one: Tensor, other: Tensor) -> bool:
    return (one.stride(), one.device) == (other.stride(), other.device)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _check_version(tensor: Tensor, version: int) -> None:
    """Autograd leaves this to whoever saves tensors for it."""
    if internals.version(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {[*tensor.shape]} that backward needs has been modified by an "
            "inplace operation since the forward pass"
        )
