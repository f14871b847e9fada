"""The ways in which a call's output can follow from those of its pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from paceline.lending.calls import Call, Flat


@dataclass(frozen=True)
class Stacked:
    dim: int


@dataclass(frozen=True)
class Summed:
    pass


@dataclass(frozen=True)
class Averaged:
    """A mean over rows, or over the labels of one argument that are not ignored."""

    argument: int | None = None
    ignored: int = 0
    shift: int = 0
    """A language model predicts every token but the first."""

    def counts(self, piece: Call) -> tuple[int, ...]:
        """What each row adds to the divisor."""
        if self.argument is None:
            return (1,) * piece.rows
        labels = piece.tensors[self.argument][..., self.shift :]
        return tuple((labels != self.ignored).reshape(piece.rows, -1).sum(1).tolist())


Rule = Stacked | Summed | Averaged
Rules = Sequence[Sequence[Rule]]
"""For each output, all the rules that comparisons have left standing."""


class UndecidedError(Exception):
    """The rules that are left disagree about these pieces, or do not fit them."""


class EmptyMeanError(UndecidedError):
    """A piece has nothing to take a mean over. No comparison would help."""


def candidates(call: Call, ignored: set[int], whole: Tensor, piece: Tensor) -> list[Rule]:
    if whole.ndim != piece.ndim:
        return []
    if whole.shape != piece.shape:
        return [Stacked(d) for d in range(whole.ndim) if whole.shape[d] != piece.shape[d]]
    counts = [
        Averaged(n, label, shift)
        for n, t in enumerate(call.tensors)
        for label, shift in product(sorted(ignored), range(min(t.ndim, 2)))
        if call.has_rows[n] and not (t.is_floating_point() and label)
    ]
    return [Summed(), Averaged(), *counts] if whole.is_floating_point() else [Summed()]


def join(rules: Rules, pieces: Sequence[Call], outputs: Sequence[Flat]) -> Flat:
    if len(outputs) == 1:
        return outputs[0]
    if any(o.skeleton != outputs[0].skeleton or len(o.tensors) != len(rules) for o in outputs):
        raise UndecidedError
    columns = zip(rules, zip(*(output.tensors for output in outputs), strict=True), strict=True)
    return Flat(outputs[0].skeleton, [joined(each, pieces, values) for each, values in columns])


def joined(rules: Sequence[Rule], pieces: Sequence[Call], values: Sequence[Tensor]) -> Tensor:
    first = rules[0]
    dim = first.dim if isinstance(first, Stacked) else None
    if len({tuple(n for d, n in enumerate(v.shape) if d != dim) for v in values}) > 1:
        raise UndecidedError
    if dim is not None:
        return torch.cat([*values], dim)
    weights, *others = {_weights(rule, pieces) for rule in rules}
    # A term that is zero so far fits every rule.
    if others and any(v.requires_grad or v.any() for v in values):
        raise UndecidedError
    if not all(weights):
        raise EmptyMeanError
    terms = [v if weight == 1 else v * weight for v, weight in zip(values, weights, strict=True)]
    return sum(terms[1:], terms[0])


def _weights(rule: Rule, pieces: Sequence[Call]) -> tuple[float, ...]:
    if not isinstance(rule, Averaged):
        return (1,) * len(pieces)
    counts = [sum(rule.counts(piece)) for piece in pieces]
    return tuple(count / max(sum(counts), 1) for count in counts)


def in_order(rules: Rules, output: Flat, places: Sequence[int]) -> Flat:
    """With each row back in the place that it was taken from."""
    back = torch.tensor(places).argsort()
    tensors = [
        tensor.index_select(rule.dim, back.to(tensor.device))
        if isinstance(rule, Stacked)
        else tensor
        for (rule, *_), tensor in zip(rules, output.tensors, strict=True)
    ]
    return Flat(output.skeleton, tensors)


def split(rules: Rules, output: Flat, sizes: Sequence[int]) -> list[Flat]:
    """The outputs of the calls that were merged into one. Every rule must be `Stacked`."""
    if len(sizes) == 1:
        return [output]
    columns = []
    for (rule, *_), tensor in zip(rules, output.tensors, strict=True):
        assert isinstance(rule, Stacked)
        each = tensor.shape[rule.dim] // sum(sizes)
        columns.append(tensor.split([size * each for size in sizes], rule.dim))
    return [Flat(output.skeleton, [*tensors]) for tensors in zip(*columns, strict=True)]
