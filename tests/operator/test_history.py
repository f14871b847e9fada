"""The history of attempts, and the back-off that follows from it."""

import pytest

from paceline_core.contract.worker import Outcome, Summary
from paceline_operator.model import history
from paceline_operator.verdicts import judge
from tests.operator.world import World, running

POLICY = {"backoffLimit": 100, "freeExitCodes": [75]}


def saved(step, saved_step, outcome=Outcome.FAILED):
    return Summary(outcome=outcome, step=step, saved_step=saved_step, lost_peer=True)


def test_an_entry_says_when_where_why_and_what_was_lost():
    world = running()
    world.wait(100)
    world.exit(1, 3, "ValueError: " + "x" * 5000 + " the end", summary=None)
    world.exit(0, 1, summary=saved(70, 50))
    (entry,) = world.status.history
    assert (entry.number, entry.nodes, entry.worker, entry.node) == (0, ["n0", "n1"], 1, "n1")
    assert (entry.reason, entry.saved_step, entry.steps_lost) == ("WorkerFailed", 50, 20)
    assert entry.start_time < entry.end_time
    assert len(entry.message) < 700 and entry.message.endswith("the end")


def test_a_save_after_the_verdict_counts_and_an_attempt_without_steps_loses_none():
    world = running()
    world.exit(1, 1, summary=saved(70, 50))
    world.wait(judge.SETTLE_SECONDS)
    assert world.status.history[0].steps_lost == 20
    world.leave(0, saved(70, 69))
    world.start()
    world.exit(0, 1)
    world.restart()
    assert [(e.saved_step, e.steps_lost) for e in world.status.history] == [(69, 1), (69, None)]


LOOPS = {
    "fails": (lambda world: world.exit(0, 1), [5, 10, 20]),
    "exits for free": (lambda world: world.exit(0, 75), [5, 10, 20]),
    "is deleted": (lambda world: world.pods.clear() or world.settle(), [0, 0, 5]),
    "stops itself": (
        lambda w: w.exit(0, 0, summary=saved(1, None, Outcome.INTERRUPTED)),
        [0, 0, 5],
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_no_loop_runs_without_back_off(loop):
    (end, first_waits), waits = LOOPS[loop], []
    world = World(workers=1, runPolicy=POLICY)
    for number in range(history.LENGTH + 2):
        world.start()
        end(world)
        waits.append(world.restart() if world.status.attempt.number == number else 0)
    assert waits[:3] == first_waits and waits[-3:] == [300] * 3
    assert [entry.number for entry in world.status.history] == list(range(2, history.LENGTH + 2))


@pytest.mark.parametrize("progress", ["a save", "a long run", "a resume"])
def test_progress_or_a_resume_ends_the_back_off(progress):
    world = World(workers=1, runPolicy=POLICY)
    for _ in range(4):
        world.start()
        world.exit(0, 1)
        world.restart()
    world.start()
    world.wait(history.HEALTHY_SECONDS if progress == "a long run" else 1)
    world.exit(0, 1, summary=saved(9, 8) if progress == "a save" else None)
    if progress == "a save":
        world.wait(judge.SETTLE_SECONDS)
    if progress == "a resume":
        world.wait(1)
        world.edit(runPolicy=POLICY | {"suspend": True})
        world.edit(runPolicy=POLICY)
    assert world.status.attempt.number == 5


def test_a_gang_that_cannot_start_leaves_its_nodes_for_minutes():
    world, waits = World(), []
    for _ in range(3):
        world.start(started=False, obstacle=("FailedMount", "no route to the server"))
        waits.append(world.restart())
    assert waits == [60, 120, 240]
