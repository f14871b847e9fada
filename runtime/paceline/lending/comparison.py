"""The proof that a module treats rows apart: whole and in pieces, it gives the same numbers.

Outputs and gradients are both compared. What is inconclusive counts as failed.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paceline.compat import operators
from paceline.lending import joining
from paceline.lending.calls import Call, Flat, RowsMixError, UnfitError
from paceline.lending.dry_run import USUAL_DRAW, DryRun, Result, Traits
from paceline.lending.joining import Rule, Rules, Stacked, Summed
from paceline.lending.padding import Padding

_FLOAT32 = torch.finfo(torch.float32).eps
_TENSOR_FLOAT32 = 2.0**-10
_ROUNDINGS = 32
_MOST_SINGLE_ROWS = 7
_MIXES = "does not treat its rows apart"


@dataclass(frozen=True)
class Proof:
    rules: Rules
    least: int
    """The fewest rows of a piece. Some modules squeeze a single row away."""
    normalises: bool
    """Whether it has a BatchNorm in training."""
    splits: bool
    """Whether the outputs of merged calls can be told apart again."""
    difference: float
    branches: bool = False
    """Whether its rows may decide which parameters it uses."""
    padding: Padding | None = None
    """What can be cut off a piece without changing any output."""
    withholds: bool = False
    """Whether the large outputs are left out."""


def distance(one: Tensor | None, other: Tensor | None, floor: float = 0.0) -> float:
    """Relative to their size, or to `floor` if that is larger. None stands for zeros."""
    if one is None or other is None:
        given = other if one is None else one
        return 0.0 if given is None else distance(given, torch.zeros_like(given), floor)
    if one.shape != other.shape or one.dtype != other.dtype:
        return math.inf
    if torch.equal(one, other):
        return 0.0
    if not (one.is_floating_point() or one.is_complex()):
        return math.inf
    wide = torch.promote_types(one.dtype, torch.float32)
    both_infinite = one.isinf() & (one == other)
    one, other = (tensor.to(wide).masked_fill(both_infinite, 0) for tensor in (one, other))
    size = max(float(one.norm()), float(other.norm()), floor, 1e-300)
    apart = float((one - other).norm()) / size
    return apart if math.isfinite(apart) else math.inf


def farthest(ones: Sequence[Tensor], others: Sequence[Tensor]) -> float:
    return max(map(distance, ones, others), default=0.0) if len(ones) == len(others) else math.inf


def noise(traits: Traits, device: torch.device) -> float:
    """How far rounding can carry a gradient, or an output whose kernels follow its shape."""
    on_gpu = device.type != "cpu" and traits.epsilon >= _FLOAT32
    return math.sqrt(max(traits.epsilon, _TENSOR_FLOAT32 if on_gpu else 0))


def prove(run: DryRun, call: Call, known: Proof | None) -> Proof:
    """Raises `UnfitError`. A proof that is `known` can only be narrowed."""
    if call.rows == 1:  # It moves whole, so it need only leave no trace.
        run.both_ways(call, [call], lambda outputs: outputs[0])
        return Proof((), 1, bool(run.traits.statistics), splits=False, difference=0.0)
    if not known:
        run.refuse_pooling(call)
    if not known or known.least == 1:
        try:
            return _at_each_draw(run, call, 1, known)
        except UnfitError as error:
            if known or call.rows < 4 or isinstance(error, RowsMixError):
                raise
    if call.rows < 4:
        raise UnfitError("cannot take a single row")
    return _at_each_draw(run, call, 2, known)


def check_divisible(call: Call) -> None:
    """An index past a piece's end would kill a process on a GPU."""
    shared = [t for t, rows in zip(call.tensors, call.has_rows, strict=True) if t.ndim and not rows]
    if call.rows > 1 and any(t.dtype in (torch.int32, torch.int64) for t in shared):
        raise UnfitError("takes integers that have no row for each sample")


def _at_each_draw(run: DryRun, call: Call, least: int, known: Proof | None) -> Proof:
    run.draw = USUAL_DRAW
    proof = _Comparison(run, call, least, known).proof()
    for draw in (0.001, 0.999) if run.traits.tosses else ():
        run.draw = draw
        proof = _Comparison(run, call, least, proof).proof()
    return proof


def _sizes(rows: int, least: int, *, singly: bool) -> list[int]:
    """Unequal, and odd where they can be, since a module may pair its rows."""
    if least > 1:
        return [3, rows - 3] if rows > 4 else [2, 2]
    if singly:  # Those are the likeliest to take another branch, or to show a wrong divisor.
        return [1] * (singles := min(rows - 1, _MOST_SINGLE_ROWS)) + [rows - singles]
    return [1, (rows - 1) // 3, rows - 1 - (rows - 1) // 3] if rows > 6 else [1, rows - 1]


class _Comparison:
    def __init__(self, run: DryRun, call: Call, least: int, known: Proof | None) -> None:
        self._run, self._call, self._least, self._known = run, call, least, known
        self._agree = run.agree
        self._rules: list[list[Rule]] = []
        self._splits = True
        run.traits = replace(run.traits, statistics=[], tosses=False)
        self._whole = run.both_ways(call, [call], lambda outputs: outputs[0])
        self._tosses = run.traits.tosses
        has_totals = any(not tensor.ndim for tensor in self._whole.output.tensors)
        self._sizes = _sizes(call.rows, least, singly=run.traits.branches or has_totals)
        self._pieces = self._computed = call.parts(self._sizes)
        """Rules count in the first, which keep their padding. Or all rules would count alike."""
        self._padding: Padding | None = None
        self._device = next(iter(self._whole.output.tensors), call.tensors[0]).device

    def proof(self) -> Proof:
        """Pieces go without their padding if that changes nothing."""
        known = self._known and self._known.padding
        if known and known.covers(self._call):
            return self._proof(known)
        padding = known if known and known.fits(self._call) else Padding.guess(self._call)
        if padding and self._least == 1 and not self._run.traits.statistics:
            with contextlib.suppress(UnfitError):
                return self._proof(padding)
        return self._proof(None)

    def _proof(self, padding: Padding | None) -> Proof:
        self._padding, self._splits = padding, True
        self._computed = [*map(padding.trimmed, self._pieces)] if padding else self._pieces
        if padding and padding.masks:  # That shows whether they are still idle.
            self._computed[-1] = padding.unmasked(last := self._pieces[-1], padding.lengths(last))
        pieced = self._run.both_ways(self._call, self._computed, self._join)
        self._run.traits.tosses = self._tosses
        apart = farthest(self._whole.output.tensors, pieced.output.tensors)
        if not (self._agree(apart <= self._rounding()) or self._holds_at_one_shape()):
            raise RowsMixError(f"{_MIXES}: its output differs by {apart:.0e}")
        apart = max(apart, self._gradients_apart(pieced))
        if not self._agree(apart <= noise(self._run.traits, self._device)):
            raise RowsMixError(f"{_MIXES}: its gradient differs by {apart:.0e}")
        if padding and not self._has_plain_rows():
            raise UnfitError("has outputs that cannot be put in another order")
        traits = self._run.traits
        found = self._rules, self._least, bool(traits.statistics), self._splits, apart
        known = padding if self._known and padding is self._known.padding else None
        shown = self._padding and self._padding.spanning(self._call, self._computed, known)
        if shown and not known:
            shown = self._with_idle_masks(shown.with_masks(self._call))
        return Proof(*found, traits.branches, shown)

    def _with_idle_masks(self, padding: Padding) -> Padding:
        """They count as idle if lifting them changes no bit."""
        call, is_idle = self._call, False
        if not padding.masks:
            return padding
        with contextlib.suppress(UnfitError):
            result = self._run.both_ways(call, [padding.refilled(call)], lambda each: each[0])
            is_idle = not farthest(self._whole.output.tensors, result.output.tensors)
            is_idle &= self._gradients_apart(result) <= noise(self._run.traits, self._device)
        self._run.traits.tosses = self._tosses
        return padding if self._agree(is_idle) else replace(padding, masks=())

    def _rounding(self) -> float:
        return _ROUNDINGS * min(self._run.traits.epsilon, _FLOAT32)

    def _join(self, outputs: list[Flat]) -> Flat:
        whole, call = self._whole.output, self._call
        if padding := self._padding:
            pairs = [*zip(outputs, self._computed, strict=True)]
            if not padding.outputs:
                narrowest = min(pairs, key=lambda pair: sum(padding.widths(pair[1])))
                self._padding = padding.followed(*narrowest, whole, call)
            outputs = [self._padding.widened(*pair, call) for pair in pairs]
        with operators.unwatched():
            if alike := all(output.skeleton == whole.skeleton for output in outputs):
                columns = zip(*(output.tensors for output in outputs), strict=True)
                self._rules = [self._fitting(*column) for column in enumerate(columns)]
            if not self._agree(alike and all(self._rules)):
                dims = {tuple(t.ndim for t in output.tensors) for output in (whole, *outputs)}
                raise (RowsMixError if len(dims) == 1 else UnfitError)(
                    f"{_MIXES}: its pieces do not add up to its output"
                )
        return joining.join([rules[:1] for rules in self._rules], self._pieces, outputs)

    @torch.no_grad()
    def _fitting(self, number: int, values: Sequence[Tensor]) -> list[Rule]:
        """The rules that give the whole call's output, or else those that come near it."""
        whole, traits = self._whole.output.tensors[number], self._run.traits
        known = self._known.rules if self._known else ()
        offered = joining.candidates(self._call, traits.ignored, whole, values[0])
        rules = known[number] if number < len(known) else offered
        apart = {rule: _apart(whole, rule, self._pieces, values) for rule in rules}
        is_coarse = traits.epsilon > _FLOAT32 or self._device.type != "cpu"
        found = [rule for rule in rules if apart[rule] <= self._rounding()] or [
            rule
            for rule in rules
            if (is_coarse or isinstance(rule, Stacked))
            and apart[rule] <= noise(traits, self._device)
        ]
        first = found[0] if found else Summed()
        self._splits &= isinstance(first, Stacked) and all(
            value.shape[first.dim] * self._call.rows == whole.shape[first.dim] * size
            and not whole.shape[first.dim] % self._call.rows
            for value, size in zip(values, self._sizes, strict=True)
        )
        return found

    def _has_plain_rows(self) -> bool:
        pairs = zip(self._rules, self._whole.output.tensors, strict=True)
        return all(
            not isinstance(rule, Stacked) or tensor.shape[rule.dim] == self._call.rows
            for (rule, *_), tensor in pairs
        )

    def _holds_at_one_shape(self) -> bool:
        """Kernels follow shapes. But at one shape, a row's bits depend on nothing but the row."""
        call, whole, padding = self._call, self._whole.output, self._padding
        if not self._agree(self._splits or self._has_plain_rows()):
            return False
        ends = 0, call.rows - 1
        copies = [self._run.forward(_repeating(call, [row] * call.rows)) for row in ends]
        if not self._agree(all(output.skeleton == whole.skeleton for output in copies)):
            return False
        holds = [
            torch.equal(*(t.chunk(call.rows, rule.dim)[row] for t in (tensor, output.tensors[n])))
            for n, ((rule, *_), tensor) in enumerate(zip(self._rules, whole.tensors, strict=True))
            for row, output in zip(ends, copies, strict=True)
            if isinstance(rule, Stacked)
        ]
        if not self._splits:
            holds.append(self._totals_add_up(copies))
        if padding:
            refilled = self._run.forward(padding.refilled(call).detached())
            holds.append(farthest(whole.tensors, refilled.tensors) == 0)
        return self._agree(all(holds))

    def _totals_add_up(self, copies: Sequence[Flat]) -> bool:
        """Keep the rules by which a batch of the first and the last row follows from their copies.

        A sum must also be zero without labels, or it has a term that comes once in each call.
        """
        rows = self._call.rows
        mixed = _repeating(self._call, [0] + [rows - 1] * (rows - 1))
        bare = self._call.without_labels()
        output, nothing = self._run.forward(mixed), bare and self._run.forward(bare.detached())
        pieces = mixed.parts([1, rows - 1])

        def holds(rule: Rule, number: int) -> bool:
            whole, values = output.tensors[number], [each.tensors[number] for each in copies]
            if isinstance(rule, Stacked) or not whole.is_floating_point():
                return True
            if isinstance(rule, Summed):
                if not nothing or nothing.tensors[number].any():
                    return False
                values = [v * piece.rows / rows for v, piece in zip(values, pieces, strict=True)]
            return _apart(whole, rule, pieces, values) <= self._rounding()

        self._rules = [[r for r in rules if holds(r, n)] for n, rules in enumerate(self._rules)]
        return all(self._rules)

    def _gradients_apart(self, pieced: Result) -> float:
        whole = self._whole.gradients
        # Some gradients are zero but for rounding, such as that of a bias before a softmax.
        floor = 0.01 * max((float(g.norm()) for g in whole if g is not None), default=0.0)
        pairs = zip(whole, pieced.gradients, strict=True)
        return max((distance(one, other, floor) for one, other in pairs), default=0.0)


def _apart(whole: Tensor, rule: Rule, pieces: Sequence[Call], values: Sequence[Tensor]) -> float:
    try:
        return distance(whole, joining.joined([rule], pieces, values))
    except joining.UndecidedError:
        return math.inf


def _repeating(call: Call, places: Sequence[int]) -> Call:
    """Such rows, laid out in memory as the call's own are."""
    return call.with_rows(
        call.rows, lambda _, tensor: torch.empty_like(tensor).copy_(tensor.detach()[[*places]])
    )
