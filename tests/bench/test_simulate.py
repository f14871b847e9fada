"""The simulator, on made-up throughputs."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest

from bench import traces
from bench.simulate import sia
from bench.simulate.engine import Cluster, Job
from bench.simulate.gavel import InputError, TraceJob
from bench.simulate.packing import Packer
from bench.simulate.planned import SAVE_SECONDS
from bench.simulate.run import POLICIES, simulate
from lab.paths import ROOT

GPUS = {"v100": 4, "k80": 4}


@pytest.fixture
def table(tmp_path):
    def entries(speed, big):
        speeds = {"small": speed, "big": big}
        return {str((m, n)): {"null": s * n} for m, s in speeds.items() for n in (1, 2, 4)}

    tables = {"v100": entries(10, 2), "v100_unconsolidated": entries(8, 2), "k80": entries(2, 0)}
    (tmp_path / "table.json").write_text(json.dumps(tables))
    return tmp_path / "table.json"


def trace(folder, *jobs):
    rows = (
        f"{model}\tcommand\t-n\t1\t{steps}\t{arrival}\t{gpus}\n"
        for model, steps, arrival, gpus in jobs
    )
    (folder / "trace").write_text("".join(rows))
    return folder / "trace"


def test_a_short_job_overtakes_a_long_one_and_the_restart_is_paid(tmp_path, table):
    jobs = trace(tmp_path, ("big", 80_000, 0, 4), ("big", 800, 1000, 4))
    seconds = {
        p: simulate(jobs, table, {"v100": 4}, 4, p)["mean_jct_hours"] * 3600 for p in POLICIES
    }
    assert seconds["blind"] == seconds["flavors"] == pytest.approx((10_000 + 9_100) / 2)
    assert seconds["las"] == pytest.approx((10_160 + 100) / 2)
    assert seconds["paceline"] == pytest.approx((10_160 + 100) / 2 + SAVE_SECONDS)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(3))
def test_every_job_ends_and_none_beats_its_fastest_gpus(tmp_path, table, policy, seed):
    chance = random.Random(seed)
    jobs = [
        (
            chance.choice(["small", "big"]),
            10 ** chance.randint(2, 5),
            300 * i,
            chance.choice([1, 2, 4]),
        )
        for i in range(25)
    ]
    figures = simulate(trace(tmp_path, *jobs, ("small", 1, 0, 32)), table, GPUS, 2, policy)
    ideal = sum(steps / gpus / (10 if model == "small" else 2) for model, steps, _, gpus in jobs)
    assert (figures["jobs"], figures["jobs_left_out"]) == (25, 1)
    assert figures["mean_jct_hours"] * 3600 >= ideal / 25 and 0 < figures["utilisation"] <= 1


@pytest.mark.parametrize(
    "row", [("small", "many", 0, 1), ("small", 1, "nan", 1), ("small", 1, 0, "1\t2")]
)
def test_a_bad_row_is_named(tmp_path, table, row):
    with pytest.raises(InputError, match="line 2"):
        simulate(trace(tmp_path, ("small", 1, 0, 1), row), table, GPUS, 4, "blind")


def test_under_max_min_fairness_equal_jobs_take_turns_and_end_together(tmp_path, table):
    jobs = trace(tmp_path, *[("big", 8 * 36_000, 0, 4)] * 2)
    figures = simulate(jobs, table, {"v100": 4}, 4, "gavel")
    assert (figures["mean_jct_hours"], figures["p99_jct_hours"]) == pytest.approx((19.75, 20))


def test_the_command_prints_json(tmp_path, table):
    flags = ["--trace", trace(tmp_path, ("small", 36_000, 0, 1)), "--throughputs", table, "--json"]
    command = [sys.executable, "-m", "bench.simulate", "--gpus", "v100=4,k80=4", *flags]
    assert json.loads(subprocess.check_output(command, cwd=ROOT))[
        "mean_jct_hours"
    ] == pytest.approx(1)


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_pays_for_spanning_nodes(tmp_path, table, policy):
    jobs = trace(tmp_path, ("small", 32 * 3600, 0, 4))
    assert simulate(jobs, table, {"v100": 4}, 2, policy)["mean_jct_hours"] == pytest.approx(1)
    assert simulate(jobs, table, {"v100": 4}, 4, policy)["mean_jct_hours"] == pytest.approx(0.8)


def job_of(name, gpus):
    speeds = {"v100": 10 * gpus, "k80": 2 * gpus}
    return Job(TraceJob(0, 1000, gpus, speeds, speeds), name, 1000)


def test_a_mixed_gang_falls_short_of_its_summed_speed():
    job = job_of("mixed", 2)
    Cluster(GPUS, 4).start(job, ["v100-0", "k80-0"], balanced=True)
    assert 0.80 <= job.speed / 12 <= 0.87


def test_repacking_moves_only_the_job_that_keeps_a_larger_one_from_a_whole_node():
    cluster = Cluster({"v100": 8}, 4)
    alone, pair, large = job_of("alone", 1), job_of("pair", 2), job_of("large", 4)
    cluster.start(alone, ["v100-0"], balanced=False)
    cluster.start(pair, ["v100-1"] * 2, balanced=False)
    layout = Packer(cluster).repack(dict.fromkeys([alone, pair, large], "v100"))
    assert layout == {large: ("v100-0",) * 4, pair: pair.nodes, alone: ("v100-1",)}


def test_sia_gives_the_fast_gpu_to_the_job_that_gains_most_and_leaves_a_third_waiting():
    goodput = np.array([[2.0, 1], [9, 1], [1.5, 0]])
    assert sia.allocate(goodput, np.ones(3, int), np.array([1, 1])) == {0: 1, 1: 0}


def test_each_result_is_the_worse_of_the_node_sizes():
    def figures(run):
        hours = {4: 2, 8: 3}[run.per_node] if run.policy == "paceline" else 2.5
        keys = "mean_jct_hours", "p99_jct_hours", "worst_slowdown", "mean_alone_hours"
        return dict.fromkeys([*keys, "restarts_per_day_max"], hours)

    runs = traces.runs_of([*traces.LOADED, "light"])
    found = {each.key: each.value for each in traces.results_of({r: figures(r) for r in runs})}
    assert found["vs_gavel_light"] == found["vs_sia"] == pytest.approx(2.5 / 3)
    assert (found["scatter_cost"], found["restarts_per_day_max"]) == pytest.approx((3 / 2.5, 3))
