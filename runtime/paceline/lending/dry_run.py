"""Running a module forward and backward so that no trace is left, and no draw is random.

A module that would leave a trace, or call a peer, is stopped before it does.
"""

import contextlib
import functools
import gc
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paceline.common.attributes import replaced
from paceline.common.nested import tensors_in
from paceline.compat import fsdp2, internals, operators, shards
from paceline.lending.calls import IGNORED, Call, Flat, UnfitError, flatten
from paceline.lending.pooling import Pooling, memory
from paceline.lending.withheld import without_large
from paceline.sampling import randomness

_SKETCH = 251
"""A gradient is compared by so many sums of its values. A prime shares no rhythm with a shape."""

USUAL_DRAW = 0.625
"""Stands for a draw between 0 and 1. At a half, noise about zero would not show its scale."""

_NOISE = "bernoulli", "rand", "uniform", "normal", "exponential"


@dataclass
class Traits:
    """What the runs so far have shown of a module."""

    epsilon: float = torch.finfo(torch.float64).eps
    """Of the coarsest type that it computes in."""
    ignored: set[int] = field(default_factory=lambda: {0, IGNORED})
    """The labels that a loss in it may leave out."""
    tosses: bool = False
    """Whether it draws a single number, which may choose what it computes."""
    branches: bool = False
    """Whether it reads a value on the host, as to see if any row is padded."""
    statistics: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """What each BatchNorm found in the first run. Later runs take it as given."""


@dataclass(frozen=True)
class Result:
    output: Flat
    gradients: list[Tensor | None]
    """A sketch for each parameter and input."""


class DryRun:
    def __init__(
        self, module: nn.Module, call: Callable[..., Any], root: nn.Module, device: torch.device
    ) -> None:
        self.traits, self.draw = Traits(), USUAL_DRAW
        self.withholds = False
        self.agree: Callable[[bool], bool] = bool
        """Makes one answer of the answers of all ranks that run it together."""
        self._module, self._call, self._root, self._device = module, call, root, device

    def forward(self, call: Call) -> Flat:
        return self._isolated(lambda: Result(_copied(self._forward(call)), [])).output

    def refuse_pooling(self, call: Call) -> None:
        rows = next(prime for prime in (13, 11, 7, 5, 3) if prime <= max(call.rows, 3))
        few = call.with_rows(rows, lambda _, t: torch.cat([t[:rows], t[: max(rows - len(t), 0)]]))
        few, self.traits.statistics = few.detached(), []
        self._isolated(lambda: Result(_copied(self._forward(few)), []), Pooling(rows, few.tensors))

    def both_ways(
        self, call: Call, pieces: Sequence[Call], join: Callable[[list[Flat]], Flat]
    ) -> Result:
        """Run it in these pieces, and send the same gradients into what `join` gives."""

        def run() -> Result:
            output = join([*map(self._forward, pieces)])
            return Result(_copied(output), self._backward(output, call))

        return self._isolated(run)

    def _isolated(self, run: Callable[[], Result], pooling: Pooling | None = None) -> Result:
        try:
            result = self._without_trace(run, pooling)
        except UnfitError:
            self.agree(False)
            raise
        if not self.agree(True):
            raise UnfitError("leaves a trace on another rank")
        return result

    def _without_trace(self, run: Callable[[], Result], pooling: Pooling | None) -> Result:
        watcher = _Isolation(self.traits, self.draw, internals.batch_counters(self._module))
        watcher.pooling = pooling
        with (
            _attributes_kept(self._module),
            _draws_kept(),
            fsdp2.waiting_inside(self._root, operators.unwatched),
            operators.without_reentrant_checkpoints(),
            torch.compiler.set_stance("force_eager"),
            watcher,
        ):
            try:
                result = run()
            except UnfitError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
                raise UnfitError(f"fails on some of its rows alone ({cause})") from None
        if watcher.has_leaked():
            raise UnfitError("keeps a tensor that it does not return")
        return result

    def _forward(self, call: Call) -> Flat:
        args, kwargs = call.arguments()
        given = flatten((args, kwargs)).skeleton
        torch.manual_seed(0)
        with (
            call.casting(self._device, cache=False),
            replaced(F, batch_norm=_frozen_batch_norm(call.rows, self.traits.statistics)),
        ):
            output = flatten(self._call(*args, **kwargs))
        if flatten((args, kwargs)).skeleton != given:
            raise UnfitError("changes its arguments")
        return without_large(output) if self.withholds else output

    def _backward(self, output: Flat, call: Call) -> list[Tensor | None]:
        """`autograd.grad` touches no `grad` and no reducer, and the hooks free each gradient."""
        ends = [tensor for tensor in output.tensors if tensor.requires_grad]
        leaves = [*shards.leaves_of(self._module, self._root), *call.tensors]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        sketches: list[Tensor | None] = [None] * len(leaves)

        def sketching(number: int) -> Callable[[Tensor | None], Tensor | None]:
            def hook(gradient: Tensor | None) -> Tensor | None:
                if gradient is None:
                    return None
                with operators.unwatched():
                    before, now = sketches[number], sketch(gradient)
                    sketches[number] = now if before is None else before + now
                    return gradient if gradient.is_sparse else _no_memory_like(gradient)

            return hook

        with contextlib.ExitStack() as hooks:
            for number, leaf in enumerate(leaves):
                hooks.enter_context(leaf.register_hook(sketching(number)))
            if ends and leaves:
                with operators.unwatched():
                    slopes = [_slope(number, end) for number, end in enumerate(ends)]
                with replaced(F, batch_norm=_frozen_batch_norm(0, [])):
                    torch.autograd.grad(ends, leaves, slopes, allow_unused=True)
        return sketches


def sketch(tensor: Tensor) -> Tensor:
    values = tensor.detach().to_dense().reshape(-1)
    values = torch.view_as_real(values).reshape(-1) if values.is_complex() else values
    wide = torch.promote_types(values.dtype, torch.float32)
    whole = len(values) - len(values) % _SKETCH
    sums = values[:whole].view(-1, _SKETCH).sum(0, dtype=wide)
    sums[: len(values) - whole] += values[whole:]
    return sums


def _no_memory_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand_as(tensor)


def _slope(number: int, end: Tensor) -> Tensor:
    if not end.ndim:  # A mean's gradient is small, and must not drown in the rows'.
        return torch.full_like(end, 32 + number)
    generator = torch.Generator(end.device).manual_seed(number)
    noise = torch.randn(end.shape, generator=generator, dtype=end.dtype, device=end.device)
    return noise.div_(max(end.numel(), 1) ** 0.5)


def _copied(flat: Flat) -> Flat:
    with operators.unwatched():
        return Flat(flat.skeleton, [tensor.detach().clone() for tensor in flat.tensors])


def _frozen_batch_norm(rows: int, statistics: list[tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    """Lent rows get their owner's statistics, so only the rest of the module needs a proof."""
    plain, known = F.batch_norm, deque(statistics)

    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training and len(input) != rows:
            raise UnfitError("has a BatchNorm that is recomputed, or is not over its rows")
        if training and not known:
            with operators.unwatched():
                like = next((t for t in (weight, running_mean) if t is not None), input)
                values = input.detach().to(like.dtype)
                statistics.append(torch.var_mean(values, [0, *range(2, input.ndim)], correction=0))
            known.append(statistics[-1])
        if training:
            running_var, running_mean = known.popleft()
        return plain(input, running_mean, running_var, weight, bias, False, momentum, eps)

    return batch_norm


class _Isolation(operators.OperatorWatcher):
    def __init__(self, traits: Traits, draw: float, counters: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._traits, self._draw, self._counters = traits, draw, counters
        self.pooling: Pooling | None = None
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def has_leaked(self) -> bool:
        if self._made:
            gc.collect()
        return bool(self._made)

    def run(self, operation: operators.Operation, plain: Callable[[], Any]) -> Any:
        operator, arguments, written = operation
        name, changed = operator.name, written
        if operator.calls_peers:
            raise UnfitError("calls the other ranks")
        if any(t is counter for t in written for counter in self._counters):
            return written[0]
        if "batch_norm" in name and "backward" not in name and arguments.get("training"):
            changed = [*written, *tensors_in(arguments.get("running_mean"))]
        if arguments.get("generator") or any(each not in self._made for each in memory(changed)):
            raise UnfitError("changes an input, a buffer or other state")
        self._traits.branches |= name in ("_local_scalar_dense", "nonzero")
        for chance in arguments.keys() & ("dropout_p", "dropout", "p" if "dropout" in name else ""):
            arguments[chance] = 0.0
        if "ignore_index" in arguments:
            self._traits.ignored.add(arguments["ignore_index"])
        result = plain()
        if operator.is_random and name.startswith(_NOISE) and name != "randperm":
            self._steady(name, result, arguments)
        if operator.makes_memory:
            self._note(result, arguments)
        if self.pooling and (operator.makes_memory or written):
            self.pooling.note(operation, [*tensors_in(result)])
        return result

    def _steady(self, name: str, noise: Tensor, given: dict[str, Any]) -> None:
        """The same for every row, so that it does not matter in which piece a row is."""
        self._traits.tosses |= noise.numel() == 1
        if name.startswith("bernoulli"):
            noise.fill_(self._draw >= 0.5)
        elif noise.is_floating_point():
            low, high = given.get("from", 0), given.get("to", 1)
            noise.fill_(self._draw).mul_(given.get("std", high - low)).add_(given.get("mean", low))
        elif noise.numel():
            noise.fill_(noise.flatten()[0].clone())
            torch.manual_seed(0)

    def _note(self, result: Any, arguments: dict[str, Any]) -> None:
        self._made.update(memory(outputs := [*tensors_in(result)]))
        epsilon = max(map(_epsilon, (tensor.dtype for tensor in outputs)), default=0.0)
        given = (t for t in tensors_in(arguments) if t.is_floating_point())
        if epsilon > self._traits.epsilon and any(tensor.numel() > 1 for tensor in given):
            self._traits.epsilon = epsilon


@functools.cache
def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


@contextlib.contextmanager
def _draws_kept() -> Iterator[None]:
    with randomness.kept(()):
        before = random.getstate(), randomness.capture(())["numpy"]
        yield
        if before != (random.getstate(), randomness.capture(())["numpy"]):
            raise UnfitError("draws from Python's or NumPy's generator")


@contextlib.contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """Whatever a module assigns or appends to itself is undone, and named."""
    held: list[tuple[str, Any, Any]] = []
    for path, module in model.named_modules():
        own = {name: v for name, v in vars(module).items() if name not in fsdp2.SWAPPED}
        containers = ((n, v) for n, v in own.items() if isinstance(v, dict | list | set | deque))
        held += [
            (f"{path}.{name}", value, dict(value) if isinstance(value, dict) else [*value])
            for name, value in containers
        ]
        held.append((path, vars(module), own))
    plain = [t for t in (*model.parameters(), *model.buffers()) if not shards.is_divided(t)]
    values = [(tensor, tensor.data) for tensor in plain]
    changed = []
    try:
        yield
    finally:
        for tensor, data in values:
            if tensor.untyped_storage() is not data.untyped_storage():
                tensor.data = data
                changed.append("a parameter or buffer")
        for path, container, before in held:
            names = _undo(container, before)
            changed += [repr(f"{path}.{n}".replace("_buffers.", "").strip(".")) for n in names]
    if changed:
        raise UnfitError(f"keeps state in {changed[0]}")


def _undo(now: Any, before: Any) -> list[Any]:
    """The keys that had changed."""
    if not isinstance(now, dict):
        if len(now) == len(before) and all(map(_is_same, now, before)):
            return []
        now.clear()
        (now.update if isinstance(now, set) else now.extend)(before)
        return [""]
    keys = (key for key in (*now, *before) if key not in fsdp2.SWAPPED)
    changed = [key for key in keys if not _is_same(now.get(key, now), before.get(key, now))]
    for key in {*changed}:
        now.pop(key, None)
        if key in before:
            now[key] = before[key]
    return changed


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) in (int, float, str) and one == other)
