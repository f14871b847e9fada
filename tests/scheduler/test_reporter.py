"""From what workers report to what `paceline queue` and the metrics say."""

import asyncio
import time

import pytest
from prometheus_client import REGISTRY

from paceline_cli import queue
from paceline_core.api import queue_listing
from paceline_core.contract import control
from paceline_core.measurements import WorkerMeasurement
from paceline_scheduler.cluster.reporter import Reporter
from tests.scheduler.cluster import Cluster


def findings_with_an_hour_left(namespace):
    cluster = Cluster()
    cluster.node("a")
    cluster.gang("runs", 1, on="a", namespace=namespace)
    cluster.gang("waits", 1, namespace=namespace)
    cluster.state.measurements.workers[namespace, "runs-0"] = WorkerMeasurement(
        step=100, total_steps=1900, step_seconds=2, gradient_bytes=0, computing=0.75
    )
    cluster.cycle()
    return asyncio.run(cluster.reporter._latest.get())


def test_a_waiting_job_is_told_when_the_one_before_it_ends_and_not_again_for_a_drift():
    findings, reporter, now = findings_with_an_hour_left("told"), Reporter(None), time.time()
    text = reporter._changes(findings, now).listings["told"]
    (gang,) = queue_listing.read({"data": {queue_listing.KEY: text}})
    (row,) = queue.rows([queue.Waiting("told", **gang.model_dump())], now - 30)
    assert (row["PLACE"], row["NAME"], row["STARTS"]) == ("1", "waits", "in about 60m")
    assert reporter._changes(findings, now + 60).listings["told"] == text


def test_a_new_series_is_scraped_at_zero_and_then_has_every_second():
    findings, reporter = findings_with_an_hour_left("metered"), Reporter(None, scrape_seconds=10)
    labels, seen = {"team": "", "namespace": "metered", "model": "Tesla T4"}, []
    for now in (1000, 1010, 1020, 1030):
        reporter._changes(findings, now)
        seen.append(REGISTRY.get_sample_value(control.TEAM_HELD, labels))
    assert seen == [0, 0, 20, 30]
    assert REGISTRY.get_sample_value(control.TEAM_COMPUTING, labels) == pytest.approx(22.5)
