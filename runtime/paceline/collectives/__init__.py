"""Collectives that fit themselves to the links between the ranks.

All ranks make the same calls in the same order, from one thread, with tensors of the same shape
and dtype. All end with the same bits. A call that fails raises RuntimeError.
"""

import contextlib

from torch import Tensor

from paceline.collectives.communicator import shared
from paceline.collectives.gradients import GradientExchange, register_hook
from paceline.compat import operators
from paceline.hardware import devices
from paceline.job import session

__all__ = ["GradientExchange", "all_reduce", "broadcast", "reduce_scatter", "register_hook"]


def all_reduce(tensor: Tensor) -> Tensor:
    """Replace `tensor` with its sum over all ranks, and return it."""
    _note("all_reduce")
    # Without a clock to pause, a small tensor's call takes little longer than the library's.
    quick = type(tensor) is Tensor and tensor.is_cpu and session.current().clock is None
    if not (quick and shared(False).shortcut(tensor)):
        with _not_compute():
            shared(_on_gpu(tensor)).all_reduce(tensor)
    return tensor


def broadcast(tensor: Tensor, *, src: int = 0) -> Tensor:
    """Replace `tensor` with rank `src`'s, and return it."""
    _note("broadcast")
    with _not_compute():
        shared(_on_gpu(tensor)).broadcast(tensor, src)
    return tensor


def reduce_scatter(tensor: Tensor) -> Tensor:
    """Return this rank's rows of the sum over all ranks, cut as by `torch.tensor_split`."""
    _note("reduce_scatter")
    with _not_compute():
        return shared(_on_gpu(tensor)).reduce_scatter(tensor)


def _note(name: str) -> None:
    if operators.is_watched():  # An error inside the call would spoil all later ones.
        raise RuntimeError(f"{name} is called in a comparison")
    if (obstacles := session.current().obstacles).are_sought:
        obstacles.see_call(name)


def _not_compute() -> contextlib.AbstractContextManager[None]:
    clock = session.current().clock
    return clock.pause() if clock else contextlib.nullcontext()


def _on_gpu(tensor: Tensor) -> bool:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    return devices.of(tensor.device).is_async
