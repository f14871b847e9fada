"""Whether a loss is plainly a mean of one term for each sample, as its graph shows.

Only such a loss stays the same when its samples are grouped into other batches. Whatever is not
recognised counts against it. What the graph does not show is left to `mixing.py`.
"""

import math
from collections.abc import Iterator

from torch import Tensor

from paceline.compat.graphs import Value

_KEEPING = "Clone", "Neg", "Squeeze", "ToCopy", "Unsqueeze", "View"
_ADDING = *_KEEPING, "Add", "Mean", "Rsub", "Stack", "Sub", "Sum"
_ELEMENTWISE = *_KEEPING, "Add", "Div", "Mul", "Sub"
_PRODUCTS = "Addmm", "Convolution", "Mm"
_REORDERING = "Index", "Pdist", "T"
_LOOKING_UP = "Embedding", "Gather", "Index", "IndexSelect"
_AXES = "dim", "dim0", "dim1", "dims"
_MEAN, _SUM = 1, 2
"""Values of a loss function's `reduction`."""

_MOST_STEPS_FROM_A_PARAMETER = 6
_OF_TOTAL = "is a function of a batch's total"


class NoMeanError(Exception):
    """Its text goes on from "its loss"."""


class UnreadableError(NoMeanError):
    pass


def term_sizes(loss: Tensor, samples: int, tokens: float | None = None) -> list[int]:
    """For each of the loss's means, the values that one sample has in it. Raises `NoMeanError`.

    `tokens` is a divisor that does not depend on how the samples are grouped.
    """
    sizes = []
    for term, divisors in _terms(loss, samples):
        if not _is_among(tokens, divisors):
            sizes.append(_size(term, samples, divisors))
        _check_rows_apart(term.inputs, samples)
    return sizes


def _terms(loss: Tensor, samples: int) -> Iterator[tuple[Value, tuple[float, ...]]]:
    """The reductions that add up to it, each with what it is then divided by."""
    left: list[tuple[Value, tuple[float, ...]]] = [(Value.of(loss), ())]
    while left:
        value, divisors = left.pop()
        operator, inputs = value.operator, value.inputs
        if value.is_opaque:
            raise UnreadableError("comes from compiled or custom code, which cannot be read")
        if _is_of_parameters(value):
            continue
        if not all(map(_is_numbers, inputs)):
            yield value, divisors
            continue
        if operator == "Mul" and len(inputs) == 1:
            factor = float(value.saved("other" if value.operands[0] else "self"))
            if factor == samples > 1:
                raise NoMeanError("is multiplied by the size of the batch")
            divisors += (1 / factor,) if factor else ()
        elif operator == "Div" and not any(value.operands[1:]):
            divisors += (float(value.saved("other")),)
        elif operator not in _ADDING:
            raise NoMeanError(_OF_TOTAL)
        left += ((each, divisors) for each in inputs)


def _is_numbers(value: Value) -> bool:
    """One number, or a stack of them."""
    parts = value.inputs if value.operator == "Stack" else [value]
    return all(not part.shape for part in parts)


def _size(term: Value, samples: int, divisors: tuple[float, ...]) -> int:
    values, reduction, counted = term.inputs[0].shape.numel(), term.saved("reduction"), None
    if term.operator.startswith("NllLoss"):
        counted = term.saved("target") != term.saved("ignore_index")
        values = counted.numel()
    if values % samples:
        raise NoMeanError("is a total over something other than the samples")
    if term.operator == "Sum" or reduction == _SUM:
        if not (_is_among(samples, divisors) or _is_among(values, divisors)):
            raise NoMeanError("is a sum, or divides by something other than the batch's size")
    elif term.operator != "Mean" and reduction != _MEAN:
        raise NoMeanError(_OF_TOTAL)
    elif counted is not None:
        counts = counted.reshape(samples, -1).sum(1)
        if term.saved("weight") is not None or counts.min() != counts.max():
            raise NoMeanError("is a mean in which samples count unequally, as by their tokens")
        return int(counts[0])
    return values // samples


def _is_among(count: float | None, divisors: tuple[float, ...]) -> bool:
    return count is not None and any(math.isclose(count, each, rel_tol=1e-6) for each in divisors)


def _check_rows_apart(values: list[Value], samples: int) -> None:
    """Between these and the last layer that has weights."""
    left, seen = [*values], set(values)
    while left:
        value = left.pop()
        if _is_of_parameters(value):
            continue
        inputs = [each for each in value.inputs if not _is_of_parameters(each)]
        has_weights = any(each.shape.numel() > 1 for each in {*value.inputs} - {*inputs})
        if value.is_opaque or has_weights:
            continue
        if _mixes(value, inputs, samples):
            raise NoMeanError("mixes the samples of a batch")
        if not (value.operator in _PRODUCTS and len(inputs) == 1):  # Its weights are frozen.
            left += (new := {*inputs} - seen)
            seen |= new


def _mixes(value: Value, inputs: list[Value], samples: int) -> bool:
    shape, operator = value.shape, value.operator
    if not shape or shape[0] % samples or operator in _REORDERING:
        return True
    if operator in ("Mm", "Cdist", "EuclideanDist"):  # Each sample against each, detached or not.
        return len(inputs) > 1 or shape[0] == shape[1]
    ndim = max(len(shape), *(len(each.shape) for each in inputs))
    if operator == "Permute":
        return value.axes("dims", ndim)[0] != 0
    is_whole = operator == "Slice" and shape == inputs[0].shape
    return not is_whole and any(0 in value.axes(name, ndim) for name in _AXES)


def _is_of_parameters(value: Value, steps: int = _MOST_STEPS_FROM_A_PARAMETER) -> bool:
    """A weight or a penalty on it, which is the same whatever the samples."""
    if value.is_leaf:
        return True
    size, inputs = value.shape.numel(), value.inputs
    if not steps or value.is_opaque or value.operator in _LOOKING_UP:
        return False
    if None in value.operands:  # That operand may be the batch.
        fits = value.operator in _ELEMENTWISE and inputs[0].shape.numel() == size
    else:
        fits = not value.shape or _is_numbers(value) or inputs[0].shape.numel() == size
    return fits and all(_is_of_parameters(each, steps - 1) for each in inputs)
