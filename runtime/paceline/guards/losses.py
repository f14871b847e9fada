"""Seeing a script's loss, for a few steps. Only the call of `backward` knows which tensor it is."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.common.attributes import replaced
from paceline.compat import internals
from paceline.job.session import Session

Listener = Callable[[Tensor], None]


class Losses:
    """A part of the session. torch is left as it is while nobody listens."""

    def __init__(self, session: Session) -> None:
        self._listeners: list[weakref.WeakMethod[Listener]] = []
        self._patch = contextlib.ExitStack()

    def listen(self, method: Listener) -> None:
        """They are told in the order in which they came."""
        if not self._listeners:
            backward = self._telling(torch.autograd.backward)
            self._patch.enter_context(replaced(torch.autograd, backward=backward))
        if (listener := weakref.WeakMethod(method)) not in self._listeners:
            self._listeners.append(listener)

    def forget(self, method: Listener) -> None:
        self._listeners = [each for each in self._listeners if each() not in (None, method)]
        if not self._listeners:
            self.close()

    def close(self) -> None:
        self._patch.close()

    def _telling(self, backward: Callable[..., None]) -> Any:
        def call(tensors: Any, *args: Any, **kwargs: Any) -> None:
            is_loss = isinstance(tensors, Tensor) and not internals.in_backward()
            for listener in [*self._listeners] if is_loss else ():
                if tell := listener():
                    tell(tensors)
            backward(tensors, *args, **kwargs)

        return torch.compiler.disable(call, recursive=True)
