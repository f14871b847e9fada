import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_core.contract.worker import Outcome, Summary
from paceline_core.measurements import WorkerMeasurement
from paceline_operator.planning import progress
from paceline_operator.planning.records import Refusal
from paceline_operator.verdicts import judge
from tests.operator.world import World, running


def test_success_needs_every_trainer():
    world = running()
    world.exit(0, 0)
    assert world.status.state == "Running"
    world.exit(1, 0)
    assert world.status.state == "Succeeded"


def test_failures_back_off_and_stop_at_the_limit():
    world = running(workers=1, runPolicy={"backoffLimit": 2})
    for attempt, pause in enumerate([5, 10]):
        world.exit(0, 1)
        world.wait(pause - 1)
        assert (world.status.state, world.status.attempt.number) == ("Restarting", attempt)
        world.wait(1)
        world.start()
    world.exit(0, 1, "the end")
    world.wait(judge.SETTLE_SECONDS)
    assert (world.status.state, world.status.failures) == ("Failed", 3)
    assert "the end" in world.condition("Failed").message


@pytest.mark.parametrize(
    "echo",
    [
        {"message": "RuntimeError: Connection closed by peer [10.0.0.1]"},
        {"summary": Summary(outcome=Outcome.FAILED, lost_peer=True)},
    ],
)
def test_the_culprit_is_blamed_even_if_its_victim_exits_first(echo):
    world = running(runPolicy={"backoffLimit": 0})
    world.exit(0, 1, **echo)
    world.wait(2)
    world.exit(1, 137, reason="OOMKilled")
    world.wait(judge.SETTLE_SECONDS)
    failed = world.condition("Failed")
    assert failed.reason == "OutOfMemory" and failed.message.startswith("worker 1")


DISRUPTIONS = {
    "deleted": lambda world, pod: world.delete(pod),
    "vanished": lambda world, pod: world.pods.pop(pod.name),
    "replaced": lambda world, pod: world.change(pod, uid="another"),
    "evicted": lambda world, pod: world.change(pod, disruption="drain"),
    "node lost": lambda world, pod: world.lost.add(pod.node),
}


@pytest.mark.parametrize("survivor", [0, 1])
@pytest.mark.parametrize("disruption", DISRUPTIONS)
def test_a_disruption_is_neither_success_nor_failure(disruption, survivor):
    world = running(runPolicy={"backoffLimit": 0})
    world.exit(0, survivor)
    DISRUPTIONS[disruption](world, world.gang[1])
    world.settle()
    world.reap()
    assert (world.status.attempt.number, world.status.failures) == (1, None)


def test_an_interrupted_save_restarts_and_tells_the_next_gang_what_is_left():
    world = running(workers=1)
    world.wait(100)
    world.exit(
        0, 0, summary=Summary(outcome=Outcome.INTERRUPTED, step=70, saved_step=70, total_steps=100)
    )
    assert world.status.attempt.number == 1
    assert (world.status.progress.steps_after_resume, world.status.service_seconds) == (30, 100)


def test_the_next_gang_waits_for_the_last_to_save_but_not_for_ever():
    world = running()
    world.delete(world.gang[0])
    world.settle()
    world.wait(59)
    assert world.status.attempt.number == 0
    world.wait(1)
    assert world.status.attempt.number == 1


def test_a_gang_that_has_saved_and_stopped_is_followed_without_a_wait():
    world = running()
    world.exit(1, 137)
    world.exit(0, 1, summary=Summary(outcome=Outcome.FAILED, lost_peer=True, step=7, saved_step=7))
    assert (world.status.attempt.number, world.status.failures) == (1, 1)
    world.start()
    for pod in world.gang:
        world.delete(pod)
    world.settle()
    for pod in world.gang:
        world.change(pod, stopped=True)
    world.settle()
    assert world.status.attempt.number == 2


@pytest.mark.parametrize(("spec", "grace"), [({}, 15), ({"checkpoint": {"claimName": "c"}}, 60)])
def test_survivors_get_longer_to_exit_if_they_can_save(spec, grace):
    world = running(**spec)
    world.exit(1, 1, summary=Summary(outcome=Outcome.FAILED, step=7))
    world.wait(judge.SETTLE_SECONDS)
    assert world.plan.grace_seconds == grace


def test_a_finished_workers_pod_may_go():
    world = running()
    world.exit(0, 0)
    world.delete(world.gang[0])
    world.exit(1, 0)
    assert world.status.state == "Succeeded"


def test_a_sidecar_that_never_exits_does_not_keep_the_pod():
    world = World(workers=1)
    world.start(has_sidecar=True)
    world.exit(0, 0, stopped=False, skew=-600)
    assert world.status.state == "Succeeded" and not world.gang[0].gone_by
    world.wait(judge.SETTLE_SECONDS)
    assert world.gang[0].gone_by


def test_a_pod_whose_phase_lags_keeps_its_log():
    world = running(workers=1)
    world.exit(0, 0, stopped=False)
    world.wait(600)
    world.settle()
    assert world.status.state == "Succeeded" and not world.gang[0].gone_by


@pytest.mark.parametrize(("policy", "kept"), [("Running", [0]), ("All", []), ("None", [0, 1])])
def test_clean_pod_policy(policy, kept):
    world = running(runPolicy={"backoffLimit": 0, "cleanPodPolicy": policy})
    world.exit(0, 1)
    world.wait(judge.SETTLE_SECONDS)
    world.reap()
    assert [pod.index for pod in world.gang] == kept


@pytest.mark.parametrize(
    ("obstacle", "patience"),
    [(("ImagePullBackOff", "no"), judge.STUCK_SECONDS), (None, judge.START_SECONDS)],
)
def test_a_gang_that_cannot_start_gives_up_its_devices(obstacle, patience):
    world = World(runPolicy={"backoffLimit": 0})
    world.start(started=False, obstacle=obstacle)
    world.wait(patience - 1)
    assert world.status.state == "Starting"
    world.wait(1)
    assert world.condition("Failed").reason == "CannotStart"


def test_timers_run_from_stored_times_and_not_while_suspended():
    policy = {"activeDeadlineSeconds": 100, "ttlSecondsAfterFinished": 50}
    world = World(runPolicy=policy | {"suspend": True})
    world.wait(1000)
    world.edit(runPolicy=policy)
    world.wait(99)
    assert world.status.state == "Queued"
    world.wait(50)
    assert world.condition("Failed").reason == "DeadlineExceeded" and not world.deleted
    world.wait(1)
    assert world.deleted


def test_a_refused_create_is_rolled_back_and_tried_again():
    world = World(runPolicy={"suspend": True})
    world.refusal = Refusal("exceeded quota", False, world.now + 10)
    world.edit(runPolicy={})
    assert not world.pods and world.condition("Created").message == "exceeded quota"
    world.wait(10)
    assert len(world.pods) == 2 and world.status.failures is None


def hear(world, after, **fields):
    """One reading from Prometheus."""
    world.wait(after)
    first, second = world.gang
    world.live = (
        {first.name: WorkerMeasurement(**fields), second.name: WorkerMeasurement(share=0.25)}
        if fields
        else {}
    )
    world.settle()


def test_progress_shows_in_the_status_but_is_not_written_at_every_reading():
    world = running()
    hear(world, 1, step=10, total_steps=200, step_seconds=2, share=0.75)
    shown = world.status
    assert (shown.progress.done, shown.progress.seconds_left) == ("5%", 380)
    assert [worker.share for worker in shown.attempt.workers] == [0.75, 0.25]
    hear(world, progress.REFRESH_SECONDS - 1, step=24)
    assert world.status == shown
    hear(world, 1, step=25)
    assert world.status.progress.step == 25


@pytest.mark.parametrize(
    ("first", "later", "stalls"),
    [
        ({"step": 10}, {"step": 10}, True),
        ({"step": 10}, {"up": 0}, True),
        ({"step": 10}, {"step": 11}, False),
        ({"step": 10}, {}, False),
        ({"step": 10}, {"up": 1}, False),
        ({"up": 0}, {"up": 0}, False),
    ],
    ids=["hung", "silent", "slow", "Prometheus is down", "a partial answer", "it never reported"],
)
def test_an_attempt_stalls_only_if_steps_were_reported_and_have_stopped(first, later, stalls):
    world = running(runPolicy={"progressDeadlineSeconds": 100, "backoffLimit": 0})
    hear(world, 1, **first)
    hear(world, 99, **first)
    assert world.status.state == "Running"
    hear(world, 1, **later)
    assert world.status.state == ("Failed" if stalls else "Running")


def test_one_process_for_many_gpus_gets_a_warning():
    gpus = {"resources": {"limits": {"nvidia.com/gpu": 8}}}
    assert "torchrun" in running(trainer=gpus).condition("Running").message
    fixed = gpus | {"command": ["torchrun", "train.py"]}
    assert "torchrun" not in running(trainer=fixed).condition("Running").message


ACTIONS = ["start", "succeed", "fail", "reap", "wait", "suspend", "resume", "resize", *DISRUPTIONS]


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2)), max_size=30))
def test_whatever_happens_the_job_stays_consistent(actions):
    world = World(workers=3, runPolicy={"backoffLimit": 1})
    ended, failed = None, set()
    for action, index in actions:
        live = [pod for pod in world.gang if pod.started and not pod.exit]
        if action == "start":
            world.start()
        elif action in ("succeed", "fail") and live:
            world.exit(live[index % len(live)].index, int(action == "fail"))
            failed |= {live[0].attempt} if action == "fail" else set()
        elif action in DISRUPTIONS and live:
            DISRUPTIONS[action](world, live[index % len(live)])
        elif action in ("suspend", "resume"):
            world.edit(runPolicy={"backoffLimit": 1, "suspend": action == "suspend"})
        elif action == "resize":
            world.edit(workers=index + 1)
        elif action == "reap":
            world.reap()
        elif action == "wait":
            world.wait(10**index)
        world.settle()
        world.lost.clear()
        status = world.status
        assert len({pod.attempt for pod in world.pods.values() if not pod.gone_by}) <= 1
        assert (status.failures or 0) <= len(failed)
        if status.completion_time:
            ended = ended or (status.state, status.completion_time)
        assert ended in (None, (status.state, status.completion_time))
