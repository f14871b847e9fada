"""Which batch a backward pass belongs to."""

from paceline.reporting.log import logger
from paceline.training.pace import Pace


class Turn:
    """The batch drawn last. The script should train on it before it draws the next."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._trained = self._warned = False
        self._out_of_turn = True

    def begin_pass(self) -> None:
        self._out_of_turn = False

    def begin(self) -> None:
        self._trained = False

    def end(self) -> None:
        self._out_of_turn |= not self._trained

    def end_pass(self) -> None:
        self._out_of_turn = True

    def weight(self) -> float:
        return self.pace.weight()

    def gradient_weight(self) -> float:
        if self._out_of_turn and not self._warned and self.pace.peers.rank == 0:
            self._warned = True
            logger.warning(
                "a backward pass ran out of turn with the prepared loader. Gradients are weighted "
                "for the batch drawn last, so they are not exact if the script draws batches "
                "ahead or trains on other data. Skipping a batch on all ranks is fine."
            )
        self._trained = True
        return self.weight()
