"""An unedited Trainer or Lightning script loses its worker 0 and gets it back, in one attempt."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from lab import jobs
from lab.user import CLAIM
from tests.e2e.test_outputs import IMAGE
from tests.e2e.test_watching import paceline
from tests.support import eventually

LIGHTNING = "lightning", "torchmetrics"
START = """
import os, sys, time, torch
from torch.nn import functional as F
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
x = torch.randn(256, 8)
data = [{"x": row, "y": row.sin().sum()} for row in x]
layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
def loss(x, y):
    time.sleep(0 if os.path.exists(sys.argv[1]) else 0.5)
    return F.mse_loss(layers(x)[:, 0], y)
"""
SCRIPTS = {
    "trainer": """
import transformers
class Model(torch.nn.Module):
    def forward(self, x, y):
        return {"loss": loss(x, y)}
(model := Model()).layers = layers
arguments = transformers.TrainingArguments(
    "output", max_steps=1000, learning_rate=0.01, use_cpu=True, disable_tqdm=True)
transformers.Trainer(model, arguments, train_dataset=data).train()
""",
    "lightning": """
import lightning
class Model(lightning.LightningModule):
    def training_step(self, batch):
        return loss(**batch)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)
(model := Model()).layers = layers
own = int(os.environ["LOCAL_WORLD_SIZE"])
lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=own, num_nodes=int(os.environ["WORLD_SIZE"]) // own,
    max_steps=1000, precision="64-true", logger=False, enable_checkpointing=False,
    enable_progress_bar=False).fit(model, torch.utils.data.DataLoader(data, 8, shuffle=True))
""",
}
END = """
if torch.distributed.get_rank() == 0:
    print("RESULT", sum(parameter.square().sum().item() for parameter in layers.parameters()))
"""


def result_in(log):
    return float(log.rpartition("RESULT ")[2].split()[0])


@pytest.mark.long
@pytest.mark.parametrize("way", SCRIPTS)
def test_it_ends_with_the_stock_weights(user, tmp_path, way):
    (script := tmp_path / "train.py").write_text(START + SCRIPTS[way] + END)
    for package in LIGHTNING if way == "lightning" else ():  # The image lacks them.
        for installed in Path(sysconfig.get_path("purelib")).glob(f"{package}*"):
            if installed.is_dir():
                shutil.copytree(installed, tmp_path / installed.name)
    folder = user.add_claim()
    options = "--name=job", "--entry=train.py", "--workers=2", "--balance", f"--checkpoint={CLAIM}"
    paceline(user, "submit", str(tmp_path), IMAGE, *options, "--", "/paceline/checkpoints/hurry")

    def trains_after(departures):
        status = user.get("trainingjob", "job").get("status", {})
        if status.get("history"):
            pytest.fail(f"it restarted: {status['history']}")
        attempt, gone = status.get("attempt", {}), status.get("departures", ())
        present = [each for each in attempt.get("workers", ()) if "presence" not in each]
        return attempt.get("regroups") and len(present) == 2 and len(gone) == departures

    eventually(lambda: trains_after(0), 400, 2)
    user.kubectl("delete", "pod", jobs.workers(user.get("trainingjob", "job"))[0]["pod"])
    eventually(lambda: trains_after(1), 400, 2)
    (folder / "hurry").touch()
    job = user.wait("job", "Succeeded")
    assert job["status"]["attempt"]["number"] == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    stock = subprocess.run(
        [*torchrun, script, script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert result_in(user.logs(job)) == pytest.approx(result_in(stock.stdout), 1e-6)
