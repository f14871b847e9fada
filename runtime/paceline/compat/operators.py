"""Getting between a script and torch: at a module's call, and at each operator below autograd."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import checkpoint
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_map_only

from paceline.common.attributes import replaced
from paceline.common.nested import tensors_in
from paceline.compat.owned import refuse_gradient

CALL = "_compiled_call_impl"
"""The attribute that a module calls, if it has one, in place of its hooks and `forward`."""

unwatched = _disable_current_modes
map_only = tree_map_only
as_plain_tensors = torch._C.DisableTorchFunctionSubclass


class Operator(NamedTuple):
    """One of torch's operators."""

    call: Callable[..., Any]
    name: str
    declared: tuple[str, ...]
    """The names of its arguments."""
    changes: tuple[str, ...]
    """Those whose values it writes."""
    is_view: bool
    makes_memory: bool
    reduces: bool
    is_random: bool
    calls_peers: bool


class Operation(NamedTuple):
    """One call of an operator."""

    operator: Operator
    arguments: dict[str, Any]
    """By name, without those that keep their defaults."""
    written: list[Tensor]


@functools.cache
def _operator(func: Any) -> Operator:
    declared, name = func._schema.arguments, func.overloadpacket.__name__
    written = tuple(each.name for each in declared if each.is_write)
    shares = name != "lift_fresh" and (func.is_view or name.startswith(("_unsafe", "unsafe")))
    return Operator(
        func,
        name,
        tuple(each.name for each in declared),
        () if torch.Tag.inplace_view in func.tags else written,
        is_view=shares and not written,
        makes_memory=not (shares or written),
        reduces=torch.Tag.reduction in func.tags or "_loss" in name or "entropy" in name,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        calls_peers="c10d" in func.namespace,
    )


class OperatorWatcher(TorchDispatchMode):
    """Inside, each operator but a view goes through `run`, in backward too."""

    supports_higher_order_operators = True
    isolates = True
    """Whether what runs inside must leave no trace."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would give up for good on whatever it first meets inside."""
        return not cls.isolates

    def run(self, operation: Operation, plain: Callable[[], Any]) -> Any:
        """`plain` runs it, on what `operation.arguments` then holds."""
        return plain()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload) or (operator := _operator(func)).is_view:
            return func(*args, **(kwargs or {}))
        placed = operator.declared[: len(args)]
        given = dict(zip(placed, args, strict=True)) | (kwargs or {})
        written = [t for name in operator.changes for t in tensors_in(given.get(name))]
        return self.run(
            Operation(operator, given, written),
            lambda: func(*map(given.get, placed), **{n: given[n] for n in kwargs or ()}),
        )


def is_watched() -> bool:
    modes = _get_current_dispatch_mode_stack()
    return any(isinstance(mode, OperatorWatcher) and mode.isolates for mode in modes)


@contextlib.contextmanager
def watching(watcher: OperatorWatcher) -> Iterator[None]:
    """It may be left inside modes that were entered since."""
    with watcher:
        try:
            yield
        finally:
            modes = [_pop_mode() for _ in _get_current_dispatch_mode_stack()]
            for mode in [*(each for each in reversed(modes) if each is not watcher), watcher]:
                _push_mode(mode)


@contextlib.contextmanager
def telling_of_reads(tell: Callable[[Tensor], None]) -> Iterator[None]:
    """These hand a tensor's values to the host, and are no operators."""

    def telling(read: Callable[..., Any]) -> Any:
        def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            tell(tensor)
            return read(tensor, *args, **kwargs)

        return call

    names = {"tolist", "numpy"} - vars(Tensor).keys()
    for name in names:
        setattr(Tensor, name, telling(getattr(Tensor, name)))
    try:
        yield
    finally:
        for name in names:
            delattr(Tensor, name)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in one block of memory."""
    has_own_operators = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (has_own_operators or tensor.is_nested) and tensor.layout is torch.strided


def call_of(module: nn.Module) -> Callable[..., Any]:
    return vars(module).get(CALL) or module._call_impl


def uncompiled(around: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """`around(call, args, kwargs)`, which torch.compile skips while it still compiles `call`."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)
        try:
            inner = functools.partial(_compiled, compiler, call) if compiler else call
            return around(inner, args, kwargs)
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(compiler)

    return torch.compiler.disable(entry, recursive=False)  # type: ignore[no-any-return]


def is_compiled(call: Callable[..., Any]) -> bool:
    """For one that `uncompiled` has passed on."""
    return isinstance(call, functools.partial) and call.func is _compiled


def _compiled(compiler: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    torch._C._dynamo.eval_frame.set_eval_frame(compiler)
    try:
        return call(*args, **kwargs)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(None)


def forward_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(_gradient_hooks(parameter))


def through_hooks(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """For a gradient that does not reach the parameter by way of autograd."""
    for hook in _gradient_hooks(parameter) if gradient is not None else ():
        gradient = changed if (changed := hook(gradient)) is not None else gradient
    return gradient


def _gradient_hooks(parameter: Tensor) -> list[Callable[[Any], Tensor | None]]:
    return [
        hook for hook in (parameter._backward_hooks or {}).values() if hook is not refuse_gradient
    ]


def hooks_after_accumulation(parameter: Tensor) -> list[Callable[[Tensor], None]]:
    return [*(parameter._post_accumulate_grad_hooks or {}).values()]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def put_parameter(module: nn.Module, name: str, tensor: Any) -> None:
    """It need not be a `Parameter`."""
    module._parameters[name] = tensor
    if isinstance(module, nn.RNNBase) and name in module._flat_weights_names:
        place = module._flat_weights_names.index(name)
        module._flat_weights[place], module._flat_weight_refs[place] = tensor, lambda: tensor  # type: ignore[call-overload]


def forget_weak_references(model: nn.Module) -> None:
    """A tensor cannot be swapped while there are any, and recurrent layers keep some."""
    for module in model.modules():
        for name, parameter in module._parameters.items():
            put_parameter(module, name, parameter)


def saves_through_hooks() -> bool:
    """As under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def viewed(tensor: Tensor) -> Tensor:
    """The tensor of which it is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def cast_from(tensor: Tensor) -> tuple[Any, int] | None:
    """If it is an unchanged cast of an output of a node of autograd's, that node and number."""
    node = tensor.grad_fn
    is_cast = node and node.name() == "ToCopyBackward0" and not tensor._version
    return node.next_functions[0] if node and is_cast else None


def run_last(node: Any) -> None:
    """Autograd turns to this node only when no other is ready."""
    node._set_sequence_nr(0)


@contextlib.contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """Those allow neither `autograd.grad` nor two calls of a module in one backward pass."""
    plain = checkpoint.CheckpointFunction.apply

    def apply(function: Any, keeps_random: bool, *args: Any) -> Any:
        if not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return plain(function, keeps_random, *args)  # type: ignore[no-untyped-call]
        options: Any = {"use_reentrant": False, "preserve_rng_state": keeps_random}
        return checkpoint.checkpoint(function, *args, **options)

    stand_in = type("CheckpointFunction", (), {"apply": staticmethod(apply)})
    with replaced(checkpoint, CheckpointFunction=stand_in):
        yield
