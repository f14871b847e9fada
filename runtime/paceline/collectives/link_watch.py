"""Keeps the measured links current, within a budget of time."""

import logging
import time

from paceline.collectives import probe
from paceline.collectives.links import Links
from paceline.collectives.transports.base import Transport

log = logging.getLogger("paceline.collectives")

# The share of the job's time that measuring again may take, however noisy the cluster is.
_BUDGET = 0.01


class LinkWatch:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.links: Links | None = None
        self.confirmed = False
        """Whether a second measurement has agreed with `links`."""
        self._suspect = False
        self._due = False
        self._rested_at = 0.0

    def measure(self) -> bool:
        """Collective. Say whether the links differ from an earlier measurement."""
        started = time.monotonic()
        known, links = self.links, probe.measure(self._transport)
        self._suspect = self._due = False
        if known is not None:
            self._rested_at = started + (time.monotonic() - started) / _BUDGET
        changed = known is not None and links.differs_from(known)
        self.confirmed = known is not None and not changed
        if not self.confirmed:
            self.links = links
            if self._transport.rank == 0:
                log.info(
                    "links%s: %s", " changed, so tuning starts again" if changed else "", links
                )
        return changed

    def rested(self) -> bool:
        """Whether, by this rank's clock, the budget allows another measurement."""
        return time.monotonic() >= self._rested_at

    def review(self, suspect: bool, all_rested: bool) -> None:
        """A suspicion stands until it can be followed up. All ranks must pass the same."""
        self._suspect |= suspect
        self._due = self._suspect and all_rested

    def refresh(self) -> bool:
        """Collective. Measure if that is due, and say whether the links have changed."""
        return self._due and self.measure()
