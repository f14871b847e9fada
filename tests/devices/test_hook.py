"""DDP with `register_hook` trains as one process does on the mean of the ranks' losses."""

from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paceline
from bench.gpu.delay import delay
from paceline.collectives import register_hook
from tests.devices.jobs import PINNED
from tests.devices.training import without_synchronising

RANKS, WIDTH = 3, 128


@dataclass(frozen=True)
class Case:
    steps: int = 6
    accumulate: int = 1
    unused: bool = False
    wire_dtype: torch.dtype | None = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x, skipped):
        for number, layer in enumerate(self.layers):
            if number != skipped:
                x = layer(x).tanh()
            if number == 2 and x.is_cuda:
                # The device falls behind in mid-backward, so an exchange that starts early shows.
                x.register_hook(lambda gradient: delay(gradient.device, 0.005))
        return (x - 0.5).square().mean()


def loss_of(model, case, rank, number, device):
    dice = torch.Generator().manual_seed(number * RANKS + rank)
    x = torch.randn(4, WIDTH, generator=dice, dtype=torch.float64).to(device)
    return model(x, (rank + number) % 5 if case.unused else None)


def fit(case, plain=False):
    world = paceline.init()
    model = Net().to(world.device, torch.float64)
    first, exchange = nn.utils.parameters_to_vector(model.parameters()).detach(), None
    if not plain:
        options = {"bucket_cap_mb": 0.1, "find_unused_parameters": case.unused}
        model = DistributedDataParallel(model, **options)
        exchange = register_hook(model, wire_dtype=case.wire_dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    own = range(RANKS) if plain else [world.rank]
    for number in range(case.steps * case.accumulate):
        updating = (number + 1) % case.accumulate == 0
        with nullcontext() if updating or plain else model.no_sync():
            losses = [loss_of(model, case, rank, number, world.device) for rank in own]
            # DDP itself waits for the device to learn which parameters were used.
            settled = exchange and not exchange.tuning and number > 2 and not case.unused
            strict = settled and world.backend == "nccl"
            with without_synchronising(world.device) if strict else nullcontext():
                torch.stack(losses).mean().backward()
        if updating:
            optimizer.step()
            optimizer.zero_grad()
    change = nn.utils.parameters_to_vector(model.parameters()) - first
    return change, exchange and exchange.choice.algorithm


def check(job, one_process, case, tolerance=1e-9):
    (first, *others), algorithms = zip(*job.run(fit, case), strict=True)
    expected, _ = one_process(fit, case, True)
    assert all(torch.equal(other, first) for other in others)
    assert (first - expected).norm() < tolerance * expected.norm()
    return set(algorithms)


@pytest.mark.platforms("cpu", "nccl", "gloo-gpu", "mpi-gpu")
def test_while_the_tuner_tries_plans_and_bucket_sizes(ranks, one_process):
    assert len(check(ranks(RANKS), one_process, Case(steps=40))) == 1


@pytest.mark.parametrize("case", [Case(accumulate=2), Case(unused=True)], ids=["no_sync", "unused"])
def test_with_ddps_options(ranks, one_process, case):
    check(ranks(RANKS), one_process, case)


def test_with_a_narrow_type_on_the_wire(ranks, one_process):
    tolerance = torch.finfo(torch.bfloat16).eps
    check(ranks(RANKS), one_process, Case(wire_dtype=torch.bfloat16), tolerance)


def test_with_a_pinned_pipeline_through_merged_buckets(ranks, one_process):
    assert check(ranks(RANKS, **PINNED), one_process, Case()) == {"ring"}
