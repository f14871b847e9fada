"""The weights of a script that was written for DDP, and must keep its meaning."""

from paceline.guards.holds import Holds
from paceline.guards.loss import LossGuard
from paceline.training.pace import Pace
from paceline.training.turn import Turn


class ConvertedTurn(Turn):
    """Wherever the ranks have what DDP would have given them, they are weighed as DDP does."""

    def __init__(self, pace: Pace, holds: Holds, *, weighted: bool) -> None:
        """`weighted` is whether the script has said what its loss is a mean over."""
        super().__init__(pace)
        self.holds, self._weighted = holds, weighted
        self.loss = LossGuard(pace.session, self, holds)
        self.scaled = False
        """Set by a trainer that scales each loss itself, so that the ranks weigh the same."""

    def watch_loss(self) -> None:
        if not self._weighted:
            self.loss.watch_backward()

    def weight(self) -> float:
        peers = self.pace.peers
        if not self.in_hand:
            return 1 / peers.size
        if self.scaled or self.loss.is_sum or (self.is_stock and not self._weighted):
            return 1 / peers.size if self.shares[peers.rank] else 0.0
        return super().weight()

    def _complain(self) -> None:
        if self._passed_over and self._weights_vary:
            super()._complain()
        elif self._passed_over:
            self.holds.ask("the script draws batches ahead of their backward pass, or skips some")
