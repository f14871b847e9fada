"""Workers that leave and join within an attempt."""

import random
from dataclasses import replace

import pytest

from paceline_core.contract import env, gang
from paceline_core.contract.worker import Outcome, Summary
from paceline_core.measurements import WorkerMeasurement
from paceline_operator.builders import events, manifests
from paceline_operator.model import roster
from paceline_operator.model.pod import Exit
from paceline_operator.model.roster import Newcomer
from paceline_operator.planning.membership import JOIN_SECONDS, ROOM_SECONDS
from paceline_operator.verdicts import bad_nodes, suspicion
from tests.operator.world import World

CLAIM = {"claimName": "c"}
LEFT = Summary(outcome=Outcome.LEFT, step=3)
LOST_PEER = Summary(outcome=Outcome.FAILED, lost_peer=True)


class Gang(World):
    """A job whose script regroups, with the scheduler and Prometheus played by the test."""

    def __init__(self, workers=3, size=None, regroups=1, pod=None, **spec):
        super().__init__(workers=workers, checkpoint=CLAIM, **spec)
        self.size, self.regroups, self.steps = size or workers, regroups, 0
        self.start(size, **pod or {})
        self.training = {each.name for each in self.gang if each.started}
        self.report()

    def report(self, **silent):
        self.steps += 10
        pods = [p for p in self.gang if p.name in self.training and not (p.exit or p.gone_by)]
        self.live = {pod.name: WorkerMeasurement(up=1, share=1 / len(pods)) for pod in pods}
        if pods:
            first = min(pods, key=lambda pod: pod.index).name
            self.live[first] = replace(self.live[first], step=self.steps, regroups=self.regroups)
        self.live |= silent
        self.settle()

    def newest(self, index):
        return max((pod for pod in self.gang if pod.index == index), key=lambda p: p.generation)

    def set(self, index, **fields):
        self.change(self.newest(index), **fields)
        self.settle()

    def end(self, index, code, message="", summary=None):
        self.set(index, exit=Exit(code, "Error", self.now, message, summary), stopped=True)

    def crash(self, index, code=137, message="", summary=None):
        self.end(index, code, message, summary)
        self.wait(6)

    def drain(self, index):
        self.set(index, gone_by=self.now + 300, disruption="drained")

    def release(self, index, started=True):
        assert self.newest(index).generation and not self.newest(index).node
        self.set(index, node=f"new{self.made}", world_size=self.size, started=started)

    def join(self, index):
        self.release(index)
        self.training.add(self.newest(index).name)
        self.report()

    @property
    def members(self):
        return list(roster.members(self.status.attempt.workers))

    @property
    def goes_on(self):
        return self.status.state == "Running" and self.status.attempt.number == 0

    @property
    def ending(self):
        return self.status.history[0].outcome, self.status.history[0].reason


def lose_node(job, index):
    job.lost.add(f"n{index}")
    job.settle()


def vanish(job, index):
    del job.pods[job.newest(index).name]
    job.settle()


@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize(
    ("lose", "reason", "failures"),
    [
        (Gang.crash, "WorkerFailed", 1),
        (Gang.drain, "Disrupted", None),
        (lose_node, "NodeLost", None),
        (vanish, "Disrupted", None),
        (lambda job, index: job.end(index, 1, summary=LEFT), "WorkerLeft", None),
    ],
)
def test_one_worker_is_replaced_while_the_others_run(lose, reason, failures, index):
    job = Gang()
    others = [pod for pod in job.gang if pod.index != index]
    lose(job, index)
    assert job.goes_on and job.status.active == 2 and index not in job.members
    job.join(index)
    job.wait(2 * JOIN_SECONDS)
    (departure,) = job.status.departures
    assert (departure.worker, departure.node, departure.reason) == (index, f"n{index}", reason)
    assert departure.rejoin_time and job.status.failures == failures
    assert job.goes_on and job.status.active == 3 and all(pod in job.gang for pod in others)
    for each in range(3):
        job.end(each, 0)
    assert job.status.state == "Succeeded" and len(job.status.history) == 1


@pytest.mark.parametrize(
    "options", [{"regroups": 0}, {"regroups": None}, {"pod": {"in_place": False}}]
)
def test_a_gang_that_has_not_said_that_it_regroups_restarts(options):
    job = Gang(**options)
    job.drain(1)
    assert job.status.state == "Restarting" and not job.status.departures


def test_the_last_word_stands_without_prometheus_and_a_later_no_is_heeded():
    job = Gang(minWorkers=1)
    job.live = {}
    job.drain(2)
    assert job.goes_on
    job.regroups = 0
    job.report()
    assert job.goes_on
    job.drain(1)
    assert job.status.state == "Restarting"


def test_an_elastic_gang_is_scaled_down_and_up_while_it_trains():
    job = Gang(workers=4, size=3, minWorkers=1)
    staying = job.gang[:2]
    job.edit(workers=2)
    job.wait(2 * JOIN_SECONDS)
    assert job.goes_on and job.members == [0, 1]
    assert [pod for pod in job.gang if not pod.gone_by] == staying
    assert [(each.worker, each.reason) for each in job.status.departures] == [(2, "SpecChanged")]
    job.edit(workers=5)
    for index in 2, 3, 4:
        job.join(index)
    assert job.goes_on and job.status.active == 5 and not job.status.failures
    job.edit(workers=3)
    assert job.goes_on and job.members == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, {"workers": 2}),
        ({}, {"workers": 4}),
        ({"minWorkers": 1, "regroups": 0}, {"workers": 2}),
        ({"minWorkers": 1, "pod": {"in_kueue": True}}, {"workers": 2}),
        ({"minWorkers": 1}, {"workers": 1}),
        ({"minWorkers": 1}, {"workers": 4, "minWorkers": 2}),
    ],
)
def test_any_other_change_of_size_restarts_the_gang(options, change):
    job = Gang(**options)
    job.edit(**change)
    assert job.ending == ("Disrupted", "SpecChanged")


def test_an_eviction_that_means_the_gang_stops_it():
    job = Gang()
    job.set(1, gone_by=job.now + 300, disruption="Preempted", with_gang=True)
    assert job.ending == ("Disrupted", "Disrupted") and not job.status.departures


@pytest.mark.parametrize(("index", "least"), [(2, None), (0, 1)])
def test_too_few_workers_train_on_for_a_while_and_then_save_and_queue(index, least):
    job = Gang(**{"minWorkers": least} if least else {})
    job.crash(index)
    job.wait(ROOM_SECONDS - 5)
    assert job.goes_on and "train on for a while" in job.condition("Running").message
    job.wait(5)
    assert job.ending == ("Disrupted", "TooFewWorkers") and job.status.failures == 1
    assert "exited with code 137" in job.status.history[0].message
    assert job.plan.grace_seconds is None


@pytest.mark.parametrize("heard", [True, False])
def test_a_replacement_that_runs_has_longer_to_join_if_anyone_can_tell(heard):
    job = Gang()
    job.drain(1)
    job.release(1)
    job.live = job.live if heard else {}
    job.wait(JOIN_SECONDS - 1)
    assert job.goes_on and "Still to join: 1" in job.condition("Running").message
    job.wait(2)
    assert job.goes_on != heard


def test_an_elastic_job_gets_newcomers_for_its_spares_and_may_stay_small():
    job = Gang(workers=4, size=2, minWorkers=1)
    assert [(pod.index, pod.generation) for pod in job.gang] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    job.join(3)
    job.drain(1)
    job.wait(86400)
    assert job.goes_on and job.members == [0, 3]
    job.reap()
    job.end(0, 0)
    job.end(3, 0)
    assert job.status.state == "Succeeded" and [pod.index for pod in job.gang] == [0, 3]


@pytest.mark.parametrize("first", [True, False])
def test_a_newcomer_that_finds_nobody_does_not_fail_the_job(first):
    job = Gang(runPolicy={"backoffLimit": 0})
    job.drain(2)
    job.release(2)
    ends = [(2, 143, "", LEFT), (0, 0), (1, 0)]
    for each in ends if first else [ends[1], ends[0], ends[2]]:
        job.end(*each)
    assert job.status.state == "Succeeded" and not job.status.failures


@pytest.mark.parametrize(("end", "state"), [((0,), "Succeeded"), ((143, "", LEFT), "Restarting")])
def test_success_needs_worker_0(end, state):
    job = Gang()
    job.drain(0)
    job.release(0)
    job.end(1, 0)
    job.end(2, 0)
    assert job.goes_on
    job.end(0, *end)
    assert job.status.state == state and not job.status.failures


def test_failures_spend_retries_and_replacements_wait_longer_each_time():
    job, waits = Gang(minWorkers=1), []
    job.crash(1)
    for _ in range(2):
        job.release(1)
        job.end(1, 1)
        began = job.now
        while job.newest(1).exit:
            job.wait(1)
        waits.append(job.now - began)
    assert waits == [5, 10] and job.goes_on and job.status.failures == 3
    assert len([pod for pod in job.gang if pod.index == 1]) == 2
    job.release(1)
    job.end(1, 1)
    assert job.status.state == "Failed" and job.status.failures == 4


def test_a_final_exit_code_ends_the_job():
    job = Gang(runPolicy={"finalExitCodes": [3]})
    job.crash(1, 3)
    assert job.condition("Failed").reason == "FinalExitCode"


@pytest.mark.parametrize(("lose", "outcome"), [(Gang.crash, "Failed"), (Gang.drain, "Disrupted")])
def test_survivors_that_cannot_go_on_end_the_attempt_for_the_first_cause(lose, outcome):
    job = Gang()
    lose(job, 2)
    job.crash(0, 1, summary=LOST_PEER)
    (entry,) = job.status.history
    assert (entry.outcome, entry.worker, entry.node) == (outcome, 2, "n2")
    assert (job.status.failures or 0) == (outcome == "Failed") and not job.status.departures


def test_a_bug_that_takes_the_workers_one_by_one_spends_one_retry():
    job = Gang()
    for index in (1, 0, 2):
        job.crash(index, 1, "ValueError")
    assert job.ending == ("Failed", "WorkerFailed") and job.status.failures == 1


def test_a_device_error_bars_the_node_for_the_replacement_and_spends_no_retry():
    job = Gang()
    job.crash(1, 1, "GPU has fallen off the bus")
    assert job.goes_on and not job.status.failures
    assert bad_nodes.annotations(job.status)[gang.BARRED_NODES].startswith("n1=")
    assert list(suspicion.accusations(job.job)) == ["n1"]


def test_a_device_error_that_follows_the_worker_is_a_failure_in_the_end():
    job = Gang(minWorkers=1)
    for _ in range(4):
        job.crash(1, 1, "GPU has fallen off the bus")
        job.wait(60)
        job.release(1)
    assert job.status.failures == 1


def test_a_member_that_is_silent_while_the_others_train_is_replaced():
    job = Gang()
    hung = job.newest(0).name
    job.training.remove(hung)
    for _ in range(4):
        job.report(**{hung: WorkerMeasurement(up=0)})
        job.wait(30)
    assert job.status.departures[0].reason == "WorkerHung" and job.pods[hung].gone_by


def test_a_newcomer_that_cannot_start_is_replaced():
    job = Gang(minWorkers=1)
    job.drain(1)
    job.release(1, started=False)
    job.set(1, obstacle=("FailedMount", "no"))
    job.wait(130)
    assert job.status.departures[-1].reason == "CannotStart" and job.newest(1).generation == 2


def test_progress_goes_on_without_worker_0():
    job = Gang(minWorkers=1)
    job.crash(0, 1, summary=Summary(outcome=Outcome.FAILED, error="x", step=12))
    job.wait(31)
    job.report()
    job.settle()
    assert job.status.progress.step == 20


def test_under_kueue_a_replacement_waits_until_the_old_pod_has_stopped():
    job = Gang(pod={"in_kueue": True})
    job.drain(1)
    assert job.goes_on and len(job.gang) == 3
    job.end(1, 143, summary=LEFT)
    assert job.newest(1).generation == 1
    lose_node(job, 2)
    assert job.ending == ("Disrupted", "NodeLost")


def test_a_departure_and_a_join_each_have_an_event():
    job, seen = Gang(), []
    for act in (job.drain, job.join):
        before = job.job
        act(1)
        seen += [each["reason"] for each in events.transitions(before, job.status, job.now)]
    assert seen == ["Disrupted", "WorkerJoined"]


def moving(workers=3):
    job = Gang(workers)
    old = job.newest(0)
    job.set(0, move_until=job.now + 60)
    assert job.newest(0).generation == 1 and job.members == list(range(workers))
    return job, old


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("heard", [True, False])
def test_a_move_is_a_join_and_then_a_leave(workers, heard):
    job, old = moving(workers)
    if heard:
        job.join(0)
        assert job.pods[old.name].gone_by
    else:
        job.release(0)
    job.change(old, exit=Exit(143, "Error", job.now, "", LEFT), stopped=True)
    job.settle()
    job.wait(2 * JOIN_SECONDS)
    assert job.goes_on and job.status.attempt.workers[0].pod == job.newest(0).name
    assert [(each.reason, each.node) for each in job.status.departures] == [("Moved", "n0")]


@pytest.mark.parametrize("fate", ["gated", "fails", "hangs"])
def test_a_move_that_comes_to_nothing_costs_nothing(fate):
    job, old = moving()
    if fate != "gated":
        job.release(0)
    if fate == "fails":
        job.end(0, 1)
    job.wait(61 + JOIN_SECONDS * (fate == "hangs"))
    job.reap()
    assert job.goes_on and job.newest(0).name == old.name and job.made == 4
    assert not job.status.failures and not job.status.departures


def test_a_successor_replaces_a_worker_that_is_lost_meanwhile():
    job, old = moving()
    job.release(0)
    job.change(old, gone_by=job.now + 300)
    job.settle()
    assert job.status.attempt.workers[0].presence == "Joining" and job.made == 4


def variables(job, **options):
    made = manifests.pod(job.job, job.job.spec, 0, 2, **options)
    return {each["name"]: each.get("value") for each in made["spec"]["containers"][0]["env"]}


def test_only_jobs_with_a_shared_folder_and_without_mpi_are_told_of_it():
    assert variables(Gang())[env.IN_PLACE] == "1"
    assert env.IN_PLACE not in variables(World())
    mpi = World(checkpoint=CLAIM, launcher="mpi", trainer={"command": ["python", "t.py"]})
    assert env.IN_PLACE not in variables(mpi)


def test_only_a_job_that_may_be_resized_is_told_so():
    assert variables(World(workers=3, minWorkers=2))[env.ELASTIC] == "1"
    assert env.ELASTIC not in variables(World(workers=3))


def test_a_newcomers_launcher_stands_alone():
    found = variables(Gang(), newcomer=Newcomer(2, 1, 3))
    assert found[env.JOINS_AS] == "2/3" and found["PET_MASTER_ADDR"] == "127.0.0.1"
    assert [found[each] for each in ("PET_NNODES", "WORLD_SIZE", "PET_NODE_RANK", "RANK")] == [
        *"1100"
    ]


def disturb(job, chance):
    index = chance.randrange(4)
    if not any(pod.index == index for pod in job.gang):
        return
    pod = job.newest(index)
    if pod.exit or pod.gone_by:
        chance.choice([job.reap, job.report])()
    elif pod.generation and not pod.node:
        chance.choice([job.join, job.join, job.release, lambda i: vanish(job, i)])(index)
    elif chance.random() < 0.4:
        chance.choice([job.crash, job.drain, lambda i: vanish(job, i)])(index)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_comes_and_goes_the_status_stays_true(seed):
    chance = random.Random(seed)
    least = chance.randint(1, 4)
    job = Gang(4, chance.randint(least, 4), minWorkers=least, runPolicy={"backoffLimit": 99})
    for _ in range(25):
        disturb(job, chance)
        job.wait(chance.choice([0, 1, 20]))
        if job.status.history:
            break
        status, live = job.status, [p for p in job.gang if not (p.exit or p.gone_by)]
        assert len({pod.index for pod in live}) == len(live)
        training = sorted(pod.index for pod in live if pod.name in job.training)
        assert job.goes_on and job.members == training and status.active == len(training)
        assert bool(status.attempt.short_time) == (len(training) < least or 0 not in training)
    entries = [*(job.status.history or ()), *(job.status.departures or ())]
    assert (job.status.failures or 0) == sum(each.outcome == "Failed" for each in entries)
