"""The simulator, on made-up throughputs."""

import json
import random
import subprocess
import sys

import pytest

from bench.simulate.gavel import InputError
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
    assert seconds["paceline"] == seconds["las"] == pytest.approx((10_160 + 100) / 2)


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
