from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_operator.planning import admission, quota
from tests.operator.world import World, job_of
from tests.support import training_job

GPU = {"resources": {"limits": {"nvidia.com/gpu": 2}}}
EXCEEDED = (
    'pods "p" is forbidden: exceeded quota: gpus, requested: requests.nvidia.com/gpu=2, '
    "used: requests.nvidia.com/gpu=8, limited: requests.nvidia.com/gpu=8"
)


def writer(number, path, second):
    body = training_job(f"j{9 - number}", checkpoint={"claimName": "c", "path": path})
    return replace(job_of(body), uid=f"u{number}", created=f"2026-01-01T00:00:0{second}Z")


@given(st.lists(st.tuples(st.sampled_from(["a", "a/", "./a", "b"]), st.integers(0, 1)), max_size=6))
def test_each_folder_has_exactly_one_writer_however_it_is_spelt(wishes):
    jobs = [writer(number, *wish) for number, wish in enumerate(wishes)]
    admitted = [job for job in jobs if not admission.rival_writer(job, jobs)]
    folders = [job.spec.checkpoint.path.strip("./") for job in admitted]
    assert sorted(folders) == sorted({path.strip("./") for path, _ in wishes})


def test_a_finished_job_or_a_predecessor_leaves_its_folder_to_the_next():
    first, second = writer(0, "a", 0), writer(1, "a", 1)
    ended = replace(first, status=first.status.model_copy(update={"completion_time": "x"}))
    assert first.name in admission.rival_writer(second, [first, second])
    for earlier in (ended, replace(first, deleting=True), replace(first, name=second.name)):
        assert admission.rival_writer(second, [earlier, second]) is None


@pytest.mark.parametrize(
    ("mode", "workers", "pinned", "usable"),
    [
        ("ReadWriteMany", 2, False, True),
        ("ReadWriteOnce", 2, False, False),
        ("ReadWriteOnce", 2, True, True),
        ("ReadWriteOncePod", 2, True, False),
        ("ReadWriteOncePod", 1, False, True),
        ("ReadOnlyMany", 1, False, False),
    ],
)
def test_a_claim_must_take_every_workers_writes(mode, workers, pinned, usable):
    pod = {"nodeSelector": {"kubernetes.io/hostname": "a"}} if pinned else {}
    spec = job_of(training_job(workers=workers, pod=pod)).spec
    obstacle = admission.claim_obstacle(
        spec, "c", {"metadata": {}, "spec": {"accessModes": [mode]}}
    )
    assert obstacle is None if usable else mode in obstacle


def test_only_lesser_jobs_that_use_the_resource_give_way_and_only_to_one_that_could_fit():
    assert quota.read_shortfall(EXCEEDED, workers=5) is None
    assert quota.read_shortfall("a webhook said no", workers=1) is None
    urgent = [quota.Claimant("urgent", 10, quota.read_shortfall(EXCEEDED, workers=4))]
    with_gpus, without = (job_of(training_job(trainer=t)).spec for t in (GPU, None))
    assert "urgent" in quota.give_way_to(with_gpus, 0, urgent)
    assert quota.give_way_to(with_gpus, 10, urgent) is None
    assert quota.give_way_to(without, 0, urgent) is None


def test_a_gang_that_waits_is_withdrawn_and_one_that_runs_is_not():
    waiting, running = World(), World()
    running.start()
    queued_at = waiting.status.start_time
    for world in (waiting, running):
        world.give_way = "another needs the quota"
        world.wait(60)
        world.settle()
    assert not waiting.pods and waiting.condition("Created").reason == "Withdrawn"
    assert running.status.state == "Running" and running.status.attempt.number == 0
    waiting.give_way = None
    waiting.settle()
    assert len(waiting.gang) == 2 and waiting.status.start_time == queued_at
    assert not waiting.status.failures


@pytest.mark.parametrize(("cause", "grace"), [("lost", 15), ("failed", 15), ("deleted", None)])
def test_survivors_get_time_to_save_only_if_they_still_can(cause, grace):
    world = World(checkpoint={"claimName": "c"})
    world.start()
    if cause == "lost":
        world.lost.add("n1")
    elif cause == "failed":
        world.exit(1, 1)
        world.now += 10
    else:
        world.delete(world.gang[1])
    world.step()
    assert world.plan.delete and world.plan.grace_seconds == grace
