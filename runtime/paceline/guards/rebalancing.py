"""Keeping dealt shares from moving, once something shows that this would change the result."""

from paceline.job.seams import Request, StepParticipant
from paceline.reporting import verdict
from paceline.reporting.progress import Progress

_STEPS_IN_DOUBT = 4
"""Shares never move in the first steps, so a reason then comes in time."""


class Rebalancing(StepParticipant):
    """A one-way switch."""

    def __init__(self, progress: Progress, *, converted: bool, deals: bool) -> None:
        """Unless samples are dealt by speed, there is nothing to switch off."""
        self._progress, self._converted = progress, converted
        self._deals, self._steps = deals, 0
        self.is_disabled = False

    def disable(self, reason: str, remedy: str = "") -> None:
        """Not collective. Only the first reason is told."""
        if self._deals and not self.is_disabled:
            outcome = "stay even" if self._converted else "stay as they are, as with balance=False"
            verdict.holds(self._progress, reason, remedy, outcome)
        self.is_disabled |= self._deals

    def request(self) -> Request:
        return Request.STOP_REBALANCING if self.is_disabled else Request.NONE

    def after_step(self, step: int) -> None:
        self._steps += 1
        if self._steps == _STEPS_IN_DOUBT and self._deals and not self.is_disabled:
            verdict.moves(self._progress, "each batch's samples are dealt to the ranks by speed")
