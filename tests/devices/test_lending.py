"""Lent rows give the stock run's result, whichever kernels the device runs them by."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline.job import session
from paceline.training import stock_loop
from tests.runtime.scripts import fit, plain, with_paceline
from tests.trainers import scripts

pytestmark = pytest.mark.platforms("cpu-long", "nccl")


def convolutional(dropout=0.0):
    layers = nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 8))


def transformer(dropout=0.0):
    return nn.TransformerEncoderLayer(8, 1, 16, dropout, batch_first=True)


def script(use, make, wrap, dropout=0.0, autocast=False):
    session.current().peers.gather(None)
    session.current().close()
    world = paceline.init()
    net = make(dropout).to(world.device, torch.float32 if autocast else torch.float64)
    model = wrap(net)
    if use:
        stock_loop.follow(model)
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    rows = torch.randn(16, 6, 5, 8, generator=torch.Generator().manual_seed(world.rank))
    for x in rows.to(world.device, torch.float32 if autocast else torch.float64):
        with torch.autocast(world.device.type, torch.bfloat16, autocast):
            z = F.normalize(model(x).flatten(1))
        F.cross_entropy(z @ z.T, torch.arange(6, device=z.device).roll(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net, None


def stock_and_ours(*args, **options):
    stock, ours = scripts.both(script, *args, **options)
    return stock.parameters.cpu(), ours.parameters.cpu(), ours.lent


@pytest.mark.parametrize(
    ("make", "wrap"), [(convolutional, DistributedDataParallel), (transformer, fully_shard)]
)
def test_lent_rows_give_the_stock_parameters(pods, make, wrap):
    for stock, ours, lent in pods(0, 1).run(stock_and_ours, make, wrap):
        assert lent
        torch.testing.assert_close(ours, stock, rtol=0, atol=1e-9)


@pytest.mark.parametrize("make", [convolutional, transformer])
def test_dropout_and_mixed_precision_pass_the_comparison(pods, make):
    for _, ours, lent in pods(0, 1).run(stock_and_ours, make, DistributedDataParallel, 0.1, True):
        assert lent and ours.isfinite().all()


def normalised():
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
    return nn.Sequential(*layers).to(paceline.init().device, torch.float64)


def on_the_device(model, x, y):
    return F.cross_entropy(model(x.to(paceline.init().device)), y.to(paceline.init().device))


def weights(*run):
    state, _ = run[0](*run[1:], model=normalised, loss=on_the_device)
    return {name: tensor.cpu() for name, tensor in state.items()}


def test_batch_norm_in_a_script_of_one_process(pods, one_process):
    alone = one_process(weights, fit, plain)
    for ours in pods(0, 1).run(weights, with_paceline, fit):
        torch.testing.assert_close(ours, alone, rtol=1e-8, atol=1e-10)
