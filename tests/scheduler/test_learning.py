import math
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_core.measurements import NodeMeasurement
from paceline_scheduler.learning import store
from paceline_scheduler.learning.reports import RunReport, learn
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.records import Node
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.profiles import survey
from paceline_scheduler.placement.search import place
from tests.scheduler.build import GIGABIT, LAB, gang_of, ledger_of


def predicted(workload, *names):
    gang = gang_of(gpus=0, apart=True, workload=workload)
    return place(ledger_of({name: LAB[name] for name in names}), gang).prediction.step


def test_one_run_predicts_other_nodes():
    # 0.6 core-seconds a batch of 120, and an exchange that takes twice what the wire needs.
    report = RunReport(
        step_seconds=0.5 + 0.2,
        global_batch=120,
        gradient_bytes=GIGABIT / 10,
        balanced=True,
        speeds={0: 160, 1: 80},
    )
    known = learn(ledger_of(LAB), gang_of(gpus=0), ["fast", "medium"], report)
    assert known.seconds == {"cpu": pytest.approx(0.6)}
    assert predicted(known, "fast", "medium") == pytest.approx(0.7)
    assert predicted(known, "fast", "slow") == pytest.approx(0.6 + 0.2)


def balanced_run(exposed, gradient_bytes):
    """0.5 s of compute on fast and medium, or on medium and far."""
    speeds = {0: 160, 1: 80}
    fields = {"global_batch": 120, "balanced": True, "speeds": speeds}
    return RunReport(step_seconds=0.5 + exposed, gradient_bytes=gradient_bytes, **fields)


@given(st.floats(0, 0.5), st.floats(0.01, 0.3))
def test_what_backward_hid_on_a_fast_link_shows_on_a_slow_one(exposed, wire_seconds):
    report = balanced_run(exposed, GIGABIT * wire_seconds)
    known = learn(ledger_of(LAB), gang_of(gpus=0), ["fast", "medium"], report)
    assert predicted(known, "medium", "far") > 10 * wire_seconds


@given(st.floats(0.5, 4))
def test_a_job_that_sends_less_than_its_gradients_is_believed(exposed):
    """As with accumulation: the whole gradients would take 5 s a step."""
    report = balanced_run(exposed, GIGABIT / 2)
    known = learn(ledger_of(LAB), gang_of(gpus=0), ["medium", "far"], report)
    assert predicted(known, "medium", "far") == pytest.approx(0.5 + exposed, rel=0.01)


def test_a_script_that_reports_only_its_steps_is_learned_too():
    report = RunReport(step_seconds=1.0, gradient_bytes=0)
    known = learn(ledger_of(LAB), gang_of(gpus=0), ["fast", "medium"], report)
    assert predicted(known, "fast", "slow") == pytest.approx(2.0, rel=0.01)


figures = st.none() | st.floats(0, 2**63) | st.sampled_from([5e-324, 1e-300])


@given(figures, figures, figures, figures, st.booleans())
def test_no_report_however_wild_breaks_a_prediction(step, batch, size, speed, balanced):
    speeds = {0: speed, 1: speed} if speed else {}
    report = RunReport(
        step_seconds=step, global_batch=batch, gradient_bytes=size, balanced=balanced, speeds=speeds
    )
    kept = WorkloadStore()
    kept.remember("n", "w", learn(ledger_of(LAB), gang_of(gpus=0), ["fast", "far"], report), 0)
    assert 0 < predicted(kept.recall("n", "w", Workload(), 0), "fast", "slow") < math.inf


KNOWN = Workload(
    {"cpu": 0.6, "Tesla T4": 0.02},
    gradient_bytes=1e7,
    exchange_factor=1.5,
    balanced=True,
    total_steps=500,
    resumes=True,
    too_small=frozenset({"Tesla K80"}),
)


def test_the_first_stored_format_still_opens():
    kept = WorkloadStore()
    kept.load((Path(__file__).parent / "workloads.v1.json").read_text())
    assert kept.recall("team", "model", Workload(), 1_800_000_000) == KNOWN


def test_what_is_stored_comes_back_in_its_own_namespace_only():
    kept, again = WorkloadStore(), WorkloadStore()
    kept.remember("team", "model", KNOWN, 0)
    again.load(kept.dump())
    assert again.recall("team", "model", Workload(), 0) == KNOWN
    assert again.recall("other", "model", Workload(), 0) == Workload()
    assert not again.recall("team", "model", Workload(), 8 * 86400).too_small


def test_a_flood_is_bounded_and_crowds_out_nobody_else():
    kept = WorkloadStore()
    kept.remember("team", "model", KNOWN, 0)
    for namespace in range(40):
        for name in range(store.PER_NAMESPACE + 5):
            kept.remember(f"n{namespace}", f"{name:063}", KNOWN, 1)
    assert len(kept.dump()) < 1 << 20
    assert kept.recall("team", "model", Workload(), 0) == KNOWN


def test_a_speed_that_only_wanders_is_not_written_again():
    kept = WorkloadStore()
    kept.remember("n", "w", KNOWN, 0)
    kept.dump()
    kept.remember("n", "w", replace(KNOWN, seconds={"cpu": 0.62, "Tesla T4": 0.02}), 99)
    assert not kept.dirty


@pytest.mark.parametrize(
    "text", ["", "[]", '{"n": 1}', '{"n": {"w": {"used": 1, "seconds": {"cpu": 0}}}}']
)
def test_damaged_storage_is_passed_over(text):
    kept = WorkloadStore()
    kept.load(text)
    assert kept.recall("n", "w", Workload(), 0) == Workload()


def test_stale_and_missing_measurements_lower_a_node_and_own_load_does_not():
    nodes = [Node(name, {"cpu": 8000}) for name in ("fresh", "stale", "missing")]
    seen = NodeMeasurement(
        at=1000, core_flops=1e10, usable_cores=8, busy_cores=3, bandwidth_from={"stale": GIGABIT}
    )
    profiles = survey(nodes, {"fresh": seen, "stale": replace(seen, at=0)}, {"fresh": 2}).profiles
    fresh, stale, missing = profiles.values()
    assert fresh.core_speed > stale.core_speed >= missing.core_speed > 0
    assert fresh.link > stale.link >= missing.link > 0
    assert (fresh.busy_cores, fresh.measured, stale.measured) == (1, True, False)
