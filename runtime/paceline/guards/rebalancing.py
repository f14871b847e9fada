"""Keeping the shares from moving, once something shows that moving them would change the result."""

from paceline.common.log import logger
from paceline.job.seams import Request, StepParticipant


class Rebalancing(StepParticipant):
    """A one-way switch. Shares never move in the first steps, so a reason then comes in time."""

    def __init__(self, rank: int, *, converted: bool) -> None:
        self._rank, self._converted = rank, converted
        self.is_disabled = False

    def disable(self, reason: str, remedy: str = "") -> None:
        """Not collective. Only the first reason is told."""
        if not self.is_disabled and self._rank == 0:
            outcome = "stay even" if self._converted else "stay as they are, as with balance=False"
            logger.warning("%s, so the shares %s%s", reason, outcome, remedy and f". {remedy}")
        self.is_disabled = True

    def request(self) -> Request:
        return Request.STOP_REBALANCING if self.is_disabled else Request.NONE
