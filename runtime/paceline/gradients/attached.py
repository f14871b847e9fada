"""Methods of one model object, which its copies and pickles do not inherit."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

_NOTHING = object()


def attach(model: nn.Module, name: str, function: Callable[..., Any]) -> None:
    vars(model)[name] = _Attached(model, name, function)
    # Pickling and copying ask the object itself for this, and not its class.
    vars(model).setdefault("__getstate__", _Attached(model, "__getstate__", _plain_state(model)))


def detach(model: nn.Module) -> None:
    for name, value in [*vars(model).items()]:
        if isinstance(value, _Attached) and value.hidden is _NOTHING:
            del vars(model)[name]
        elif isinstance(value, _Attached):
            vars(model)[name] = value.hidden


def _plain_state(model: nn.Module) -> Callable[[], dict[str, Any]]:
    def state() -> dict[str, Any]:
        whole = type(model).__getstate__(model)
        plain = {name: v.hidden if isinstance(v, _Attached) else v for name, v in whole.items()}
        return {name: value for name, value in plain.items() if value is not _NOTHING}

    return state


def is_prepared(model: nn.Module) -> bool:
    return isinstance(vars(model).get("no_sync"), _Attached)


class _Attached:
    def __init__(self, model: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._function = function
        self.hidden: Any = vars(model).get(name, _NOTHING)
        self._reduced: tuple[Any, ...]
        """For the few modules that copy their attributes themselves."""
        if isinstance(before := self.hidden, _Attached):
            self.hidden, self._reduced = before.hidden, before._reduced
        elif hasattr(type(model), name) and name not in vars(model):
            self._reduced = getattr, (model, name)
        else:
            self._reduced = functools.partial, (vars(model).get(name, contextlib.nullcontext),)
        # Libraries read `forward`'s signature to decide what to pass it.
        functools.update_wrapper(self, getattr(model, name, function), updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
