"""Exit codes, hangs, and workers that outstay the others."""

import asyncio
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from paceline_core.api.spec import RunPolicy
from paceline_core.contract.worker import SUMMARY_MAX_BYTES, Outcome, Summary, parse_summary
from paceline_core.measurements import WorkerMeasurement
from paceline_operator.cluster.last_words import LastWords
from paceline_operator.model import pod as pods
from paceline_operator.verdicts import judge
from tests.operator.world import running

CODES = {"backoffLimit": 1, "finalExitCodes": [1, 42], "freeExitCodes": [75, 137]}
TORCHRUN = """Failures:
[1]:
  exitcode  : -15 (pid: 8)
Root Cause (first observed failure):
[0]:
  rank      : 1 (local_rank: 1)
  exitcode  : {} (pid: 7)
"""
STACK = '  File "train.py", line 9 in <module>\n  File "data.py", line 3 in fetch'


@pytest.mark.parametrize(
    ("code", "log", "state", "reason", "failures"),
    [
        (42, "", "Failed", "FinalExitCode", 1),
        (75, "", "Restarting", "FreeExitCode", None),
        (3, "", "Restarting", "WorkerFailed", 1),
        (1, TORCHRUN.format(75), "Restarting", "FreeExitCode", None),
        (1, TORCHRUN.format(-9), "Restarting", "FreeExitCode", None),
        (1, TORCHRUN.format(3), "Restarting", "WorkerFailed", 1),
    ],
)
def test_the_culprits_exit_code_decides_and_not_its_victims(code, log, state, reason, failures):
    world = running(runPolicy=CODES)
    world.exit(0, 1, "Connection reset by peer")
    world.exit(1, code, log)
    status = world.status
    assert (status.state, status.history[0].reason, status.failures) == (state, reason, failures)


@pytest.mark.parametrize(
    "policy",
    [
        {"finalExitCodes": [2], "freeExitCodes": [2]},
        {"freeExitCodes": [0]},
        {"freeExitCodes": [True]},
    ],
)
def test_exit_codes_that_make_no_sense_are_refused(policy):
    with pytest.raises(ValidationError, match="ExitCodes"):
        RunPolicy.model_validate(policy)


@pytest.mark.parametrize("skew", [-300, 0, 300])
def test_the_first_to_fail_is_blamed_whatever_the_nodes_clocks_say(skew):
    world = running(workers=3, runPolicy={"backoffLimit": 0})
    world.exit(1, 1, skew=skew)
    world.wait(2)
    world.exit(0, 1, skew=-skew)
    world.wait(judge.SETTLE_SECONDS)
    assert world.condition("Failed").message.startswith("worker 1")


@pytest.mark.parametrize("reported", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_workers_that_outstay_the_others_end_the_attempt(first, reported):
    world = running(runPolicy={"backoffLimit": 0, "progressDeadlineSeconds": 60})
    if reported:
        world.live = {world.gang[0].name: WorkerMeasurement(step=50)}
        world.settle()
    world.wait(20)
    world.exit(first, 0, skew=-600)
    world.wait(59)
    assert world.status.state == "Running"
    world.wait(1)
    failed = world.condition("Failed")
    assert failed.reason == "ProgressDeadlineExceeded" and f"worker {1 - first}" in failed.message


def test_so_does_a_worker_that_silently_never_starts():
    world = running(runPolicy={"backoffLimit": 0, "progressDeadlineSeconds": 60})
    world.change(world.gang[1], started=False)
    world.exit(0, 0)
    world.wait(60)
    assert world.condition("Failed").reason == "ProgressDeadlineExceeded"


def test_a_first_worker_that_trains_on_alone_is_left_until_it_stops():
    world = running(runPolicy={"backoffLimit": 0, "progressDeadlineSeconds": 60})
    world.exit(1, 0, summary=Summary(outcome=Outcome.FINISHED, step=5))
    for step in range(6, 12):
        world.live = {world.gang[0].name: WorkerMeasurement(step=step)}
        world.settle()
        world.wait(40)
    assert world.status.state == "Running"
    world.wait(20)
    assert world.status.state == "Failed"


def hung(**fields):
    summary = Summary(outcome=Outcome.FAILED, world_size=6, lost_peer=True, hung_rank=3, **fields)
    return parse_summary(summary.encode())


def test_a_hang_names_the_rank_its_worker_and_its_stack():
    world = running(workers=3, runPolicy={"backoffLimit": 0})
    world.exit(0, 1, summary=hung(error="Timed out"))
    world.exit(2, 1, summary=hung(error="Timed out", hung_stack=STACK))
    world.wait(judge.SETTLE_SECONDS)
    failed = world.condition("Failed")
    assert failed.reason == "WorkerHung" and world.status.history[0].node == "n1"
    assert failed.message.startswith("rank 3, in worker 1") and failed.message.endswith(STACK)


def test_a_crash_is_not_taken_for_a_hang_that_a_waiting_worker_had_suspected():
    world = running(workers=3, runPolicy={"backoffLimit": 0})
    world.exit(1, 2)
    world.exit(0, 1, summary=hung(hung_stack=STACK))
    world.wait(judge.SETTLE_SECONDS)
    failed = world.condition("Failed")
    assert failed.reason == "WorkerFailed" and failed.message.startswith("worker 1")


def test_a_stall_gets_its_rank_from_the_workers_as_they_are_stopped():
    world = running(workers=3, runPolicy={"backoffLimit": 0, "progressDeadlineSeconds": 60})
    world.live = {world.gang[0].name: WorkerMeasurement(step=7)}
    world.settle()
    world.wait(60)
    world.settle()
    world.leave(1, hung(hung_stack=STACK))
    world.leave(0, hung())
    message = world.condition("Failed").message
    assert message.startswith("no step after step 7") and message.endswith(STACK)


def test_a_deep_stack_fits_in_a_summary_and_keeps_its_innermost_frame():
    summary = hung(hung_stack="  File 'deep.py'\n" * 500 + STACK, error="😀" * 3000)
    assert len(summary.encode()) <= SUMMARY_MAX_BYTES and summary.hung_stack.endswith(STACK)


def ended(code, summary):
    terminated = {"exitCode": code, "reason": "Error" if code else "Completed"}
    return pods._exit({}, {"terminated": terminated | {"message": summary.encode()}})


def test_a_summary_that_says_failed_fails_a_worker_that_exited_with_0():
    world = running(workers=1, runPolicy={"backoffLimit": 0})
    summary = Summary(outcome=Outcome.FAILED, error="CheckpointError: could not save step 9")
    world.change(world.gang[0], exit=ended(0, summary), stopped=True)
    world.settle()
    world.wait(judge.SETTLE_SECONDS)
    assert world.condition("Failed").message.endswith("could not save step 9")


def test_the_code_of_a_worker_whose_summary_says_finished_is_read_from_its_log():
    async def tail(path, *_, **__):
        asked.append(path)
        return TORCHRUN.format(42).encode()

    world, asked, reader = (
        running(workers=1, runPolicy=CODES | {"finalExitCodes": [42]}),
        [],
        LastWords(),
    )
    world.change(world.gang[0], exit=ended(1, Summary(outcome=Outcome.FINISHED)), stopped=True)
    for _ in range(2):
        (pod,) = asyncio.run(reader.explain(SimpleNamespace(tail=tail), world.job, world.gang))
    world.change(world.gang[0], exit=pod.exit)
    world.settle()
    world.wait(judge.SETTLE_SECONDS)
    assert world.status.history[0].reason == "FinalExitCode" and len(asked) == 1
