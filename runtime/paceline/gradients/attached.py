"""Methods of one model object, which its copies and pickles do not inherit."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def attach(model: nn.Module, name: str, function: Callable[..., Any]) -> None:
    vars(model)[name] = _Attached(model, name, function)


def is_prepared(model: nn.Module) -> bool:
    return isinstance(vars(model).get("no_sync"), _Attached)


class _Attached:
    def __init__(self, model: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._function = function
        if hasattr(type(model), name) and name not in vars(model):
            self._reduced: tuple[Any, ...] = getattr, (model, name)
        else:
            self._reduced = functools.partial, (vars(model).get(name, contextlib.nullcontext),)
        # Libraries read `forward`'s signature to decide what to pass it.
        functools.update_wrapper(self, getattr(model, name, function), updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
