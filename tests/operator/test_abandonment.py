import pytest

from paceline_core.contract import submission
from paceline_core.times import format_time
from paceline_operator.planning.abandonment import Settlement, settle


def member(until=None, generation=1):
    notes = {submission.OPEN_UNTIL: format_time(until)} if until else {}
    return {"generation": generation, "labels": {submission.ID: "a"}, "annotations": notes}


LATE, RELEASED, TAKEN_OVER = member(50), member(generation=2), member(50, generation=2)
GARBLED = LATE | {"annotations": {submission.OPEN_UNTIL: "soon"}}


@pytest.mark.parametrize(
    ("members", "settlement"),
    [
        ([member(130), LATE], Settlement(look_again_at=130)),
        ([LATE, LATE], Settlement(delete=[LATE, LATE])),
        ([RELEASED, LATE], Settlement(release=[LATE])),
        ([TAKEN_OVER, GARBLED, LATE], Settlement(delete=[LATE])),
    ],
)
def test_a_silent_commands_jobs_all_go_or_all_start(members, settlement):
    assert settle(members, now=100) == settlement
