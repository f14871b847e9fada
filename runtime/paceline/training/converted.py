"""The weights of a script that was written for DDP, and must keep its meaning."""

from paceline.guards.loss import LossGuard
from paceline.guards.rebalancing import Rebalancing
from paceline.job.seams import Part
from paceline.sampling.divider import Sharing
from paceline.training.current_batch import CurrentBatch
from paceline.training.step_stats import StepStatsExchange


class ConvertedBatch(CurrentBatch):
    """Wherever the ranks have what DDP would have given them, they are weighed as DDP does."""

    def __init__(self, stats: StepStatsExchange, rebalancing: Rebalancing, rules: Sharing) -> None:
        super().__init__(stats)
        self.rebalancing, self._weighted = rebalancing, bool(rules.weight)
        self.loss = LossGuard(stats.session, self, rebalancing, follow_speed=rules.follow_speed)
        self.scaled = False
        """Set by a trainer that scales each loss itself, so that the ranks weigh the same."""

    def watch_loss(self) -> None:
        if not self._weighted:
            self.loss.watch_backward()

    def begin(self, part: Part) -> None:
        super().begin(part)
        if self.loss.watches_script:
            self.loss.begin(part.batch, max(part.shares[self.stats.peers.rank] - part.dropped, 0))

    def drop(self) -> None:
        self.loss.end(trained=self.has_backward_pass)
        super().drop()

    def weight(self) -> float:
        peers = self.stats.peers
        if not self.is_active:
            return 1 / peers.size
        if self.scaled or self.loss.is_sum or (self.is_stock and not self._weighted):
            return 1 / peers.size if self.shares[peers.rank] else 0.0
        return super().weight()

    def _complain(self) -> None:
        if self._passed_over and self._weights_vary:
            super()._complain()
        elif self._passed_over:
            self.rebalancing.disable(
                "the script draws batches ahead of their backward pass, or skips some"
            )
