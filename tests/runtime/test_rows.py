"""The tracer passes a loss only if it adds up a term for each sample. Numbers are the oracle."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from paceline.guards.rows import RowTracer
from tests.runtime.ranks import run
from tests.runtime.scripts import Points, mlp

ROWS = 4
"""Every dimension has this size, so that no shape gives a mistake away."""


def doubt(loss_of, *batch):
    tracer = RowTracer(batch, len(batch[0]))
    tracer.start()
    try:
        loss = loss_of(*batch)
    finally:
        tracer.stop()
    return tracer.doubt(loss)


def shifted(x):
    result = x.new_zeros(x.shape)
    result[:, 1:] = x[:, :-1]
    return result


def swapped(x):
    result = x.clone()
    result[0] = x[1]
    return result


def masked(x):
    x = x.clone()
    x[x < 0] = 0
    return x


def along(dim):
    order = torch.arange(ROWS).roll(1)
    return [
        lambda x: x.softmax(dim),
        lambda x: x.cumsum(dim),
        lambda x: x + x.flip(dim),
        lambda x: x * x.roll(1, dim),
        lambda x: x - x.detach().mean(dim, keepdim=True),
        lambda x: x * x.amax(dim),
        lambda x: x.sort(dim).values * x,
        lambda x: x + x.select(dim, 0),
        lambda x: x * x[(slice(None),) * dim + (order,)],
        lambda x: x * x.gather(dim, x.argsort(dim)),
        lambda x: torch.stack([x, x.sin()], dim).sum(dim),
        lambda x: torch.mul(*torch.cat([x, x.cos()], dim).chunk(2, dim)),
        lambda x: x.transpose(dim, dim - 1),
        lambda x: x * x.transpose(dim, dim - 1),
        lambda x: x * x.movedim(dim, -1).reshape(-1, 2).softmax(1).reshape(x.shape),
    ]


WEIGHT = torch.linspace(-1, 2, ROWS**2, dtype=torch.float64).sin().view(ROWS, ROWS)
LAYERS = [
    *(layer for dim in range(3) for layer in along(dim)),
    *(shifted, swapped, masked, torch.tanh),
    lambda x: x @ WEIGHT,
    lambda x: WEIGHT @ x,
    lambda x: x @ x,
    lambda x: x * x.sum(),
    lambda x: x + (x[:, 0] @ x[:, 1].T)[:, None],
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: F.layer_norm(x, x.shape),
    lambda x: F.batch_norm(x, None, None, training=True),
    lambda x: F.conv1d(x, WEIGHT[..., None]),
    lambda x: F.conv1d(x, x[..., :1]) * x,
    lambda x: F.scaled_dot_product_attention(x, x, x),
    lambda x: x * x[torch.arange(ROWS), x[:, 0].argmax(1)][:, None],
    lambda x: x * x[x[:, 0].argmax(1)],
    lambda x: x + WEIGHT[x.argmax(2)],
]


def is_additive(loss_of):
    """Then swapping some samples between two batches leaves the sum of their losses."""
    a, b = torch.randn(2, ROWS, ROWS, ROWS, dtype=torch.float64)
    for count in range(1, ROWS):
        c, d = torch.cat([a[:count], b[count:]]), torch.cat([b[:count], a[count:]])
        if not (loss_of(a) + loss_of(b)).isclose(loss_of(c) + loss_of(d), rtol=1e-10):
            return False
    return True


def test_no_generated_loss_that_couples_its_samples_is_passed():
    dice, passed, coupled = random.Random(0), 0, 0
    torch.manual_seed(0)
    for number in range(600):
        layers = dice.choices(LAYERS, k=dice.randint(1, 4))

        def loss_of(x, layers=layers):
            for layer in layers:
                x = layer(x)
            return x.sin().mean()

        safe = doubt(loss_of, torch.randn(ROWS, ROWS, ROWS, dtype=torch.float64)) is None
        additive = is_additive(loss_of)
        assert additive or not safe, (number, [LAYERS.index(layer) for layer in layers])
        passed, coupled = passed + safe, coupled + (not additive)
    assert passed > 120 and coupled > 120


@pytest.mark.parametrize(
    ("loss_of", "cause"),
    [
        (lambda x: x[:2].mean(), "goes through mean"),
        (lambda x: x.sum(0).mean(), "goes through sum"),
        (lambda x: x.mean() * x.square().mean(), "goes through mul"),
        (lambda x: x[0].sum(), "one by one"),
        (lambda x: (x * torch.tensor(x.tolist())).mean(), "cannot see into"),
        (lambda x: (x * torch.empty(ROWS, ROWS)).mean(), "cannot see into"),
        (lambda x: (x + x.to_sparse().to_dense().flip(0)).mean(), "sparse"),
    ],
)
def test_a_doubt_names_its_cause(loss_of, cause):
    assert cause in doubt(loss_of, torch.randn(ROWS, ROWS))


def looks_and_leaves():
    points = Points()
    loader = DataLoader(points, 4, sampler=DistributedSampler(points))
    _, loader = paceline.prepare(nn.parallel.DistributedDataParallel(mlp()), loader)
    next(iter(loader))
    modes = [_get_current_dispatch_mode()]
    for _ in loader:
        modes.append(_get_current_dispatch_mode())
        break
    return [mode is not None for mode in (*modes, _get_current_dispatch_mode())]


def test_tracing_ends_when_the_script_leaves_its_loop():
    assert run(2, looks_and_leaves)[0].value == [False, True, False]
