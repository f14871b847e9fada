import math
from html.parser import HTMLParser

import pytest
from rich.console import Console

from paceline_cli import explain, page, views
from paceline_cli.readings import Node
from paceline_core.measurements import RankMeasurement
from paceline_scheduler.model.accelerators.record import Accelerator
from tests.support import training_job

NODES = [Node("a", link=1.25e9), Node("b", link=1.25e8)]


def findings(times, nodes=NODES, **limits):
    job = training_job(trainer={"resources": {"limits": limits}})
    job["status"] = {"attempt": {"workers": [{"node": "a"}, {"node": "b"}]}}
    ranks = [RankMeasurement(n, "ab"[n], None, None, *parts) for n, parts in enumerate(times)]
    return {each.topic: each.text for each in explain.from_readings(job, ranks, nodes)}


@pytest.mark.parametrize(
    ("times", "limit"),
    [
        ([(0.3, 0.1, 0.6), (0.9, 0.1, 0)], "rank 1 on b"),
        ([(0.4, 0.6, 0)] * 2, "narrowest link is b's, at 1 Gbit/s"),
        ([(0.9, 0.05, 0.05)] * 2, "compute, which takes 90%"),
        ([(0.1, 0, 0, 0.9)], "Rank 0 on a waits for data 90%"),
        ([(0.2, 0, 0.8, 0), (0.2, 0, 0, 0.8)], "Rank 1 on b waits for data 80%"),
        ([(0.1, 0, 0.6, 0.3), (1, 0, 0, 0)], "rank 1 on b. Ranks wait"),
        ([], "unknown"),
    ],
)
def test_the_limit_is_named(times, limit):
    found = findings(times)
    assert limit in found.pop("Limit") and not found


def test_gpus_and_rdma_that_lie_idle_are_named():
    nodes = [Node(name, rdma=1e10, accelerators=(Accelerator(count=8),)) for name in "ab"]
    times = [(1, 0, 0)] * 2
    assert "asks for none" in findings(times, nodes)["Unused GPUs"]
    idle = findings(times, nodes, **{"nvidia.com/gpu": 8})
    assert "16 GPUs and has 2 ranks" in idle["Unused GPUs"] and "TCP" in idle["Unused RDMA"]
    assert findings(times, nodes, **{"nvidia.com/gpu": 1, "rdma/hca": 1}).keys() == {"Limit"}


def test_a_slowed_gpu_is_named_with_its_node():
    nodes = [Node(n, accelerators=(Accelerator(health=h),)) for n, h in (("a", 0.5), ("b", 1))]
    assert findings([(1, 0, 0)] * 2, nodes, **{"nvidia.com/gpu": 1})["Slowed GPU"].endswith("on a")


def test_a_users_text_stays_text_on_a_page_and_a_terminal():
    text, tags = '</dd><script>"[/bold]', []
    series = {text: [(0, 1), (1, math.nan), (2, -1)]}
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page.render(text, [explain.Finding(text, text)], {text: series, "empty": {}}))
    assert "script" not in tags and tags.count("polyline") == 1
    console = Console(width=200, record=True)
    console.print(views.nodes([Node("a", accelerators=(Accelerator(model=text),))]))
    assert text in console.export_text()
    console.print(views.nodes([Node("a", suspicion={"message": text, "until": "noon"})]))
    assert f"a is under suspicion until noon: {text}" in console.export_text()


def test_past_attempts_are_told_with_the_step_that_the_job_went_back_to():
    entry = {"number": 2, "outcome": "Failed", "reason": "WorkerFailed", "endTime": "noon"}
    entry |= {"nodes": ["a", "b"], "savedStep": 9, "stepsLost": 1, "message": "code 3:\nTraceback"}
    (found,) = explain.from_status({"status": {"state": "Running", "history": [entry]}})
    assert found == explain.Finding(
        "Attempt 2", "WorkerFailed at noon on a, b, back to step 9 with 1 lost; code 3"
    )
