"""A small job that saves and resumes, and whose end shows any step that was lost or repeated.

`python trial_script.py FOLDER`. It dawdles, so that faults can hit it, until FOLDER holds `hurry`.
"""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline

EPOCHS, STEPS_AN_EPOCH, BATCH = 30, 30, 12


def limit_files(size: int | None) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or hard, hard))


def die_on_a_deadly_node(folder: Path) -> None:
    if (folder / f"deadly-{os.environ.get('NODE')}").exists():
        os.kill(os.getpid(), signal.SIGKILL)


def suffer(folder: Path, who: str) -> None:
    """Whatever the files in the folder ask for."""
    die_on_a_deadly_node(folder)
    if (folder / f"kill-{who}").exists():
        (folder / f"kill-{who}").unlink()  # A replacement has the same rank.
        os.kill(os.getpid(), signal.SIGKILL)
    if (folder / f"hang-{who}").exists():
        time.sleep(3600)
    # The volume is the machine's own disk, which must not really be filled.
    limit_files(1024 if (folder / "full").exists() else None)


def train(folder: Path) -> None:
    die_on_a_deadly_node(folder)
    rank, attempt = paceline.init().rank, os.environ.get("PACELINE_ATTEMPT", "0")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    data = TensorDataset(*(torch.randn(STEPS_AN_EPOCH * BATCH, width) for width in (8, 1)))
    network = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    model, loader = paceline.prepare(network, DataLoader(data, BATCH, shuffle=True))
    # Too slow to converge, which would hide an early mistake.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.5)
    paceline.checkpoint(loader, {"optimizer": optimizer})
    for _ in loader.epochs(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            if torch.distributed.get_rank() == 0:  # The first of those that are present.
                limit_files(None)
                with (folder / "steps").open("a") as steps:
                    steps.write(f"{attempt} {time.time()} {loader.step}\n")
            suffer(folder, f"{attempt}-{rank}")
            if not (folder / "hurry").exists():
                time.sleep(0.5)
    if rank == 0:
        values = nn.utils.parameters_to_vector(model.parameters()).tolist()
        (folder / "parameters.json").write_text(json.dumps(values))


if __name__ == "__main__":
    train(Path(sys.argv[1]))
