"""What any job has: checkpoints, metrics and an example."""

import contextlib
import io
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import paceline
from paceline import graph
from paceline_core.contract import env, worker
from paceline_core.contract import graph as names
from tests.graph.scripts import build, generated, loss_of, same
from tests.runtime.ranks import launch, run
from tests.runtime.test_reporting import scrape, series
from tests.support import free_port

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "dynamic-graph"


def train(folder=None, *, stop_at=None):
    torch.manual_seed(0)
    groups = graph.groups(generated(), window=3)
    loader = DataLoader(groups, 3, shuffle=True, generator=torch.Generator().manual_seed(1))
    model, loader = graph.prepare(build("tgcn", groups), loader, regroup_steps=3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    paceline.checkpoint(loader, {"optimizer": optimizer}, directory=folder)
    for _ in loader.epochs(3):
        for batch in loader:
            optimizer.zero_grad()
            loss = batch.backward(loss_of)
            optimizer.step()
            if loader.step == stop_at and paceline.init().rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
    served = env.METRICS_PORT in os.environ and series(scrape())
    return dict(model.state_dict()), float(loss), served


def test_a_stopped_job_resumes_at_another_size_as_if_it_had_not(tmp_path):
    stopped = launch(2, train, tmp_path, stop_at=5)
    assert [rank.exit_code for rank in stopped] == [worker.INTERRUPTED_EXIT_CODE] * 2
    resumed = run(3, train, tmp_path)[0]
    assert resumed.logged("step 6, batch 2 of epoch 1")
    same(resumed.value[0], run(1, train)[0].value[0])


def test_a_pod_serves_the_usual_metrics_and_the_graphs():
    ranks = run(2, train, per_pod=2, env={env.METRICS_PORT: free_port()})
    _, loss, served = ranks[0].value

    def both(name):
        return [served[name, rank] for rank in "01"]

    assert (served[worker.STEP,], served[worker.TOTAL_STEPS,]) == (12, 12)
    assert (served[worker.GLOBAL_BATCH,], served[worker.BALANCED,]) == (3, 1)
    assert served[worker.LOSS,] == pytest.approx(loss)
    assert (sum(both(worker.SAMPLES)), sum(both(worker.SHARE))) == (33, pytest.approx(1))
    assert set(both(names.LANES)) <= {1, 2}
    for name in (worker.SPEED, names.CACHE_BYTES, names.OPERATORS, names.REUSED):
        assert sum(both(name)) > 0


def test_the_graphs_metrics_are_the_documented_ones():
    documented = re.findall(r"`(paceline_graph\w+)", (ROOT / "docs/graphs.md").read_text())
    assert set(documented) == {value for name, value in vars(names).items() if name.isupper()}


def example(*arguments):
    sys.argv = ["train.py", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")
    found = re.findall(r"test (?:link )?(\w+): (\S+) \(.*: (\S+)\)", output.getvalue())
    return {name: (float(ours), float(baseline)) for name, ours, baseline in found}


def test_the_example_beats_its_baselines_on_the_generated_graph():
    scores = run(2, example, "--epochs", 6)[0].value
    assert scores["MAE"][0] < scores["MAE"][1]
    assert scores["AUC"][0] > max(scores["AUC"][1], 0.7)


def test_the_example_takes_an_edge_list_with_gaps(tmp_path):
    days = (day for day in range(1, 20) if day not in (5, 6))
    rows = (f"n{n},n{(n + 1 + day % 2) % 9},2024-03-{day:02}" for day in days for n in range(9))
    (tmp_path / "edges.csv").write_text("\n".join(["from,to,date", *rows]))
    arguments = "--data", tmp_path / "edges.csv", "--period", "1d", "--model", "gat-lstm"
    scores = run(1, example, *arguments, "--epochs", 2)[0].value
    assert scores["MAE"][1] == 0  # Each node hears from one other every day.
    assert 0 < scores["MAE"][0] < 1
    assert 0 <= scores["AUC"][0] <= 1


def test_the_example_trains_on_signed_ratings(tmp_path):
    rows = (f"{n % 7},{7 + n % 5},{(1, -10, 5)[n % 3]},{1300000000 + 8640 * n}" for n in range(150))
    (tmp_path / "trust.csv").write_text("\n".join(rows))
    arguments = "--data", tmp_path / "trust.csv", "--period", "1d", "--epochs", 2
    assert 0 < run(1, example, *arguments)[0].value["MAE"][0] < 2
