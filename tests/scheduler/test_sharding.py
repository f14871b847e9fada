"""A workload that is sharded pays for its gathers, and is not shrunk until it cannot fit."""

import pytest

from paceline_scheduler.learning.reports import RunReport, learn
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.search import place
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Start
from paceline_scheduler.queue.ordering import Policy
from tests.scheduler.build import GIGABIT, LAB, gang_of, ledger_of, snapshot_of

GIB = 2**30


def learned(known=None, **report):
    gang = gang_of(gpus=0, workload=known or Workload())
    store = WorkloadStore()
    store.remember("team", "w", learn(ledger_of(LAB), gang, [], RunReport(**report)), 0)
    (again := WorkloadStore()).load(store.dump())
    return again.recall("team", "w", Workload(), 0)


def exchange(workload):
    nodes = {name: LAB[name] for name in ("fast", "medium")}
    return place(
        ledger_of(nodes), gang_of(gpus=0, apart=True, workload=workload)
    ).prediction.exchange


def test_gathers_are_priced_also_for_parameters_that_are_frozen():
    replicated = exchange(learned(gradient_bytes=GIGABIT))
    sharded = learned(gradient_bytes=GIGABIT, gathered_bytes=2 * GIGABIT, sharded_bytes=GIB)
    adapter = learned(gradient_bytes=0, gathered_bytes=2 * GIGABIT)
    assert exchange(sharded) == pytest.approx(1.5 * replicated, rel=0.01)
    assert exchange(adapter) == pytest.approx(replicated, rel=0.01)
    assert sharded.sharded_bytes == learned(sharded, step=1).sharded_bytes == GIB
    assert learned(sharded, gradient_bytes=GIGABIT) == learned(gradient_bytes=GIGABIT)


@pytest.mark.parametrize(
    ("state", "free", "started"), [(0, 2, 2), (16, 2, 2), (30, 3, None), (30, 4, 4), (999, 8, 8)]
)
def test_an_elastic_gang_waits_rather_than_start_where_its_state_cannot_fit(state, free, started):
    workload = Workload({"V100": 10.0}, gradient_bytes=0, sharded_bytes=state * GIB)
    gang = gang_of(size=8, min_size=1, workload=workload)
    other = [gang_of("other", on=["node"] * (8 - free))] if free < 8 else []
    snapshot = snapshot_of({"node": {"gpus": 8, "gpu_memory": 16 * GIB}}, [gang, *other])
    (decision,) = Cycle(snapshot, Policy()).decide()
    assert (len(decision.placement.nodes) if isinstance(decision, Start) else None) == started
