"""Reading from a loss's graph how it adds up its samples.

A loss is a few operations on single numbers, over terms that each reduce a tensor. What matters of
a term is how much one element of that tensor counts: a mean's elements count less the more there
are, and a sum's do not.
"""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from paceline.compat import internals

_MEAN, _SUM = 1, 2  # torch's numbers for a loss's `reduction`.


class Term(NamedTuple):
    elements: int
    unit: float
    """The loss's derivative by one element."""
    precision: float


class Kind(Enum):
    MEAN = auto()
    """Over what each rank's weight counts."""
    SUM = auto()
    OTHER = auto()


def terms_of(loss: Tensor) -> list[Term]:
    """None at all if a compiled graph or a custom function hides some."""
    tail = [*_tail(loss)]
    nodes = [node for node in tail if _reduction(node)]
    if not nodes or any(map(_is_custom, tail)) or any(map(_is_compiled, nodes_of(loss))):
        return []
    edges: Any = [GradientEdge(node, 0) for node in nodes]
    return list(map(_term, nodes, torch.autograd.grad(loss, edges, retain_graph=True)))


def kinds(ranks: Sequence[tuple[float, list[Term]]]) -> set[Kind]:
    """What all ranks' weights and terms show. Terms that could be of any kind show nothing."""
    counted = [(weight, terms) for weight, terms in ranks if weight]
    weights, found = [weight for weight, _ in counted], set[Kind]()
    if len({len(terms) for _, terms in counted}) > 1:
        return {Kind.OTHER}
    for term in zip(*(terms for _, terms in counted), strict=True):
        units, precision = [each.unit for each in term], term[0].precision
        if not all(map(math.isfinite, units)):
            continue
        constant = _alike(units, precision)
        follows = _alike([u * w for u, w in zip(units, weights, strict=True)], precision)
        if follows and not constant:
            found.add(Kind.MEAN)
        elif constant and not follows and len({each.elements for each in term}) > 1:
            found.add(Kind.SUM)
        elif not constant and not follows:
            found.add(Kind.OTHER)
    return found


def nodes_of(loss: Tensor) -> set[Node]:
    """The whole graph."""
    found, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [source for source, _ in node.next_functions]
    return found


def _is_compiled(node: Node) -> bool:
    return node.name().startswith("CompiledFunction")


def _is_custom(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def _tail(loss: Tensor) -> Iterator[Node]:
    """The operations that give a single number, from the loss back to the reductions."""
    seen, waiting = set(), [(loss.grad_fn, loss.output_nr)]
    while waiting:
        node, output = waiting.pop()
        if node is None or node in seen or math.prod(internals.output_shape(node, output)) != 1:
            continue
        seen.add(node)
        yield node
        if not _reduction(node) and not _is_custom(node):
            waiting += node.next_functions


def _reduction(node: Node) -> int | None:
    if node.name().startswith(("MeanBackward", "SumBackward")):
        source, output = node.next_functions[0]
        if not (source and internals.output_shape(source, output)):  # It was one number already.
            return None
        return _MEAN if node.name().startswith("Mean") else _SUM
    reduction = internals.saved(node, "reduction")
    return reduction if reduction in (_MEAN, _SUM) else None


def _term(node: Node, gradient: Tensor) -> Term:
    shapes = [internals.output_shape(source, n) for source, n in node.next_functions if source]
    elements = divisor = math.prod(shapes[0])
    if node.name().startswith("NllLoss"):
        divisor = internals.saved(node, "total_weight").item()
    unit = gradient.item() / ((divisor or math.nan) if _reduction(node) == _MEAN else 1)
    return Term(elements, unit, max(2 * torch.finfo(gradient.dtype).eps, 1e-5))


def _alike(values: Sequence[float], precision: float) -> bool:
    return math.isclose(min(values), max(values), rel_tol=precision)
