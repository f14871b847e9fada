"""Computing a call in pieces of like length, each without its padding."""

import itertools
from collections.abc import Callable, Sequence

from paceline.balance.assignment import cut
from paceline.balance.costs import Costs
from paceline.lending import joining
from paceline.lending.calls import Call, Flat
from paceline.lending.comparison import Proof
from paceline.reporting.progress import Progress


class Trimmer:
    def __init__(self, costs: Costs, progress: Progress) -> None:
        self._costs, self._progress = costs, progress

    def run(self, call: Call, proof: Proof, forward: Callable[[Call], Flat]) -> Flat:
        """Raises `UndecidedError` if the pieces' outputs do not show the call's."""
        padding = proof.padding
        assert padding is not None
        ordered, places, lengths = padding.shortest_first(call)
        full = padding.widths(call)

        def holding(some: Sequence[Sequence[int]]) -> list[int]:
            return [*map(min, padding.holding(some), full)]

        widths = [*itertools.accumulate((sum(holding([each])) for each in lengths), max)]
        sizes = cut(widths, self._costs.own_rates(widths))
        parts, spans = ordered.parts(sizes), itertools.pairwise([0, *itertools.accumulate(sizes)])
        held = [lengths[start:stop] for start, stop in spans]
        pieces = [*map(padding.piece, parts, held, map(holding, held))]
        outputs = [padding.widened(forward(piece), piece, call) for piece in pieces]
        joined = joining.join(proof.rules, parts, outputs)
        tokens = sum(piece.rows * sum(padding.widths(piece)) for piece in pieces)
        self._progress.count_tokens(call.rows * sum(full), tokens)
        return joining.in_order(proof.rules, joined, places)
