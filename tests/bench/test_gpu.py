"""The GPU benchmark, tiny and on the CPU. Its times mean nothing here."""

import json
import math
import os
import subprocess
import sys

import pytest

from bench import harness
from bench.gpu import __main__ as gpu
from bench.gpu.machine import rank_env
from bench.gpu.model import Shape
from bench.gpu.rank import Settings
from lab.paths import ROOT

TINY = Settings(
    gain=True,
    share=2,
    shape=Shape(width=8, heads=2, layers=1, context=4, vocabulary=16),
    compiler="eager",
    bucket_mbs=(1, 25),
    settling=1,
    rounds=3,
    steps=2,
)
KEYS = ("overhead", "host_time_vs_ddp", "exchange_fraction", "gain", "gain_one_slowed")


def test_every_figure_comes_from_two_ranks_and_a_fixed_number_of_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "OUTPUT", tmp_path)
    samples = gpu.run(TINY, gpus=0)
    record = json.loads(harness.publish("gpu", list(gpu.results(samples)), samples).read_text())
    assert set(record["results"]) == {f"{m}_{key}" for m in ("eager", "compiled") for key in KEYS}
    assert all(map(math.isfinite, record["results"].values()))
    assert samples["bucket_mb"] in TINY.bucket_mbs
    for case in (*samples["eager"].values(), *samples["compiled"].values()):
        assert (len(case["shares"]), sum(case["shares"])) == (2, 4)
        assert {len(times) for times in case["step"].values()} == {TINY.rounds}


def test_one_gpu_gives_overheads_and_no_gain():
    times = {"ddp": [2.0, 4.0, 2.0], "paceline": [2.2, 4.4, 9.0], "no_exchange": [1.5, 3.0, 1.5]}
    mode = {"even": {"step": times, "host": times}}
    found = {r.key: r.value for r in gpu.results({"ranks": 2, "eager": mode, "compiled": mode})}
    assert not any("gain" in key for key in found)
    assert [found[f"eager_{key}"] for key in KEYS[:3]] == pytest.approx([0.1, 1.1, 0.25])


def test_ranks_pass_for_separate_hosts_only_when_they_share_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    sharing = [rank_env(rank, 3, gpus=2) for rank in range(3)]
    assert len({env["NCCL_HOSTID"] for env in sharing}) == 3
    assert {env["CUDA_VISIBLE_DEVICES"] for env in sharing} == {"5"}
    assert not {"NCCL_HOSTID", "CUDA_VISIBLE_DEVICES"} & rank_env(0, 2, gpus=2).keys()


@pytest.mark.parametrize("goal", [["test-gpu"], ["bench", "NAME=gpu"]], ids=" ".join)
def test_with_no_gpu_make_says_so_and_fails(goal):
    done = subprocess.run(
        ["make", *goal, f"PYTHON={sys.executable}"],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert "No GPU can be used" in done.stderr
