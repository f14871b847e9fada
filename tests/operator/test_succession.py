import pytest

from tests.operator.world import World, running


def succeed(world):
    for index in range(len(world.gang)):
        world.exit(index, 0)


def test_a_job_has_no_pods_and_no_deadline_until_its_predecessor_succeeds():
    first = running(name="first")
    second = World(first, after="first", runPolicy={"activeDeadlineSeconds": 60})
    second.wait(3600)
    second.settle()
    assert not second.pods and second.condition("Created").reason == "AwaitingJob"
    succeed(first)
    second.settle()
    second.predecessor = None
    second.start()
    assert second.status.state == "Running"


@pytest.mark.parametrize(
    ("after", "exists", "said"),
    [("first", True, "failed: Cancelled"), ("first", False, "deleted"), ("job", False, "itself")],
)
def test_a_job_that_can_never_start_fails_and_says_why(after, exists, said):
    first = World(name="first", runPolicy={"cancel": True})
    failed = World(first if exists else None, name="job", after=after).condition("Failed")
    assert failed.reason == "PredecessorFailed" and said in failed.message


def test_a_job_does_not_expire_while_another_waits_for_it():
    first = running(runPolicy={"ttlSecondsAfterFinished": 0})
    first.awaited = True
    succeed(first)
    first.wait(60)
    assert first.status.state == "Succeeded" and not first.deleted
    first.awaited = False
    first.wait(60)
    assert first.deleted
