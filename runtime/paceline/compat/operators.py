"""Watching the operators that torch runs, below autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from paceline.common.nested import tensors_in


class Operator(NamedTuple):
    """One call of one of torch's operators."""

    name: str
    arguments: dict[str, Any]
    """By name, with the defaults."""
    written: list[Tensor]
    """The arguments that it changes."""
    pointwise: bool = False
    is_view: bool = False


class OperatorWatcher(TorchDispatchMode):
    """Sees each operator that this thread runs. What torch.compile has fused is not seen."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watching = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self) -> None:
        self._watching = True
        TorchDispatchMode.__enter__(self)

    def stop(self) -> None:
        """Under a later mode, or from another thread, it can only fall silent."""
        if self._watching and _get_current_dispatch_mode() is self:
            TorchDispatchMode.__exit__(self, None, None, None)
        self._watching = False

    def after_operator(self, operator: Operator, result: Any) -> None:
        pass

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # While torch.compile is at work, its tensors are stand-ins.
        if self._watching and CompileContext.try_get() is None:
            self.after_operator(_operator(func, args, kwargs or {}), result)
        return result


def _operator(func: Any, args: Any, kwargs: dict[str, Any]) -> Operator:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return Operator(f"the operator {func}", {"all": (args, kwargs)}, [])
    declared, tags, name = func._schema.arguments, func.tags, func.overloadpacket.__name__
    given = {each.name: each.default_value for each in declared}
    given |= {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs
    written = [given[each.name] for each in declared if each.is_write]
    undeclared = name.startswith(("_unsafe_view", "unsafe_split"))
    is_view = func.is_view or torch.Tag.inplace_view in tags or undeclared
    return Operator(name, given, [*tensors_in(written)], torch.Tag.pointwise in tags, is_view)
