"""The API server's time, as its answers show it.

It stamps when pods are created and deleted, and every replica can read it. So stored times compare
correctly even on a node whose own clock is minutes off.
"""

import time
from email.utils import parsedate_to_datetime

# A Date header counts whole seconds, and no decision turns on so little.
_TOLERANCE_SECONDS = 2
# One API server of several may be the one that is wrong.
_ANSWERS_TO_AGREE = 5


class ClusterClock:
    """This machine's clock, corrected when the API server's clearly differs."""

    def __init__(self) -> None:
        self.offset = 0.0
        self._disagreeing = _ANSWERS_TO_AGREE  # so that the first answer is believed

    def now(self) -> float:
        return time.time() + self.offset

    def observe(self, date: str | None, sent: float, received: float) -> None:
        """`date` is an answer's Date header. The other two are on this machine's clock."""
        try:
            stamped = parsedate_to_datetime(date or "").timestamp()
        except ValueError:
            return
        least, most = stamped - received, stamped + 1 - sent
        if least - _TOLERANCE_SECONDS <= self.offset <= most + _TOLERANCE_SECONDS:
            self._disagreeing = 0
            return
        self._disagreeing += 1
        if self._disagreeing >= _ANSWERS_TO_AGREE:
            # The server dates an answer as it sends it, however long the request waited.
            self.offset, self._disagreeing = least + 0.5, 0
