"""The DDP hook, against stock DDP."""

import copy
import logging
import os
import re
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lab.mpi import OPEN_MPI
from paceline import collectives
from paceline.job import session
from tests.collectives.ranks import forked, under_mpiexec

WIDTH = 128
SMALL_BUCKETS = {"bucket_cap_mb": 0.05}


@pytest.fixture(scope="module", params=["gloo", "mpi"])
def ranks(request):
    start = {
        "gloo": lambda: forked(3),
        "mpi": lambda: under_mpiexec(OPEN_MPI, 2),
    }
    with start[request.param]() as started:
        yield started


class Net(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        torch.manual_seed(0)
        self.extra = extra
        self.table = nn.Embedding(9, WIDTH, sparse=extra == "sparse")
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(5)))
        self.head = nn.Linear(WIDTH, 1, dtype=torch.float64 if extra == "dtypes" else None)

    def forward(self, ids):
        hidden = self.table(ids)
        if self.extra != "unused" or ids[0] % 2:
            hidden = self.layers(hidden)
        return self.head(hidden.to(self.head.weight.dtype)).square().mean()


def backward(model, step, accumulate=False):
    place = session.current().world
    model.zero_grad()
    generator = torch.Generator().manual_seed(step * 16 + place.rank)
    for context in [model.no_sync()] * accumulate + [nullcontext()]:
        with context:
            model(torch.randint(9, (4,), generator=generator).to(place.device)).backward()
    found = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
    return torch.cat([grad.flatten().double() for grad in found]).cpu()


def pair(extra=None, **options):
    net = Net(extra).to(session.init(timeout=60).device)
    return [DistributedDataParallel(copy.deepcopy(net), **options) for _ in range(2)]


def train_beside_ddp(extra, options, accumulate):
    stock, ours = pair(extra, **SMALL_BUCKETS, **options)
    exchange = collectives.register_hook(ours)
    steps = []
    for step in range(8):
        # Every way to merge buckets, without waiting for the tuner to come to it.
        exchange._buckets.size = (1, 150_000, 1 << 30)[step % 3]
        steps.append(backward(ours, step, accumulate))
        torch.testing.assert_close(steps[-1], backward(stock, step, accumulate), rtol=0, atol=1e-6)
    return torch.cat(steps)


@pytest.mark.parametrize(
    ("extra", "options", "accumulate"),
    [
        (None, {}, False),
        (None, {"gradient_as_bucket_view": True}, True),
        (None, {"static_graph": True}, False),
        ("unused", {"find_unused_parameters": True}, False),
        ("dtypes", {}, False),
        ("sparse", {}, False),
    ],
)
def test_gradients_match_stock_ddp_and_are_identical_on_all_ranks(
    ranks, extra, options, accumulate
):
    first, *others = ranks.run(train_beside_ddp, extra, options, accumulate)
    assert all(torch.equal(first, other) for other in others)


def half_precision_error(wire_dtype):
    stock, ours = pair()
    collectives.register_hook(ours, wire_dtype=wire_dtype)
    exact = backward(stock, 0)
    return float((backward(ours, 0) - exact).norm() / exact.norm())


@pytest.mark.parametrize("wire_dtype", [torch.float16, torch.bfloat16])
def test_half_precision_on_the_wire_loses_only_its_rounding(ranks, wire_dtype):
    eps = torch.finfo(wire_dtype).eps
    assert all(eps / 100 < error < 2 * eps for error in ranks.run(half_precision_error, wire_dtype))


def summed_over_averaged():
    stock, _ = pair()
    net = copy.deepcopy(stock.module)
    exchange = collectives.GradientExchange(net)
    ours = DistributedDataParallel(net, **exchange.ddp_options())
    ours.register_comm_hook(None, lambda _, bucket: exchange.hook(bucket))
    return float(backward(ours, 0).norm() / backward(stock, 0).norm())


def test_an_exchange_sums_unless_told_to_average(ranks):
    assert ranks.run(summed_over_averaged) == pytest.approx([ranks.size] * ranks.size)


def call_during_backward():
    stock, ours = pair(**SMALL_BUCKETS)
    collectives.register_hook(ours)
    counts = []
    count = lambda _: counts.append(int(collectives.all_reduce(torch.ones(()))))  # noqa: E731
    ours.module.layers[1].weight.register_hook(count)
    for step in range(4):
        torch.testing.assert_close(backward(ours, step), backward(stock, step), rtol=0, atol=1e-6)
    return counts


def test_a_call_in_mid_backward_keeps_its_place_among_the_buckets(ranks):
    assert ranks.run(call_during_backward) == [[ranks.size] * 4] * ranks.size


def progress_during_backward():
    _, ours = pair(**SMALL_BUCKETS)
    exchange = collectives.register_hook(ours)
    for step in range(2):  # until DDP has made its small buckets
        backward(ours, step)
    exchange._buckets.size = 1  # The tuner may be about to try a single bucket.
    before, seen = exchange.seconds, []

    def stall(_):
        deadline = time.monotonic() + 30
        while exchange.seconds == before and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(exchange.seconds > before)

    ours.module.table.weight.register_hook(stall)
    backward(ours, 2)
    return seen


def test_buckets_travel_while_backward_makes_no_call(ranks):
    assert ranks.run(progress_during_backward) == [[True]] * ranks.size


def uneven_inputs():
    stock, ours = pair(**SMALL_BUCKETS)
    collectives.register_hook(ours)
    last = []
    for model in (stock, ours):
        with model.join():
            last.append([backward(model, step) for step in range(2 + dist.get_rank())][-1])
    return float((last[0] - last[1]).abs().max())


def test_ranks_that_run_out_of_batches_early_can_join(ranks):
    assert max(ranks.run(uneven_inputs)) < 1e-6


def tune():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("paceline").addHandler(handler)
    logging.getLogger("paceline").setLevel(logging.INFO)
    _, ours = pair(**SMALL_BUCKETS)
    exchange = collectives.register_hook(ours)
    assert exchange.tuning
    for step in range(1000):
        backward(ours, step)
        if not exchange.tuning:
            break
    return exchange.tuning, exchange.choice, exchange.seconds, messages


def pinned_run():
    _, ours = pair(**SMALL_BUCKETS)
    exchange = collectives.register_hook(ours)
    assert not exchange.tuning
    return torch.cat([backward(ours, step) for step in range(5)]), exchange.choice


def test_tuning_ends_in_agreement_and_logs_a_pin_that_repeats_bit_for_bit():
    with forked(3) as ranks:
        tuning, choices, seconds, messages = zip(*ranks.run(tune), strict=True)
    assert not any(tuning)
    assert len(set(choices)) == 1
    assert min(seconds) > 0
    (pin,) = re.findall(r"PACELINE_ALLREDUCE='(.*)'", "\n".join(messages[0]))
    runs = []
    for _ in range(2):
        with forked(3, PACELINE_ALLREDUCE=pin) as ranks:
            runs.append(ranks.run(pinned_run)[0])
    assert torch.equal(runs[0][0], runs[1][0])
    assert runs[0][1] == choices[0]


def refusals():
    stock, _ = pair()
    alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    attempts = [
        (stock.module, {}),
        (stock, {"wire_dtype": torch.int8}),
        (DistributedDataParallel(Net(), process_group=alone), {}),
        (DistributedDataParallel(Net(), skip_all_reduce_unused_params=True), {}),
    ]
    found = []
    for model, options in attempts:
        with pytest.raises((TypeError, ValueError)) as error:
            collectives.register_hook(model, **options)
        found.append(str(error.value))
    return found


def test_a_model_that_the_hook_cannot_serve_is_refused_with_the_reason():
    with forked(2) as ranks:
        found = ranks.run(refusals)[0]
    causes = ["not Net", "wire_dtype", "subgroup", "skip_all_reduce_unused_params"]
    assert all(cause in message for cause, message in zip(causes, found, strict=True))


def own_process_group():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    collectives.register_hook(model)
    model(torch.tensor([float(os.environ["RANK"])])).sum().backward()
    return model.module.weight.grad.item()


def test_the_hook_works_in_a_script_that_never_calls_init():
    with forked(2, PACELINE_BACKEND=None) as ranks:
        assert ranks.run(own_process_group) == [0.5, 0.5]
