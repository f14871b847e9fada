"""Failures that point at a node, for one job and for everyone."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_core.api import suspects
from paceline_core.api.suspects import Accusation, Suspects
from paceline_core.contract.worker import Outcome, Summary
from paceline_operator.verdicts import bad_nodes, suspicion
from tests.operator.world import World

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
NODES, NOW = set("abcdefgh"), 1_000_100


def run_on(world, nodes, **fields):
    for pod, node in zip(world.gang, nodes, strict=True):
        world.change(pod, **{"node": node, "world_size": len(nodes), "started": True} | fields)
    world.settle()


def crash(world, nodes, worker=0, message=""):
    run_on(world, nodes)
    world.exit(worker, 1, message)
    world.restart()
    return world.status.history[-1].reason


def shunned(world):
    notes = bad_nodes.annotations(world.status)
    return [
        "".join(
            entry[0] for entry in notes.get(f"paceline.dev/{kind}-nodes", " ").split(",")
        ).strip()
        for kind in ("barred", "avoided")
    ]


@pytest.mark.parametrize(
    ("message", "is_node"),
    [
        (ECC, True),
        ("torch.AcceleratorError: CUDA error: uncorrectable NVLink error detected", True),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=1", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("nvidia-container-cli: device error: GPU-1: unknown device", True),
        ("NVRM: Xid (PCI:0000:3b:00): 31, MMU fault", False),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: device-side assert triggered", False),
        ("| GPU  Name | Volatile Uncorr. ECC |\nKeyError: 3", False),
    ],
)
def test_a_device_error_bars_the_node_for_free_and_any_other_crash_avoids_it(message, is_node):
    world = World(runPolicy={"backoffLimit": 1, "finalExitCodes": [1] if is_node else []})
    crash(world, "ab", 1, message)
    assert (world.status.attempt.number, world.status.failures) == (1, None if is_node else 1)
    assert shunned(world) == ["b" if is_node else "", "b"]


def test_a_kubelet_that_rejects_pods_is_left_and_never_spends_a_retry():
    world, waits = World(workers=1, runPolicy={"backoffLimit": 0}), []
    for _ in range(4):
        run_on(world, "a", started=False, stopped=True, rejection="UnexpectedAdmissionError: no")
        waits.append(world.restart())
    assert waits == [5, 10, 20, 40] and shunned(world) == ["a", "a"]


def test_a_sandbox_that_only_one_node_cannot_make_is_that_nodes_fault():
    world = World(runPolicy={"backoffLimit": 0})
    run_on(world, "ab", started=False, obstacle=("FailedCreatePodSandBox", "no address"))
    world.change(world.gang[0], started=True, obstacle=None)
    world.restart()
    assert world.status.failures is None and shunned(world) == ["b", "b"]


@pytest.mark.parametrize(
    ("nodes", "worker", "reason"),
    [("ba", 1, "NodeFailed"), ("ba", 0, "WorkerFailed"), ("ab", 0, "WorkerFailed")],
    ids=["it follows the node", "it follows the rank", "it could be either"],
)
def test_a_second_crash_tells_the_node_from_the_rank(nodes, worker, reason):
    world = World()
    crash(world, "ab", 0)
    assert crash(world, nodes, worker) == reason


@given(st.lists(st.permutations("abcde"), min_size=9, max_size=9), st.sampled_from(["", ECC]))
def test_a_script_that_fails_everywhere_ends_and_accuses_no_node(placements, message):
    world = World(runPolicy={"backoffLimit": 1})
    for order in placements:
        barred = shunned(world)[0]
        nodes = sorted(order, key=barred.__contains__)[:2]
        if not world.status.completion_time:
            crash(world, nodes, nodes.index(min(nodes)), message)
    assert world.status.state == "Failed" and suspicion.accusations(world.job) == {}


def test_a_plain_crash_accuses_the_node_once_the_job_gets_on_elsewhere():
    world = World(workers=1)
    crash(world, "a")
    run_on(world, "b")
    assert suspicion.accusations(world.job) == {}
    world.exit(0, 0, summary=Summary(outcome=Outcome.INTERRUPTED, step=5, saved_step=5))
    assert suspicion.accusations(world.job).keys() == {"a"}
    assert shunned(world) == ["", ""]


def heard(*jobs, node="a", time=NOW, **fields):
    """Each job is `namespace/name`."""
    return {
        job: {node: Accusation(namespace=job[0], job=job[2:], uid=job, time=time, **fields)}
        for job in jobs
    }


def review(stored=None, jobs=None, faults=None, after=0):
    """Through its stored form."""
    new = suspicion.review(stored or Suspects(), jobs or {}, faults or {}, NODES, NOW + after)
    return suspects.read(new.written_into(None))


def test_one_namespace_is_never_enough_and_two_are_for_a_time():
    stored = review(jobs=heard(*(f"x/{number}" for number in range(50))))
    assert not stored.at(NOW)
    stored = review(stored, heard("y/1", time=NOW - 1))
    assert "y/1" in stored.at(NOW)["a"].message
    assert not stored.at(NOW + suspicion.SECONDS)
    assert review(stored, after=suspicion.SECONDS) == Suspects()


def test_a_kubelet_that_refuses_devices_needs_two_jobs_but_not_two_namespaces():
    world = World(workers=1)
    run_on(world, "a", started=False, rejection="UnexpectedAdmissionError: no healthy devices")
    jobs = {uid: suspicion.accusations(replace(world.job, uid=uid)) for uid in "12"}
    assert not review(jobs={"1": jobs["1"]}).at(NOW)
    assert review(jobs=jobs).at(NOW).keys() == {"a"}


def test_a_job_can_take_its_accusation_back():
    assert not review(review(jobs=heard("x/1", "y/1")), {"y/1": {}}).at(NOW)


def test_jobs_cannot_close_more_than_a_quarter_of_the_cluster():
    stored = Suspects()
    for node in "hgfedcba":
        stored = review(stored, heard(f"x/{node}", f"y/{node}", node=node))
    assert stored.at(NOW).keys() == {"g", "h"}


def test_an_agents_evidence_lasts_until_the_device_is_reset_and_outlasts_silence():
    stored = review(faults={"a": 2, "b": 0, "no such node": 1})
    assert {name: each.evidence for name, each in stored.at(NOW).items()} == {"a": "agent"}
    assert review(stored, after=60) == stored
    assert not review(stored, faults={"a": 0}).at(NOW)
    later = suspicion.SECONDS
    assert not review(stored, faults={"a": 2}, after=later).at(NOW + later)


def test_only_new_evidence_undoes_clearing():
    jobs, faults = heard("x/1", "y/1"), {"a": 2}
    stored = review(jobs=jobs, faults=faults).cleared("a", NOW)
    assert not review(stored, jobs, faults, after=9).at(NOW + 9)
    assert review(stored, jobs, {"a": 3}, after=9).at(NOW + 9)
    assert review(stored, heard("x/2", "y/2", time=NOW + 9), faults, after=9).at(NOW + 9)


def test_a_version_1_store_still_opens_and_a_damaged_one_is_empty():
    text = Path(__file__).with_name("suspects.v1.json").read_text()
    stored = suspects.read({"data": {"suspects.v1.json": text}})
    assert {name: each.evidence for name, each in stored.at(NOW).items()} == {"a": "jobs"}
    assert review(stored) == stored
    assert suspects.read({"data": {suspects.KEY: text[:-9]}}) == Suspects()
