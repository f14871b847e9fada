"""The two commands for a GPU, on the CPU and with only the packages that a GPU machine needs.

The benchmark is tiny here, and its times mean nothing.
"""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from bench import harness
from bench.gpu import __main__ as gpu
from bench.gpu import cases, figures, lengths
from bench.gpu.machine import rank_env
from bench.gpu.model import Shape
from lab.paths import ROOT
from tests.devices import bare
from tests.support import public_data

SHAPE = Shape(width=8, heads=2, layers=1, context=16, vocabulary=16)
TINY = {"shape": SHAPE, "share": 4, "steps": 2, "settling": 1, "rounds": 3, "bucket_mbs": (1, 25)}
OVERHEADS = "overhead", "host_time_vs_ddp", "exchange_fraction"
PEERS = "padded", "flattened", "rebalanced"
OF_A_TRAINER = [f"vs_{who}" for who in PEERS] + [f"padding_{who}" for who in (*PEERS, "paceline")]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return bare.make(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def bench(python, tmp_path, monkeypatch):
    """Runs cases with that Python as their ranks, and gives the record."""
    monkeypatch.setattr(harness, "OUTPUT", tmp_path)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("PYTHONPATH", "core:runtime")
    monkeypatch.setenv("PACELINE_DATA", str(tmp_path))

    def run(chosen):
        failed = gpu.run(chosen, gpus=[])
        record = json.loads((tmp_path / "gpu.json").read_text())
        assert failed == list(record["samples"]["failed"])
        assert all(map(math.isfinite, record["results"].values()))
        return record["results"], record["samples"]

    return run


def tiny(gpus):
    found = {}
    for case in cases.for_machine(gpus, 80):
        own = {"passes": (2,)} if case.name.startswith("trainer") else {}
        own |= {"compiler": "eager"} if case.name.startswith("compiled") else {}
        found[case.name] = replace(case, settings=replace(case.settings, **TINY, **own))
    return found


def make(python, *goal):
    return subprocess.run(
        ["make", *goal, f"PYTHON={python}", "VENV=absent"],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )


def test_that_python_lacks_what_a_gpu_machine_may(python):
    absent = "paceline trl xopen clevercsv hatchling pydantic pytest_timeout datasets sklearn"
    find = "import importlib.util as u, sys; print(*filter(u.find_spec, sys.argv[1:]))"
    command = [python, "-I", "-c", find, "torch", *absent.split()]
    assert subprocess.check_output(command, text=True).split() == ["torch"]


def test_make_test_gpu_collects_the_tests_of_every_file(python):
    done = make(python, "test-gpu", "--assume-old=gpus", "PYTEST_ADDOPTS=--collect-only")
    assert done.returncode == 0, done.stdout + done.stderr
    files = {path.name for path in ROOT.glob("tests/devices/test_*.py")}
    assert set(re.findall(r"<Module (.*)>", done.stdout)) == files


@pytest.mark.parametrize(
    "goal", [["test-gpu"], ["bench", "NAME=gpu", "--assume-old=gpus"]], ids=lambda goal: goal[0]
)
def test_with_no_gpu_make_says_so_and_fails(python, goal):
    done = make(python, *goal)
    assert done.returncode
    assert "No GPU can be used" in done.stderr


def test_one_gpus_figures_come_from_a_fixed_number_of_samples(bench, tmp_path, capsys):
    (tmp_path / "lengths").mkdir()
    (tmp_path / "lengths/mixed.txt").write_text("2\n5\n9\n400\n")
    results, samples = bench([tiny(1)[name] for name in ("trainer_mixed", "eager")])
    keys = [f"trainer_mixed_{key}" for key in OF_A_TRAINER] + [f"eager_{key}" for key in OVERHEADS]
    keys.append("eager_wait_for_sum")
    assert list(results) == keys
    assert re.findall(r"(\w+) = \S+ on the CPU", capsys.readouterr().out) == keys
    trainer, eager = samples["trainer_mixed"], samples["eager"]
    assert (trainer["ranks"], eager["ranks"]) == (1, 2)
    for times in (*trainer["step"].values(), *eager["even"]["step"].values()):
        assert len(times) == TINY["rounds"]
    assert eager["bucket_mb"] in TINY["bucket_mbs"]
    stock = {tried["batching"] for tried in trainer["pilot"] if not tried["with_paceline"]}
    assert stock == set(PEERS)
    for who, options in trainer["options"].items():
        assert any(trainer["padding"][who]) == (options["batching"] != "flattened")


@pytest.mark.long
def test_several_gpus_give_gains_too(bench):
    results, samples = bench(list(tiny(2).values()))
    keys = (*OVERHEADS, "gain", "gain_one_slowed")
    assert results.pop("eager_wait_for_sum") > -1
    assert set(results) == {f"trainer_generated_{key}" for key in OF_A_TRAINER} | {
        f"{mode}_{key}" for mode in ("eager", "compiled") for key in keys
    }
    assert samples["trainer_generated"]["options"]["padded"]["bucket_mb"] in TINY["bucket_mbs"]
    assert sum(samples["compiled_gain"]["slowed"]["shares"]) == 2 * TINY["share"]


def test_a_case_that_hangs_or_fails_costs_only_its_own_figures(bench, tmp_path, monkeypatch):
    scripts = {
        "hangs": "import time; time.sleep(600)",
        "works": "from bench.ranks import report; report({})",
        "fails": f"raise SystemExit(open({str(tmp_path / 'gpu.json')!r}).read())",
    }
    for name, script in scripts.items():
        (tmp_path / f"{name}.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", f"core:{tmp_path}")
    any_case = replace(tiny(1)["eager"], ranks=1, figures=lambda n, _: [harness.Result(n, 7, "")])
    results, samples = bench(
        [replace(any_case, name=n, module=n, seconds=0.3 if n == "hangs" else 60) for n in scripts]
    )
    assert results == {"works": 7}
    assert "took over" in samples["failed"]["hangs"]
    assert '"works": 7' in samples["failed"]["fails"], "it was not written before the next case"


@pytest.mark.parametrize("files", [0, 1, 3])
def test_one_gpus_deadlines_leave_time_to_start_and_stop(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PACELINE_DATA", str(tmp_path))
    (tmp_path / "lengths").mkdir()
    for number in range(files):
        (tmp_path / f"lengths/{number}.txt").touch()
    chosen = cases.for_machine(1, 80)
    assert sum(case.seconds for case in chosen) < 8 * 60 - 25
    assert not any("gain" in case.name for case in chosen)
    assert ("lengths are generated" in capsys.readouterr().out) == (not files)


def test_a_figure_is_the_median_of_the_rounds_ratios():
    times = {"ddp": [2.0, 4.0, 2.0], "paceline": [2.2, 4.4, 9.0], "no_exchange": [1.5, 3.0, 1.5]}
    found = figures.overhead("eager", {"ranks": 2, "even": {"step": times, "host": times}})
    assert [result.value for result in found] == pytest.approx([0.1, 1.1, 0.25])


@pytest.mark.long
def test_padded_and_flattened_batches_have_the_same_loss():
    from bench.gpu import finetune

    model = finetune.llama(SHAPE, torch.device("cpu"))
    rows = [{"input_ids": torch.randint(1, SHAPE.vocabulary, (n,))} for n in (2, 9, 5)]
    padded, flattened = (model(**join(rows)).loss for join in (finetune.pad, finetune.flatten))
    torch.testing.assert_close(flattened, padded)


@pytest.mark.parametrize("text", ["", "12\n1\n", "length\n12\n"])
def test_a_bad_file_of_lengths_is_named(tmp_path, text):
    (file := tmp_path / "bad.txt").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.txt must hold one length a line"):
        lengths.read(str(file))


def test_the_public_lengths_are_read():
    public_data("lengths")
    counts = {file.stem: len(lengths.read(str(file))) for file in lengths.files()}
    assert counts == {"chat": 2312, "gsm8k": 7473}


def test_ranks_pass_for_separate_hosts_only_when_they_share_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    sharing = [rank_env(rank, 3, gpus=2) for rank in range(3)]
    assert len({env["NCCL_HOSTID"] for env in sharing}) == 3
    assert {env["CUDA_VISIBLE_DEVICES"] for env in sharing} == {"5"}
    assert not {"NCCL_HOSTID", "CUDA_VISIBLE_DEVICES"} & rank_env(0, 2, gpus=2).keys()
