"""Keeping the shares from moving, once something shows that moving them would change the result."""

from paceline.common.log import logger
from paceline.job.seams import Request, StepParticipant


class Holds(StepParticipant):
    """Shares never move in the first steps, so a reason found by then comes in time."""

    def __init__(self, rank: int, *, converted: bool) -> None:
        self._rank, self._converted = rank, converted
        self.asked = False

    def ask(self, reason: str, remedy: str = "") -> None:
        """Not collective. Only the first reason is told."""
        if not self.asked and self._rank == 0:
            outcome = "stay even" if self._converted else "stay as they are, as with balance=False"
            logger.warning("%s, so the shares %s%s", reason, outcome, remedy and f". {remedy}")
        self.asked = True

    def request(self) -> Request:
        return Request.HOLD_SHARES if self.asked else Request.NONE
