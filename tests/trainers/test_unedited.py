"""`torchrun -m paceline`, and the examples, under the real torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from paceline_core.contract import env
from paceline_core.contract.worker import Outcome, parse_summary
from tests.support import free_port, public_data

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples" / "ways-in"
STOCK = {
    "from paceline.accelerate import": "from accelerate import",
    "accelerator.epochs(": "range(",
    "import paceline\n": "",
    "    strategy=paceline.lightning.PacelineStrategy(),\n": "",
}


def torchrun(folder, *command, seconds=200, code=0):
    """What it printed, and the job's summary."""
    message = folder / "message"
    variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", env.TERMINATION_LOG: message}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*launcher, *command],
        env=os.environ | variables,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=seconds,
    )
    assert done.returncode == code, done.stdout
    return done.stdout, parse_summary(message.read_text()) if message.exists() else None


def assert_balanced(summary, steps):
    assert (summary.outcome, summary.step, summary.balanced) == (Outcome.FINISHED, steps, True)
    assert sum(rank.share for rank in summary.ranks) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("example", "name", "steps"),
    [
        pytest.param("trainer", "the Trainer", 30, marks=pytest.mark.long),
        pytest.param("lightning", "Lightning", 87, marks=pytest.mark.long),
        ("accelerate", "Accelerate", 171),
    ],
)
def test_an_unedited_script_is_taken_over(tmp_path, example, name, steps):
    text = (EXAMPLES / f"with_{example}.py").read_text()
    for ours, stock in STOCK.items():
        text = text.replace(ours, stock)
    (tmp_path / "train.py").write_text(text)
    printed, summary = torchrun(tmp_path, "-m", "paceline", "train.py")
    assert re.findall("took over the loader and the gradient exchange of (.*)", printed) == [name]
    assert "took over nothing" not in printed
    assert_balanced(summary, steps)


@pytest.mark.long
@pytest.mark.parametrize(
    ("example", "steps"), [("ddp", 87), ("lightning", 87), ("accelerate", 171)]
)
def test_the_examples_learn(tmp_path, example, steps):
    printed, summary = torchrun(tmp_path, EXAMPLES / f"with_{example}.py")
    assert float(re.search(r"epoch 3: loss (\S+)", printed)[1]) < 0.5
    assert_balanced(summary, steps)


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
def test_a_real_model_ends_with_the_stock_weights_on_unequal_ranks(tmp_path, way):
    script = Path(__file__).with_name("finetune.py"), way, public_data("text/gsm8k_train.jsonl")
    torchrun(tmp_path, *script, "stock.pt", seconds=500)
    _, summary = torchrun(tmp_path, "-m", "paceline", *script, "ours.pt", seconds=500)
    stock, ours = (torch.load(tmp_path / name) for name in ("stock.pt", "ours.pt"))
    assert_balanced(summary, 10)
    assert summary.ranks[1].share < 0.45
    assert (ours - stock).norm() < 1e-3 * stock.norm()


def alone(folder, *words):
    command = [sys.executable, "-m", "paceline", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


def test_a_script_runs_as_it_would_have_and_hears_that_nothing_was_taken_over(tmp_path):
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "a script.py").write_text(
        "import sys, beside; print(__name__, sys.argv); sys.exit(3)"
    )
    done = alone(tmp_path.parent, f"{tmp_path.name}/a script.py", "--help", "-m", "--")
    assert done.stdout == f"__main__ ['{tmp_path.name}/a script.py', '--help', '-m', '--']\n"
    assert done.returncode == 3 and "took over nothing" in done.stderr
    assert "there is no file absent.py" in alone(tmp_path, "absent.py").stderr


SLOWED = """
import os, sys, time, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

way, rows = sys.argv[1], []

class Net(torch.nn.Linear):
    def forward(self, x):
        rows.append(len(x))
        time.sleep(len(x) * (0.02 if int(os.environ["RANK"]) else 0.002))
        return super().forward(x - x.mean(0) if way == "coupled" else x)

torch.manual_seed(0)
net = Net(4, 4)
if way == "fabric":
    import lightning
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    fabric = lightning.Fabric(accelerator="cpu", devices=2, plugins=[TorchElasticEnvironment()])
    fabric.launch()
    model = fabric.setup(net)
else:
    dist.init_process_group("gloo")
    model = fully_shard(net) if way == "fsdp2" else torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(16):
    model(torch.randn(8, 4)).std().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank():
    print(f"the slow rank ended with {min(rows[-2:])} rows", flush=True)
dist.barrier()
"""


@pytest.mark.parametrize("way", ["ddp", "fsdp2", pytest.param("fabric", marks=pytest.mark.long)])
def test_a_script_with_no_loader_lends_rows_and_ends_with_a_line_on_its_shares(tmp_path, way):
    (tmp_path / "train.py").write_text(SLOWED)
    printed, summary = torchrun(tmp_path, "-m", "paceline", "train.py", way)
    assert int(re.search(r"the slow rank ended with (\d+) rows", printed)[1]) < 8
    assert len(re.findall(r"the run ended with shares of \d+%, \d+%. A step took", printed)) == 1
    assert summary.balanced and summary.step == 16


@pytest.mark.parametrize(
    ("way", "code", "told"),
    [
        ("ddp", 0, r"(?s)gives the whole call's numbers within \de-\d+.*train.py will balance"),
        ("coupled", 1, r"(?s)computes with a statistic of its batch.*train.py will not balance"),
    ],
    ids=["ddp", "coupled"],
)
def test_a_check_runs_a_few_steps_and_its_exit_code_is_the_answer(tmp_path, way, code, told):
    (tmp_path / "train.py").write_text(SLOWED)
    printed, _ = torchrun(tmp_path, "-m", "paceline", "--check", "train.py", way, code=code)
    assert re.search(told, printed) and "the slow rank ended" not in printed
