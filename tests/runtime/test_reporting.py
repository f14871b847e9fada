"""The metrics that a pod serves, and the summary that it leaves."""

import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import paceline
from paceline.reporting.metrics import ProgressCollector
from paceline.reporting.process import current
from paceline.reporting.progress import Progress
from paceline.reporting.summary import SummaryFile, summarise
from paceline_core.contract import env, worker
from paceline_core.contract.worker import Outcome, Summary, parse_summary
from tests.runtime.ranks import run
from tests.runtime.scripts import Points, mlp
from tests.support import free_port, promtool


def scrape():
    url = f"http://127.0.0.1:{os.environ[env.METRICS_PORT]}/metrics"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=30
    ) as reply:
        return reply.read().decode()


def series(text):
    return {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def train_and_scrape(folder):
    rank = paceline.init().rank
    torch.manual_seed(0)
    model, loader = paceline.prepare(mlp(), DataLoader(Points(), 25), balance=False)
    paceline.checkpoint(loader, {}, directory=folder)
    for _ in loader.epochs(3):
        for x, y, _ in loader:
            time.sleep(0.05 if rank == 3 else 0)
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            paceline.report(loss=loss)
    return scrape(), F.cross_entropy(model(Points().x[25:]), Points().y[25:]).item()


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    """Two pods of two processes."""
    ports = free_port(), free_port()
    folder = tmp_path_factory.mktemp("saves")
    ranks = run(
        4, train_and_scrape, folder, per_pod=2, env=lambda n: {env.METRICS_PORT: ports[n // 2]}
    )
    return ranks[0].value, ranks[2].value


def test_each_pod_serves_its_own_ranks(pods):
    for (text, _), shares in zip(pods, ({"0": 7, "1": 6}, {"2": 6, "3": 6}), strict=True):
        found = series(text)
        assert {key[1] for key in found if key[0].startswith("paceline_worker")} == set(shares)
        for rank, share in shares.items():
            assert found[worker.INFO, rank, "cpu"] == 1
            assert found[worker.SHARE, rank] == share / 25
            assert found[worker.SAMPLES, rank] == share * 6
            assert found[worker.SPEED, rank] > 0
            assert found[worker.TIME, rank, "communication"] > 0


def test_waiting_for_a_slow_rank_is_not_counted_as_compute(pods):
    found = series(pods[0][0]) | series(pods[1][0])
    assert found[worker.TIME, "3", "compute"] >= 6 * 0.05
    assert found[worker.TIME, "0", "waiting"] > found[worker.TIME, "3", "waiting"]


def test_only_the_first_pod_serves_the_job_and_its_loss_is_the_whole_batchs(pods):
    (text, loss), (other, _) = pods
    job = {key[0]: value for key, value in series(text).items() if len(key) == 1}
    assert job.pop(worker.STEP_SECONDS) > 0 and job.pop(worker.LAST_STEP_TIME) > 1e9
    assert job == {
        worker.STEP: 6,
        worker.TOTAL_STEPS: 6,
        worker.SAVED_STEP: 6,
        worker.LOSS: pytest.approx(loss),
        worker.GLOBAL_BATCH: 25,
        worker.GRADIENT_BYTES: 83 * 8,
        worker.BALANCED: 0,
    }
    assert "paceline_job" not in other


def test_promtool_accepts_the_metrics(pods):
    check = subprocess.run(
        [promtool(), "check", "metrics"],
        input=pods[0][0],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (check.returncode, check.stderr) == (0, "")


class SlowFiles(Points):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


class SlowStream(IterableDataset):
    def __iter__(self):
        files = SlowFiles()
        return (files[index] for index in range(50))


def starve():
    paceline.init()
    seconds = []
    for data in (SlowFiles(), SlowStream()):
        model, loader = paceline.prepare(mlp(), DataLoader(data, 5))
        for x, y, _ in loader:
            F.cross_entropy(model(x), y).backward()
        found = series(scrape())
        seconds.append([found[worker.TIME, "0", phase] for phase in ("loading", "compute")])
    return seconds


def test_waiting_for_data_is_not_counted_as_compute():
    for loading, compute in run(1, starve, env={env.METRICS_PORT: free_port()})[0].value:
        assert loading >= 45 * 0.01 and compute < loading


def report_metrics():
    paceline.report(metrics={"f1": 0.5, "x" * 41: 1, "text": "high", "many": torch.ones(2)})
    paceline.report(metrics={"f1": torch.tensor(0.75), **{f"m{n}": n for n in range(20)}})
    return series(scrape()), summarise(current(), Outcome.FINISHED).encode()


def test_metrics_reach_the_scrape_and_the_summary_and_a_bad_one_stops_nothing():
    found, summary = run(1, report_metrics, env={env.METRICS_PORT: free_port()})[0].value
    served = {
        min(set(key) - {worker.METRIC}): v for key, v in found.items() if worker.METRIC in key
    }
    assert served == {"f1": 0.75, **{f"m{n}": n for n in range(15)}}
    assert parse_summary(summary).metrics == served


def report_only():
    paceline.report(step=4, total_steps=9, resumed_step=4, gradient_bytes=64)
    paceline.report(step=6, loss=torch.tensor([0.5]), saved_step=5)
    for error, mistake in [
        ("step must be a whole", {"step": 1.5}),
        ("must not be negative", {"saved_step": -1}),
        ("one number", {"loss": torch.ones(2)}),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            paceline.report(**mistake)
    return series(scrape())


def test_one_call_reports_a_script_that_does_not_use_prepare():
    found = run(1, report_only, env={env.METRICS_PORT: free_port()})[0].value
    names = worker.STEP, worker.TOTAL_STEPS, worker.LOSS, worker.SAVED_STEP, worker.RESUMED_STEP
    assert [found[name,] for name in names] == [6, 9, 0.5, 5, 4]
    assert (worker.STEP_SECONDS,) in found and (worker.SHARE, "0") not in found


def test_a_port_in_use_does_not_stop_training():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [rank] = run(1, paceline.report, step=1, env={env.METRICS_PORT: taken.getsockname()[1]})
    assert rank.logged("without metrics")


ENDINGS = {
    "pass": Outcome.FINISHED,
    "sys.exit(0)": Outcome.FINISHED,
    "with contextlib.suppress(SystemExit): sys.exit(3)": Outcome.FINISHED,
    "raise ValueError('bad row 7')": Outcome.FAILED,
    "raise torch.OutOfMemoryError('CUDA out of memory')": Outcome.FAILED,
    "sys.exit(3)": Outcome.FINISHED,
    "os.kill(os.getpid(), 9)": None,
}

# One interpreter imports torch, then forks a child for each way to end.
FORKING_SCRIPT = """
import contextlib, os, sys, torch, torch.distributed, numpy, prometheus_client
for name, ending in zip(sys.argv[1::2], sys.argv[2::2]):
    if os.fork() == 0:
        os.environ["PACELINE_TERMINATION_LOG"] = name
        import paceline
        paceline.report(step=7)
        exec(ending)
        break
else:
    for _ in sys.argv[1::2]:
        os.wait()
"""


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    files = {ending: folder / str(number) for number, ending in enumerate(ENDINGS)}
    for file in files.values():
        file.touch()
    arguments = [str(part) for ending, file in files.items() for part in (file, ending)]
    subprocess.run([sys.executable, "-c", FORKING_SCRIPT, *arguments], timeout=120, check=True)
    return {ending: file.read_text() for ending, file in files.items()}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_summary_says_what_happened_or_stays_empty(messages, ending):
    if ENDINGS[ending] is None:
        assert messages[ending] == ""
        return
    summary = parse_summary(messages[ending])
    assert (summary.outcome, summary.step) == (ENDINGS[ending], 7)
    assert summary.out_of_memory == ("Memory" in ending)
    if "ValueError" in ending:
        assert summary.error.endswith("ValueError: bad row 7")


def test_a_model_that_is_refused_leaves_the_sizes_that_it_needs():
    progress = Progress(rank=0, world_size=2, local_rank=0, devices={0: "cpu"})
    error = MemoryError("the model does not fit: 3 GiB of memory is missing")
    assert not summarise(progress, Outcome.FAILED, error).out_of_memory
    progress.sharded_bytes, progress.unit_bytes = 9 << 30, 1 << 20
    summary = parse_summary(summarise(progress, Outcome.FAILED, error).encode())
    assert (summary.sharded_bytes, summary.unit_bytes) == (9 << 30, 1 << 20)
    assert summary.out_of_memory and summary.gradient_bytes is None
    gauges = {each.name: each.samples[0].value for each in ProgressCollector(progress).collect()}
    assert gauges[worker.UNIT_BYTES] == 1 << 20


FINISHED = Summary(outcome=Outcome.FINISHED)
CAUSE = Summary(outcome=Outcome.FAILED, rank=1, error="ValueError")
ECHO = Summary(outcome=Outcome.FAILED, lost_peer=True)


@pytest.mark.parametrize(
    ("writes", "kept"),
    [
        ([ECHO, CAUSE], CAUSE),
        ([CAUSE, ECHO, FINISHED, Summary(outcome=Outcome.FAILED, rank=2)], CAUSE),
        ([FINISHED, CAUSE], CAUSE),
    ],
)
def test_a_pods_processes_keep_the_first_real_failure(tmp_path, writes, kept):
    file = SummaryFile(tmp_path / "message")
    for summary in writes:
        file.write(summary)
    assert parse_summary((tmp_path / "message").read_text()) == kept


def test_a_later_command_that_ends_well_replaces_an_earlier_ones_failure(tmp_path):
    for summary in (CAUSE, FINISHED):
        SummaryFile(tmp_path / "message").write(summary)
    assert parse_summary((tmp_path / "message").read_text()) == FINISHED
