"""The weights of a script that was written for DDP, and must keep its meaning."""

from paceline.guards.holds import Holds
from paceline.guards.loss import LossGuard
from paceline.job.seams import Part
from paceline.sampling.divider import Sharing
from paceline.training.pace import Pace
from paceline.training.turn import Turn


class ConvertedTurn(Turn):
    """Wherever the ranks have what DDP would have given them, they are weighed as DDP does."""

    def __init__(self, pace: Pace, holds: Holds, rules: Sharing) -> None:
        super().__init__(pace)
        self.holds, self._weighted = holds, bool(rules.weight)
        self.loss = LossGuard(pace.session, self, holds, follow_speed=rules.follow_speed)
        self.scaled = False
        """Set by a trainer that scales each loss itself, so that the ranks weigh the same."""

    def watch_loss(self) -> None:
        if not self._weighted:
            self.loss.watch_backward()

    def begin(self, part: Part) -> None:
        super().begin(part)
        if self.loss.watches_script:
            self.loss.begin(part.batch, max(part.shares[self.pace.peers.rank] - part.dropped, 0))

    def drop(self) -> None:
        self.loss.end(trained=self.has_backward_pass)
        super().drop()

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
