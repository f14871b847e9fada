"""Watches every operator, and fails when two streams touch the same bytes in no fixed order.

A tensor counts as being on the device if it was put there, or made from one that is. Memory that
the allocator hands out again too early is not simulated.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from lab.device.lagging import LaggingDevice, LaggingStream, Position

# Their results, or the shapes of them, are needed on the host.
_BY_ROW = "index_select", "index_copy_", "index_add_"
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}
# As it was before `swap.watched` made it count as a wait.
_tolist = Tensor.tolist


class StreamOrderError(AssertionError):
    """Two streams use a tensor, one of them writes it, and neither waits for the other."""


class _Use(NamedTuple):
    stream: LaggingStream
    start: int
    stop: int
    writes: bool


class CheckedDevice(LaggingDevice):
    def __init__(self, steps_behind: int) -> None:
        super().__init__(steps_behind)
        self._uses = WeakIdKeyDictionary()
        """For each storage on the device, the latest use of each kind: its number and operator."""
        self.errors: list[StreamOrderError] = []
        """Kept as well as raised, since a lane or a thread may catch them."""

    def activate(self) -> None:
        on_main = threading.current_thread() is threading.main_thread()
        if not on_main and not getattr(self.local, "watched", False):
            self.local.watched = True
            self.watching().__enter__()  # For the thread's life.

    def watching(self) -> TorchDispatchMode:
        return _Watcher(self)

    def from_host(self, tensor: Tensor) -> Tensor:
        if self.holds(tensor):
            return tensor
        copy = tensor.clone()
        self.use("from_host", reads=[], writes=[copy])
        return copy

    def to_host(self, tensor: Tensor) -> Tensor:
        self.use("to_host", reads=[tensor] if self.holds(tensor) else [], writes=[])
        with _disable_current_modes():
            return super().to_host(tensor)

    def complete(self, position: Position) -> None:
        with _disable_current_modes():
            super().complete(position)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._uses

    def synchronise(self, what: str) -> None:
        """As an operator does whose result the host needs."""
        self.note_wait(what)
        self.complete(self.stream().position.copy())

    def use(self, name: str, *, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        """Queue work in the current stream. What it writes is on the device from now on."""
        stream = self.stream()
        with self._lock:
            number = stream.advance()
            for tensors, written in ((reads, False), (writes, True)):
                for tensor in tensors:
                    if tensor.layout is torch.strided and tensor.numel():
                        use = _Use(stream, *_span(tensor), written)
                        earlier = self._uses.setdefault(tensor.untyped_storage(), {})
                        self._check(name, use, earlier)
                        earlier[use] = number, name

    def _check(self, name: str, use: _Use, earlier: dict[_Use, tuple[int, str]]) -> None:
        for other, (number, other_name) in earlier.items():
            overlaps = other.start < use.stop and use.start < other.stop
            ordered = use.stream.position[other.stream] >= number
            if overlaps and not ordered and (use.writes or other.writes):
                error = StreamOrderError(
                    f"{name} {_verb(use)} a tensor in {use.stream.name} while {other_name} "
                    f"{_verb(other)} it in {other.stream.name}"
                )
                self.errors.append(error)
                raise error

    @contextlib.contextmanager
    def as_autograd_would(self) -> Iterator[None]:
        """It adds up a parameter's gradients in that parameter's stream, behind their maker."""
        node, maker = torch._C._current_autograd_node(), self.stream()
        if node is None or "AccumulateGrad" not in node.name() or maker.name != "a side stream":
            yield
            return
        self.default_stream.wait_for(maker.mark())
        with self.default_stream.current():
            yield


class _Watcher(TorchDispatchMode):
    def __init__(self, device: CheckedDevice) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, device = kwargs or {}, self._device
        result = func(*args, **kwargs)
        reads = [tensor for tensor in _tensors((args, kwargs)) if device.holds(tensor)]
        if not reads or func.is_view or func.namespace != "aten":
            return result
        name, schema = func.overloadpacket.__name__, func._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        changed = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        if name.startswith("new_") or name.endswith("_like"):
            reads = []
        writes = _tensors(changed or result)
        if name in _BY_ROW and args[1] == 0 and device.holds(args[0]):
            # A cache's rows are read and written in two streams, but never the same ones.
            rows = [args[0][row] for row in set(_tolist(args[2]))]
            reads, writes = (reads[1:], rows) if changed else ([*rows, *reads[1:]], writes)
        with device.as_autograd_would():
            device.use(name, reads=reads, writes=writes)
        if name in _WAITING:
            device.synchronise(name)
        return result


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    first, length = int(tensor.storage_offset()), 1 + sum((n - 1) * stride for n, stride in steps)
    return first * tensor.itemsize, (first + length) * tensor.itemsize


def _verb(use: _Use) -> str:
    return "writes" if use.writes else "reads"
