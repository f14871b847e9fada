"""Nothing that was trained is lost in silence: not to a look, a NaN or a disk that refuses."""

import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paceline
from paceline.checkpoints import run_folder
from paceline_core.contract.worker import Outcome, parse_summary
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, mlp


def train(folder, *, stop=None, every=3, data=None, full_disk=False):
    """It looks at a batch before and after each epoch's pass."""
    run_folder.taken.clear()  # As in a new process.
    torch.manual_seed(0)
    model, loader = paceline.prepare(mlp(), DataLoader(data or Points(), 10, shuffle=not data))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    paceline.checkpoint(loader, {"optimizer": optimizer}, directory=folder, every_steps=every)
    if full_disk:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    for _ in loader.epochs(3):
        next(iter(loader))
        for x, y, _ in loader:
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            paceline.report(loss=loss)
            if loader.step == stop:
                return loader._loop.participants[-1]._settle()
        next(iter(loader))
    return model.state_dict(), loader.step


def stopped_and_resumed(folder):
    results = [train(folder / "undisturbed")]
    for every, stop in ((3, 8), (5, 7)):  # Saved in mid-epoch, and as an epoch ends.
        train(folder / str(every), stop=stop, every=every)
        results.append(train(folder / str(every), every=every))
    return results


@pytest.mark.parametrize("size", [1, 2])
def test_a_look_at_a_batch_moves_neither_the_step_nor_the_place(tmp_path, size):
    undisturbed, *resumed = run(size, stopped_and_resumed, tmp_path)[0].value
    assert undisturbed[1] == 15
    torch.testing.assert_close(resumed, [undisturbed] * 2, rtol=1e-9, atol=1e-11)


def test_weights_that_are_not_finite_stop_the_run_and_displace_no_checkpoint(tmp_path):
    data = Points()
    data.x[33, 0] = torch.nan
    for rank in launch(2, train, tmp_path, every=1, data=data):
        assert "diverged between steps 3 and 4: 'model.0.weight' is not finite" in rank.error
        assert "The checkpoint of step 3 is still usable" in rank.error
    weights = torch.load(max(tmp_path.glob("step-*/state.pt")))["state"]["model"]
    assert all(value.isfinite().all() for value in weights.values())


def test_a_last_save_that_fails_raises_on_every_rank(tmp_path):
    for rank in launch(2, train, tmp_path, every=None, full_disk=True):
        assert "CheckpointError: could not save step 15" in rank.error


LEAVES_EARLY = """
import resource, signal, torch, paceline
loader = torch.utils.data.DataLoader(torch.ones(9, 99))
model, loader = paceline.prepare(torch.nn.Linear(99, 99), loader)
paceline.checkpoint(loader, {}, every_steps=2)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
notes = open("notes", "w")
for _ in loader.epochs(2):
    for x in loader:
        model(x).sum().backward()
    break
notes.write("not flushed")
"""


def test_a_script_that_left_its_loop_after_a_failed_save_says_that_it_failed(tmp_path):
    own = {"PACELINE_CHECKPOINT_DIR": "saves", "PACELINE_TERMINATION_LOG": "message"}
    command = [sys.executable, "-B", "-c", LEAVES_EARLY]
    subprocess.run(command, cwd=tmp_path, env=os.environ | own, timeout=200)
    summary = parse_summary((tmp_path / "message").read_text())
    assert summary.outcome == Outcome.FAILED
    assert "could not save step 9" in summary.error
    assert (tmp_path / "notes").read_text() == "not flushed"


KEEPS_ITS_ITERATOR = """
import torch, paceline
paceline.init()
loader = torch.utils.data.DataLoader(torch.ones(9, 2))
model, loader = paceline.prepare(torch.nn.Linear(2, 2), loader)
torch.batches = iter(loader)  # which then outlives Paceline's modules
model(next(torch.batches)).sum().backward()
"""


def test_an_iterator_that_is_still_open_at_exit_prints_no_traceback():
    command = [sys.executable, "-c", KEEPS_ITS_ITERATOR]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    assert "Traceback" not in done.stderr
