"""The code that only a GPU reaches. The ranks use Gloo, so one device is enough."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paceline
from paceline.reporting import session
from paceline.training.memory import Memory
from tests.runtime.ranks import run
from tests.runtime.scripts import Points, mlp, plain, with_paceline

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def fit_on_gpu(prepare):
    device = paceline.init().device
    torch.manual_seed(0)
    loader = DataLoader(Points(), 16, shuffle=True, pin_memory=True)
    model, loader = prepare(mlp().to(device), loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y, _ in (batch for _ in range(6) for batch in loader):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        paceline.report(loss=loss)
    progress = session.current()
    return model.cpu().state_dict(), progress.ranks, progress.loss, progress.devices


def test_training_is_exact_and_timed_by_events():
    parameters = run(1, fit_on_gpu, plain)[0].value[0]
    for rank in run(2, with_paceline, fit_on_gpu, per_pod=2):
        found, ranks, loss, devices = rank.value
        torch.testing.assert_close(found, parameters)
        assert len(ranks) == 2 and all(entry.compute_seconds > 0 for entry in ranks)
        assert loss > 0 and "cpu" not in devices.values()


def room_on_gpu():
    """Each sample takes a hundredth of the free memory."""
    memory = Memory(paceline.init().device, sharers=1)
    memory.before_training()
    torch.empty(memory.capacity() // 10, dtype=torch.uint8, device="cuda")
    return memory.after_step(10)


def test_room_follows_the_devices_memory():
    assert 80 <= run(1, room_on_gpu)[0].value <= 95


def draw_after_training(folder):
    torch.manual_seed(0)
    _, loader = paceline.prepare(mlp().cuda(), DataLoader(Points(), 16))
    paceline.checkpoint(loader, {}, directory=folder)
    for _ in loader.epochs(1):
        for _ in loader:
            torch.rand(3, device="cuda")
    return torch.rand(3, device="cuda").tolist()


def test_a_resume_restores_the_devices_random_state(tmp_path):
    first, second = (run(1, draw_after_training, tmp_path)[0] for _ in range(2))
    assert second.logged("resuming") and second.value == first.value
