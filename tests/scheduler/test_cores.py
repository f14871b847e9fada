import pytest

from paceline_scheduler.learning.reports import RunReport, learn
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.records import Booking, Footprint
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement import cores
from paceline_scheduler.placement.search import place
from tests.scheduler.build import gang_of, ledger_of


def pod(request, threads=0, limit=0):
    return Footprint({"cpu": request} if request else {}, threads=threads, cpu_limit=limit)


@pytest.mark.parametrize(
    ("node", "busy", "others", "own", "expected"),
    [
        (0.8, 0.8, [pod(100), pod(20)], pod(100, 1), 0.4),
        (0.8, 0.8, [pod(700)], pod(100, 1), 0.1),
        (1, 1, [pod(0)], pod(998, 1), 0.998),
        (4, 0.5, [pod(8000)], pod(100, 4), 3.5),
        (4, 0, [pod(3000, 4)], pod(1000, 4), 1),
        (4, 0, [], pod(100, 1, limit=0.25), 0.25),
    ],
)
def test_cores_are_divided_by_request_and_capped_by_the_limit(node, busy, others, own, expected):
    ledger = ledger_of({"a": {"cores": node, "busy_cores": busy}})
    ledger.book(Booking("a", each) for each in others)
    assert cores.granted(ledger.hosts["a"], own, 1) == pytest.approx(expected)


def test_a_node_that_a_run_found_slow_is_left_for_a_while():
    ledger = ledger_of({"a": {"cores": 1}, "b": {"cores": 1}, "c": {"cores": 0.9}})
    report = RunReport(step_seconds=1, global_batch=10, gradient_bytes=0, speeds={0: 10, 1: 4})
    store = WorkloadStore()
    store.remember("n", "w", learn(ledger, gang_of(gpus=0), ["a", "b"], report), 0)

    def chosen(now):
        known = store.recall("n", "w", Workload(), now)
        return sorted(place(ledger, gang_of(gpus=0, apart=True, workload=known)).nodes)

    assert (chosen(60), chosen(3600)) == (["a", "c"], ["a", "b"])
    assert "slowed" not in store.dump()
