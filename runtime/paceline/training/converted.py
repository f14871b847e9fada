"""The weights of a script that was written for DDP, and must keep its meaning."""

from paceline.guards.rebalancing import Rebalancing
from paceline.job.seams import Part
from paceline.lending.lender import Lending
from paceline.sampling.divider import Sharing
from paceline.training.current_batch import CurrentBatch
from paceline.training.step_stats import StepStatsExchange


class ConvertedBatch(CurrentBatch):
    """Wherever the ranks have what DDP would have given them, they are weighed as DDP does."""

    def __init__(self, stats: StepStatsExchange, rebalancing: Rebalancing, rules: Sharing) -> None:
        super().__init__(stats)
        self._rebalancing, self._rules = rebalancing, rules
        self.lending: Lending | None = None
        self._was_always_stock = True

    def begin(self, part: Part) -> None:
        super().begin(part)
        self._was_always_stock &= part.is_stock
        if self.lending:
            alike = len(set(part.shares)) == 1 and self.stats.divider.weighs_by_shares
            self.lending.is_paused = not (all(part.shares) and (alike or self._weighs_as_ddp))

    def weight(self) -> float:
        peers = self.stats.peers
        if not self.is_active:
            return 1 / peers.size
        if self._weighs_as_ddp:
            return 1 / peers.size if self.shares[peers.rank] else 0.0
        return super().weight()

    @property
    def _weighs_as_ddp(self) -> bool:
        """A trainer that takes whole pieces scales each one's loss itself."""
        return self._rules.whole_pieces or (self.is_stock and not self._rules.weight)

    def _complain(self) -> None:
        if not self._passed_over or (self._was_always_stock and not self._rules.is_declared):
            return
        if self._weights_vary:
            super()._complain()
        elif self._rules.is_declared:
            self._rebalancing.disable(
                "the script draws batches ahead of their backward pass, or skips some"
            )
