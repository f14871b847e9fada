"""Under the Trainer and Lightning, workers leave, join and are lost with no restart."""

import functools
import os
import random
from dataclasses import dataclass, replace

import pytest
import torch.distributed as dist

from paceline.checkpoints import membership
from paceline.gradients.replica import _replicas
from paceline.job import session
from paceline.reporting import process
from paceline.reporting.summary import SummaryFile
from paceline_core.contract import env
from paceline_core.contract.worker import Outcome
from tests.runtime.comings import Event, die, drain, summary_of, wait_until
from tests.trainers import restarts, scripts
from tests.trainers.scripts import TOLERANCES, WAYS, assert_same, on_ranks, train
from tests.trainers.test_resizing import with_all_negatives, with_own_loss
from tests.trainers.test_restarts import files_in

SIZE = 3
LONGER = {
    "trainer": functools.partial(WAYS["trainer"], num_train_epochs=6),
    "lightning": functools.partial(WAYS["lightning"], max_epochs=6),
}


@dataclass(frozen=True)
class Call:
    """Let this newcomer start, and wait until it has knocked."""

    process: int


def with_events(script, folder, events, **options):
    """The steps of the events count batches, or a Trainer's updates."""
    number, begin = int(os.environ["NUMBER"]), scripts._begin
    waiting, members = [event for event in events if event.process == number], []
    membership.SECONDS_TO_LEAVE = 0.0
    process._summary = SummaryFile(folder / f"summary-{number}")
    found, knock = membership.Membership.go_on, membership.Membership.knock

    def go_on(self, step):
        members[:] = [self.members]
        assert len(session.current().part(_replicas)) == 1
        found(self, step)

    def knock_when_called(*args):
        wait_until((folder / f"start-{number}").exists)
        knock(*args)

    def begin_and_act(self, part):
        begin(self, part)
        for event in [each for each in waiting if each.step == process.current().step + 1]:
            waiting.remove(event)
            if isinstance(event.action, Call):
                (folder / f"start-{event.action.process}").touch()
                wait_until(lambda: members[0].has_callers)
            else:
                event.action()

    scripts._begin, membership.Membership.go_on = begin_and_act, go_on
    membership.Membership.knock = knock_when_called
    trained = train(script, True, folder / "output", **options)
    return trained, session.current().peers.seats, dist.get_rank()


def come_and_go(script, folder, *events, size=SIZE, seats=(), **options):
    def variables(number):
        own = {"NUMBER": number, env.IN_PLACE: 1, env.SILENCE_SECONDS: 20, "WORLD_SIZE": size}
        if number < size:
            return own
        seat = seats[number - size]
        return own | {"RANK": seat, "GROUP_RANK": 0, env.JOINS_AS: f"{seat}/{size}"}

    job = {"folder": folder / "saves", "variables": variables, "must_succeed": False}
    return on_ranks(size + len(seats), with_events, script, folder, events, **job, **options)


def assert_as_undisturbed(way, folder, ended, numbers, seats, size=SIZE):
    errors = "\n".join(f"{n}: {each.error}" for n, each in enumerate(ended) if each.error)
    assert [n for n, each in enumerate(ended) if not each.exit_code] == numbers, errors
    whole = on_ranks(size, train, LONGER[way], False, folder / "whole")[0].value
    for number in numbers:
        trained, present, _ = ended[number].value
        assert present == seats
        assert_same(whole, trained, TOLERANCES[way])


def step(way, updates):
    return updates if way == "trainer" else 2 * updates


@pytest.mark.parametrize("way", LONGER)
def test_a_worker_is_lost_and_replaced_and_another_is_drained(tmp_path, way):
    steps = [step(way, updates) for updates in (6, 8, 12)]
    events = Event(1, steps[0], die), Event(0, steps[1], Call(3)), Event(2, steps[2], drain)
    ended = come_and_go(LONGER[way], tmp_path, *events, seats=(1,))
    assert_as_undisturbed(way, tmp_path, ended, [0, 3], (0, 1))
    assert (ended[2].exit_code, summary_of(tmp_path, 2).outcome) == (143, Outcome.LEFT)
    assert not (tmp_path / "summary-0").read_text()
    assert ended[0].logged(f"ranks [0, 2] go on from step {step(way, 5)} ")


@pytest.mark.long
@pytest.mark.parametrize("action", [die, drain])
@pytest.mark.parametrize("way", LONGER)
def test_rank_0_goes_and_comes_back(tmp_path, way, action):
    events = Event(0, step(way, 6), action), Event(1, step(way, 11), Call(3))
    ended = come_and_go(LONGER[way], tmp_path, *events, seats=(0,))
    assert_as_undisturbed(way, tmp_path, ended, [1, 2, 3], (0, 1, 2))
    assert ended[3].value[2] == 0


@pytest.mark.long
@pytest.mark.parametrize("way", LONGER)
def test_one_worker_trains_on_alone_and_is_then_joined_by_two(tmp_path, way):
    events = [Event(0, step(way, updates), Call(n)) for n, updates in ((2, 9), (3, 14))]
    job = LONGER[way], tmp_path, Event(1, step(way, 6), die), *events
    ended = come_and_go(*job, size=2, seats=(1, 2))
    assert_as_undisturbed(way, tmp_path, ended, [0, 2, 3], (0, 1, 2), size=2)


def gathering_negatives(use, folder):
    return with_own_loss(use, folder, with_all_negatives)


def test_a_run_that_must_keep_its_size_saves_and_stops_as_a_whole(tmp_path):
    ended = come_and_go(gathering_negatives, tmp_path, Event(1, 6, drain), size=2)
    assert [each.exit_code for each in ended] == [143, 143]
    assert ended[0].logged("a change of workers restarts this job")


def generated(script, use, folder):
    return restarts.run(use, script, folder)


@pytest.mark.long
@pytest.mark.parametrize("seed", [seed for seed in range(48) if seed % 4 > 1])
def test_a_generated_script_keeps_its_best_its_patience_its_schedule_and_its_files(tmp_path, seed):
    fixed = {"ranks": SIZE, "accumulate": 1, "folds": 1, "trains_on": False, "dropout": False}
    script, dice = replace(restarts.generate(seed), **fixed), random.Random(seed)
    job, stock = (SIZE, train, restarts.run, False), tmp_path / "stock"
    whole = on_ranks(*job, script, stock)[0].value
    if whole.extra[0][1] < 16:  # It stopped too early for these changes.
        script, stock = replace(script, patience=None), tmp_path / "longer"
        whole = on_ranks(*job, script, stock)[0].value
    gone, first = dice.randrange(SIZE), dice.randint(6, 9)
    events = [Event(gone, first, dice.choice([die, drain]))]
    events.append(Event((gone + 1) % SIZE, first + dice.randint(3, 4), Call(SIZE)))
    ended = come_and_go(functools.partial(generated, script), tmp_path, *events, seats=(gone,))
    assert [n for n, each in enumerate(ended) if each.exit_code] == [gone], (script, ended)
    ours, *_ = ended[SIZE if gone == 0 else 0].value
    assert ours.extra == whole.extra, script
    assert_same(whole, ours, TOLERANCES[script.way])
    assert files_in(tmp_path / "output").keys() == files_in(stock).keys()
