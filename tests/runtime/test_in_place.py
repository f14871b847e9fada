"""Workers leave, join and are lost while the others train on, to the result of one process."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import paceline
from paceline.job.roster import Chain
from paceline_core.contract.worker import Outcome
from tests.runtime.comings import (
    Call,
    DieIn,
    Event,
    assert_as_one_process,
    come_and_go,
    die,
    drain,
    summary_of,
    train,
    wait_until,
)
from tests.runtime.scripts import Points


def long(*cases):
    return [pytest.param(*case, marks=pytest.mark.long) for case in cases]


def samples_in(batch):
    return len(batch[0])


def test_a_drained_worker_leaves_between_two_steps(tmp_path):
    ended = come_and_go(3, tmp_path, Event(1, 9, drain))
    assert_as_one_process(ended, [0, 2], (0, 2))
    assert (ended[1].exit_code, summary_of(tmp_path, 1).outcome) == (143, Outcome.LEFT)


def test_a_job_of_one_worker_grows(tmp_path):
    events = Event(0, 6, Call(1)), Event(1, 12, Call(2))
    assert_as_one_process(come_and_go(1, tmp_path, *events, seats=(1, 2)), [0, 1, 2], (0, 1, 2))


@pytest.mark.long
@pytest.mark.parametrize("seat", [0, 1])
def test_a_move_is_a_join_and_then_a_leave(tmp_path, seat):
    ended = come_and_go(2, tmp_path, Event(0, 8, Call(2)), seats=(seat,))
    assert_as_one_process(ended, [1 - seat, 2], (0, 1))
    assert summary_of(tmp_path, seat).outcome is Outcome.LEFT


@pytest.mark.parametrize(
    ("step", "place", "options"),
    [
        (10, "forward", {}),
        (14, "evaluation", {}),
        (10, "forward", {"norm": True}),
        (9, "forward", {"kind": "even", "group": 2}),
        *long(
            (8, "forward", {}),
            (10, "backward", {}),
            (14, "update", {}),
            (10, "forward", {"weight": samples_in}),
            (15, "forward", {"steps": 15}),
            (10, "forward", {"kind": "even", "group": 2}),
            (14, "evaluation", {"kind": "workers"}),
            (11, "forward", {"kind": "long"}),
            (11, "forward", {"kind": "stream"}),
            (12, "forward", {"kind": "shards"}),
        ),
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


WIDE = {"width": 700, "steps": 18}
"""Four megabytes of weights, so that an exchange has several buckets."""


@pytest.mark.long
@pytest.mark.parametrize(
    "events",
    [
        [Event(1, 9, DieIn("gradients.reducer.Reducer.finish"))],
        [Event(1, 9, DieIn("training.step.Step.after_update"))],
        [Event(1, 9, die), Event(2, 8, DieIn("job.members.Members.agree"))],
        [Event(1, 9, die), Event(2, 8, DieIn("job.members.Members._adopt"))],
        [Event(1, 9, die), Event(2, 8, DieIn("training.assembly.Assembly.regroup"))],
        [Event(1, 9, drain), Event(2, 8, DieIn("checkpoints.in_place.InPlace._share_folder"))],
    ],
    ids=["exchange", "update", "agreeing", "forming", "dividing", "after a leave"],
)
def test_a_kill_at_any_point_loses_nothing(tmp_path, events):
    left = sorted({0, 1, 2, 3} - {event.process for event in events})
    assert_as_one_process(come_and_go(4, tmp_path, *events, **WIDE), left, tuple(left), **WIDE)


@pytest.mark.long
@pytest.mark.parametrize(
    ("event", "numbers", "seats"),
    [
        (Event(3, 0, DieIn("job.peers.Peers.receive"), "start"), [0, 1, 2], (0, 1, 2)),
        (Event(1, 7, DieIn("checkpoints.in_place.hand_over")), [0, 2, 3], (0, 2, 3)),
    ],
    ids=["the newcomer", "a member"],
)
def test_a_kill_during_a_join_loses_nothing(tmp_path, event, numbers, seats):
    ended = come_and_go(3, tmp_path, Event(0, 8, Call(3)), event, seats=(3,), **WIDE)
    assert_as_one_process(ended, numbers, seats, **WIDE)


@pytest.mark.long
def test_a_join_outlives_the_rank_that_hands_over(tmp_path):
    events = Event(1, 8, Call(3)), Event(0, 7, DieIn("job.peers.Peers.send"))
    ended = come_and_go(3, tmp_path, *events, seats=(0,), **WIDE)
    assert_as_one_process(ended, [1, 2, 3], (0, 1, 2), **WIDE)


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{"kind": "even", "group": 3}, {"norm": True}, {"kind": "stream"}, {"kind": "shards"}],
)
def test_a_newcomer_takes_up_the_epoch_where_it_is(tmp_path, options):
    ended = come_and_go(2, tmp_path, Event(0, 13, Call(2)), seats=(2,), **options)
    assert_as_one_process(ended, [0, 1, 2], (0, 1, 2), **options)


def hang(folder, _):
    wait_until((folder / "step-000000021").exists)


@pytest.mark.long
def test_a_rank_that_hangs_is_left_behind_and_ends_itself(tmp_path):
    ended = come_and_go(3, tmp_path, Event(1, 10, hang), timeout=4)
    assert_as_one_process(ended, [0, 2], (0, 2))
    assert "gone on without it" in summary_of(tmp_path, 1).error


def until_0_stops(folder, _):
    wait_until((folder / "summary-0").exists)
    die()


def until_1_stops(folder, _):
    wait_until((folder / "summary-1").exists)


@pytest.mark.long
def test_a_minority_neither_trains_on_nor_saves(tmp_path):
    events = Event(1, 10, until_0_stops), Event(2, 10, until_0_stops)
    first, *_ = come_and_go(3, tmp_path, *events, timeout=4)
    assert first.exit_code == 1 and "cut off from most" in summary_of(tmp_path, 0).error
    assert not [*tmp_path.glob("step-*")]


def evaluating(state, loader):
    data, state["counts"]["scores"] = paceline.split(DataLoader(Points(20), 8)), []

    def at(place):
        if place == "evaluation":
            total = sum(x.sum() for x, _, _ in data) + torch.zeros((), dtype=torch.float64)
            state["counts"]["scores"].append(paceline.all_reduce(total))
            dist.barrier()

    return at


def test_evaluation_is_divided_between_the_present_members(tmp_path):
    events = Event(1, 9, die), Event(0, 16, Call(3))
    ended = come_and_go(3, tmp_path, *events, seats=(3,), extra=evaluating)
    assert_as_one_process(ended, [0, 2, 3], (0, 2, 3), extra=evaluating)


def best_on_rank_0(state, _):
    best = state["best"] = {"epochs": 0}

    def at(place):
        if place == "evaluation" and paceline.init().rank == 0:
            best["epochs"] += 1
        if place == "end" and paceline.init().rank == 0:
            assert best["epochs"] == 3

    return at


def test_what_only_rank_0_keeps_moves_with_it(tmp_path):
    ended = come_and_go(2, tmp_path, Event(0, 9, Call(2)), seats=(0,), extra=best_on_rank_0)
    assert_as_one_process(ended, [1, 2], (0, 1))


def test_with_no_successor_such_a_rank_0_stops_the_job(tmp_path):
    ended = come_and_go(2, tmp_path, Event(0, 9, drain), extra=best_on_rank_0)
    assert [each.exit_code for each in ended] == [143, 143] and ended[0].logged("is saved")


def test_what_rank_0_was_doing_at_an_epochs_end_is_done_again(tmp_path):
    ended = come_and_go(3, tmp_path, Event(0, 7, die, "evaluation"), extra=best_on_rank_0)
    assert "may not have done its work" in ended[1].error
    again = come_and_go(3, tmp_path, extra=best_on_rank_0)
    assert again[0].logged("step 7, batch 7 of epoch 0")
    assert_as_one_process(again, [0, 1, 2], (0, 1, 2))


@pytest.mark.long
def test_nor_is_it_replaced_by_a_survivors(tmp_path):
    ended = come_and_go(3, tmp_path, Event(0, 10, die), extra=best_on_rank_0)
    assert all("the job must restart" in each.error for each in ended[1:])
    assert not [*tmp_path.glob("step-*")]


def summing_in_each_step(*_):
    return lambda place: place == "backward" and dist.all_reduce(torch.ones(1))


def dividing_by_the_size(*_):
    return lambda place: place == "forward" and paceline.init().size


def dividing_by_torchs_size(*_):
    return lambda place: place == "evaluation" and dist.get_world_size()


def evaluating_first(state, loader):
    data = paceline.split(DataLoader(Points(20), 8))
    return lambda place: place == "top" and [*data]


@pytest.mark.parametrize(
    ("options", "reason", "saved"),
    [
        ({"extra": summing_in_each_step}, "collectives of its own", 9),
        ({"extra": dividing_by_the_size}, "asks how many ranks", 9),
        *long(
            ({"extra": evaluating_first}, "evaluates before", 9),
            ({"extra": dividing_by_torchs_size}, "asks how many ranks", 9),
            ({"balance": False}, "balance=False", 9),
            ({"max_samples": 3}, None, 9),
        ),
    ],
)
def test_a_job_that_cannot_regroup_says_so_and_saves(tmp_path, options, reason, saved):
    ended = come_and_go(3, tmp_path, Event(1, 10, die), **options)
    assert all(each.exit_code for each in ended)
    assert ended[0].logged(reason) if reason else "too little memory" in ended[0].error
    assert [path.name for path in tmp_path.glob("step-*")] == [f"step-{saved:09d}"]
    again = come_and_go(3, tmp_path, **options)
    assert_as_one_process(again, [0, 1, 2], (0, 1, 2), extra=options.get("extra"))


def summing_at_the_end(*_):
    return lambda place: place == "end" and dist.all_reduce(torch.ones(1))


def test_a_late_collective_of_the_scripts_own_gets_the_ranks_that_it_expects(tmp_path):
    ended = come_and_go(3, tmp_path, Event(1, 10, die), extra=summing_at_the_end)
    assert "the job must restart" in ended[0].error and (tmp_path / "step-000000021").exists()


def test_if_all_are_told_to_stop_they_save(tmp_path):
    ended = come_and_go(2, tmp_path, Event(0, 9, drain), Event(1, 9, drain))
    summaries = [summary_of(tmp_path, number) for number in (0, 1)]
    assert [each.exit_code for each in ended] == [143, 143]
    assert all(s.outcome is Outcome.INTERRUPTED and s.saved_step == s.step for s in summaries)


def with_a_teacher_of_its_own(folder, events):
    train(folder, events, teacher=torch.full((4,), float(paceline.init().is_newcomer)))


def test_a_newcomer_that_differs_or_comes_too_late_does_not_train(tmp_path):
    events = Event(0, 8, Call(1, waits=False)), Event(0, 9, until_1_stops)
    first, other = come_and_go(1, tmp_path, *events, seats=(1,), script=with_a_teacher_of_its_own)
    assert (first.exit_code, other.exit_code) == (0, 143) and other.logged(
        "other values in teacher"
    )
    _, late = come_and_go(1, tmp_path, Event(0, 21, Call(1, waits=False), "end"), seats=(1,))
    assert late.exit_code == 143 and late.logged("they are not training")


def as_the_list_goes(folder, events):
    find = Chain.find

    def found_too_late(root):
        return Chain(find(root).folder / "gone")

    Chain.find = found_too_late
    train(folder, events)


def test_a_newcomer_that_finds_the_list_of_members_as_it_goes_has_not_failed(tmp_path):
    events = Event(0, 8, Call(1, waits=False)), Event(0, 9, until_1_stops)
    _, late = come_and_go(1, tmp_path, *events, seats=(1,), script=as_the_list_goes)
    assert late.exit_code == 143 and late.logged("they are not training")


def test_a_rank_whose_sibling_was_killed_does_not_call_that_a_leave(tmp_path):
    ended = come_and_go(4, tmp_path, Event(3, 9, die), Event(2, 11, drain), per_pod=2)
    assert_as_one_process(ended, [0, 1], (0, 1))
    assert ended[2].exit_code == 143 and not (tmp_path / "summary-2").exists()


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_changes_gives_the_result_of_one_process(tmp_path, seed):
    """Process 0 stays, and calls each newcomer."""
    dice, present, seats, events = random.Random(seed), {0: 0, 1: 1, 2: 2, 3: 3}, [], []
    for step in range(7, 50, 6):
        if len(present) == 1 or dice.random() < 0.45:
            seats.append(min(set(range(1, 12)) - set(present.values())))
            present[3 + len(seats)] = seats[-1]
            events.append(Event(0, step, Call(3 + len(seats))))
        else:
            del present[victim := dice.choice([*present][1:])]
            place = dice.choice(["forward", "backward", "update"])
            events.append(Event(victim, step, dice.choice([die, die, drain]), place))
    options = WIDE | {"steps": 60, "kind": dice.choice(["shuffled", "long", "stream"])}
    ended = come_and_go(4, tmp_path, *events, seats=seats, **options)
    assert_as_one_process(ended, [*present], tuple(sorted(present.values())), **options)
