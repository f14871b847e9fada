"""Leaving out the large outputs that a module returns beside its loss, if the script drops them.

Logits can be gigabytes, and at padded positions no piece would give the stock values. The first
calls show whether the script reads or keeps them. If it begins to later, they are computed then.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.compat import internals, operators
from paceline.lending.calls import Flat
from paceline.lending.gradient_routes import reaching, tied


def has_loss(output: Flat) -> bool:
    return any(tensor.is_floating_point() and not tensor.ndim for tensor in output.tensors)


def is_large(tensor: Tensor) -> bool:
    """Whether it has a vector for each position of each row."""
    return tensor.ndim > 2


def without_large(output: Flat) -> Flat:
    """A zero stands for each, and adds up like any sum."""
    zero = functools.partial(torch.zeros, (), dtype=torch.int8, device="cpu")
    return Flat(output.skeleton, [zero() if is_large(t) else t for t in output.tensors])


class Withholding:
    """One site's large outputs, for as long as the script holds them."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._given: list[weakref.ref[_Stub]] = []
        self.was_watched = self.was_used = False

    def watched(self, output: Flat) -> Flat:
        """With the true values, whose use is noticed."""
        self.was_watched = True
        value = output.tensors.__getitem__
        tensors = [
            self._stub(tensor, functools.partial(value, number)) if is_large(tensor) else tensor
            for number, tensor in enumerate(output.tensors)
        ]
        return Flat(output.skeleton, tensors)

    def completed(self, output: Flat, compute: Callable[[], Flat]) -> Flat:
        """`output` lacks its large tensors, and `compute` makes the whole call."""
        weight = next((p for p in self._module.parameters() if p.requires_grad), torch.empty(0))
        version, whole = internals.version(weight), list[Tensor]()

        def value(number: int) -> Tensor:
            if not whole and internals.version(weight) != version:
                raise RuntimeError("an output was first read after the update. Pass balance=False.")
            if not whole:
                with torch.set_grad_enabled(not internals.in_backward()):
                    # Other ranks await this call's gradients, even if its loss is not used.
                    whole.extend(tied(compute(), [reaching(output.tensors)]).tensors)
            return whole[number]

        tensors = [*output.tensors]
        for number, tensor in enumerate(tensors):
            if tensor.dtype is torch.int8 and not tensor.ndim:
                # No gradient fits it, so an autograd function that is given it fails aloud.
                body = torch.empty(0, requires_grad=True)
                tensors[number] = self._stub(body, functools.partial(value, number))
        return Flat(output.skeleton, tensors)

    def before_backward(self) -> None:
        """What the script still holds, it may read once the weights have changed."""
        given, self._given = self._given, []
        for each in given:
            if (stub := each()) is not None:
                stub.fetch()

    def _stub(self, body: Tensor, value: Callable[[], Tensor]) -> Tensor:
        def fetch() -> Tensor:
            self.was_used = True
            return value()

        stub = body.as_subclass(_Stub)
        stub.fetch = fetch
        self._given = [*(each for each in self._given if each() is not None), weakref.ref(stub)]
        return stub


class _Stub(Tensor):
    """Gives way to the true tensor in whatever is done with it."""

    fetch: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.grad_fn.__get__:  # type: ignore[union-attr]
            return None  # That is how Paceline itself finds where backward begins.
        args, kwargs = operators.map_only(cls, lambda stub: stub.fetch(), (args, kwargs or {}))
        return func(*args, **kwargs)
