"""Workers leave, join and are lost while the others train on, to the result of one process."""

import pytest

from paceline_core.contract.worker import Outcome
from tests.runtime.comings import (
    Call,
    Event,
    assert_as_one_process,
    come_and_go,
    die,
    drain,
    summary_of,
)


def samples_in(batch):
    return len(batch[0])


def test_a_drained_worker_leaves_between_two_steps(tmp_path):
    ended = come_and_go(3, tmp_path, Event(1, 9, drain))
    assert_as_one_process(ended, [0, 2], (0, 2))
    assert (ended[1].exit_code, summary_of(tmp_path, 1).outcome) == (143, Outcome.LEFT)


def test_a_job_of_one_worker_grows(tmp_path):
    events = Event(0, 6, Call(1)), Event(1, 12, Call(2))
    assert_as_one_process(come_and_go(1, tmp_path, *events, seats=(1, 2)), [0, 1, 2], (0, 1, 2))


@pytest.mark.parametrize("seat", [0, 1])
def test_a_move_is_a_join_and_then_a_leave(tmp_path, seat):
    ended = come_and_go(2, tmp_path, Event(0, 8, Call(2)), seats=(seat,))
    assert_as_one_process(ended, [1 - seat, 2], (0, 1))
    assert summary_of(tmp_path, seat).outcome is Outcome.LEFT


@pytest.mark.parametrize(
    ("step", "place", "options"),
    [
        (10, "forward", {}),
        (8, "forward", {}),
        (10, "backward", {}),
        (14, "update", {}),
        (14, "evaluation", {}),
        (10, "forward", {"norm": True}),
        (10, "forward", {"weight": samples_in}),
        (15, "forward", {"steps": 15}),
        (9, "forward", {"kind": "even", "group": 2}),
        (10, "forward", {"kind": "even", "group": 2}),
        (14, "evaluation", {"kind": "workers"}),
        (11, "forward", {"kind": "long"}),
        (11, "forward", {"kind": "stream"}),
        (12, "forward", {"kind": "shards"}),
    ],
)
def test_the_survivors_take_the_step_again(tmp_path, step, place, options):
    ended = come_and_go(3, tmp_path, Event(1, step, die, place), **options)
    assert_as_one_process(ended, [0, 2], (0, 2), **options)


@pytest.mark.parametrize("action", [die, drain])
def test_an_epoch_ends_only_once_rank_0_is_back(tmp_path, action):
    events = Event(0, 9, action), Event(1, 14, Call(3, waits=False))
    ended = come_and_go(3, tmp_path, *events, seats=(0,))
    assert_as_one_process(ended, [1, 2, 3], (0, 1, 2))
    assert (tmp_path / "step-000000021").exists()
