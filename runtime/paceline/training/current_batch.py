"""Which batch a backward pass belongs to."""

from paceline.balance.shares import Shares
from paceline.common.log import logger
from paceline.job.seams import Part
from paceline.training.step_stats import StepStatsExchange


class CurrentBatch:
    """The batch drawn last. The script should train on it before it draws the next."""

    def __init__(self, stats: StepStatsExchange) -> None:
        self.stats = stats
        self.is_active = False
        self.shares: Shares = ()
        self.resized = self.is_stock = False
        self.at_once = 0
        self.backward_passes = 0
        self._passes_before = 0
        self._warned = False
        self._backward_without_batch = True
        self._passed_over = self._weights_vary = False
        """In this pass: a batch had no backward pass, and two batches had different weights."""

    def begin_pass(self) -> None:
        self._backward_without_batch = self._passed_over = False
        self._weights_vary, self.shares = False, ()

    @property
    def has_backward_pass(self) -> bool:
        """Whether one has begun since the batch was drawn."""
        return self.backward_passes > self._passes_before

    def begin(self, part: Part) -> None:
        shares, self.is_stock, self.at_once = part.shares, part.is_stock, part.at_once
        before, self.shares = self.shares or shares, shares
        self.resized = shares != before and sum(shares) == sum(before)
        if shares != before and not self._weights_vary:
            pairs = zip(shares, before, strict=True)
            self._weights_vary = any(new * sum(before) != old * sum(shares) for new, old in pairs)
        self.is_active, self._passes_before = True, self.backward_passes

    def end(self) -> None:
        self._passed_over |= not self.has_backward_pass
        self._backward_without_batch |= self._passed_over
        self.drop()

    def drop(self) -> None:
        """The script is done with the batch, or has left its loop."""
        self.is_active = False

    def end_pass(self) -> None:
        self._backward_without_batch = True

    def weight(self) -> float:
        return self.stats.weight()

    def gradient_weight(self) -> float:
        self.backward_passes += 1
        if self._backward_without_batch and self.stats.peers.size > 1:
            self._complain()
        return self.weight()

    def _complain(self) -> None:
        if self._passed_over and self._weights_vary and not self.is_active:
            raise RuntimeError(
                "the script draws batches ahead of their backward pass, as a prefetcher or a "
                "trainer's own loader does, so they were weighted wrongly. Loop over the prepared "
                "loader itself, and prefetch with num_workers and pin_memory."
            )
        if not self._warned and self.stats.peers.rank == 0:
            self._warned = True
            logger.warning(
                "a backward pass ran out of turn with the prepared loader. Gradients are weighted "
                "for the batch drawn last, so they are not exact if the script draws batches "
                "ahead or trains on other data. Skipping a batch on all ranks is fine."
            )
