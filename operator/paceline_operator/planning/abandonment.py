"""What becomes of a submission whose command has fallen silent."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline_core.contract import submission
from paceline_core.pods import Json
from paceline_operator.model.job import read_submission


@dataclass(frozen=True)
class Settlement:
    """The jobs are given by their metadata."""

    release: Sequence[Json] = ()
    delete: Sequence[Json] = ()
    look_again_at: float | None = None


def settle(members: Sequence[Json], now: float) -> Settlement:
    waiting = [each for each in members if read_submission(each)]
    deadline = max((mark.until for mark in map(read_submission, waiting) if mark), default=now)
    if deadline > now:
        return Settlement(look_again_at=deadline)
    committed = any(submission.OPEN_UNTIL not in each.get("annotations", ()) for each in members)
    return Settlement(release=waiting) if committed else Settlement(delete=waiting)
