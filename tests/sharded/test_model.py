"""`shard_model` gives the parameters of one process, wherever their owners are."""

import copy
import functools
import gc
import time
import weakref
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from paceline.compat.shards import local
from paceline.reporting import process
from paceline.sharding import transfers
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import mlp, shuffle_shares
from tests.sharded.scripts import (
    POINTS,
    Network,
    Recipe,
    assert_same,
    build,
    limited_memory,
    train,
    whole,
)
from tests.sharded.test_optimiser import in_groups

RECIPES = {
    "tied, clipped, and an empty share": Recipe(),
    "accumulation": Recipe(accumulate=2),
    "frozen, and thawed later": Recipe(frozen=True, thaw_at=4),
    "activation checkpointing": Recipe(recompute="plain"),
    "reentrant checkpointing": Recipe(recompute="reentrant"),
    "built on the meta device": Recipe(meta=True),
    "fused": Recipe(functools.partial(torch.optim.AdamW, lr=0.02, fused=True)),
    "foreach": Recipe(functools.partial(torch.optim.AdamW, lr=0.02, foreach=True)),
    "groups": Recipe(in_groups, accumulate=2),
    "Adafactor": Recipe(torch.optim.Adafactor),
    "Adagrad": Recipe(torch.optim.Adagrad),
    "one rank holds nothing": Recipe(memory=(20000, 20000, 4700)),
}


def every_recipe(sharding, use):
    return {name: train(sharding, recipe, use=use) for name, recipe in RECIPES.items()}


def test_these_scripts_give_the_result_of_one_process():
    alone = run(1, every_recipe, None, False)[0].value
    ranks = [rank.value for rank in run(3, every_recipe, "model", True)]
    for name, expected in alone.items():
        for ours in (rank[name] for rank in ranks):
            assert len(ours["shares"]) > 2, name
            assert_same(ours, expected)
    held = [rank["one rank holds nothing"]["held"] for rank in ranks]
    steps = len([*Network(Recipe()).parameters()])
    assert held[2] == steps and sum(held) - 2 * steps == alone["accumulation"]["held"]


def test_one_process_keeps_a_plain_model():
    ours, expected = (run(1, train, way, Recipe(meta=True))[0].value for way in ("model", None))
    assert_same(ours, expected)


class Routed(nn.Module):
    """Only some samples use an expert, and none uses the last."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        out = x.clone()
        for expert, rows in zip(self.experts, (x[:, 0] > 0.8, x[:, 0] < -0.8), strict=False):
            if rows.any():
                out[rows] = expert(x[rows])
        return out


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Linear(6, 6), nn.Parameter(torch.rand(6))

    def forward(self, x):
        return checkpoint(lambda x: self.inner(x).tanh() * self.scale, x, use_reentrant=False)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.GRU(3, 3, batch_first=True)

    def forward(self, x):
        return self.cells(x.view(-1, 2, 3))[0].flatten(1)


def attending():
    layer = nn.TransformerEncoderLayer(2, 1, 4, dropout=0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), layer, nn.Flatten())


def twice():
    return nn.Sequential(shared := nn.Linear(6, 6), nn.Tanh(), shared)


def mean(model, x, y):
    return F.cross_entropy(model(x), y)


def in_two_calls(model, x, y):
    return mean(model, x, y) + model(x.flip(1)).square().mean()


def with_a_gradient_penalty(model, x, y):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return mean(model, x, y) + slope.square().sum(1).mean()


def by_its_parts(model, x, y):
    return F.cross_entropy(model[2](model[1](model[0](x))), y)


def in_half(model, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return mean(model, x, y)


KINDS = {
    "experts": (Routed, mean),
    "recomputed within a unit": (Recomputing, mean),
    "recurrent": (Recurrent, mean),
    "attention": (attending, mean),
    "a layer used twice": (twice, in_two_calls),
    "a parametrisation": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), mean),
    "second derivatives": (twice, with_a_gradient_penalty),
    "called by its parts": (twice, by_its_parts),
    "autocast and a scaler": (twice, in_half),
}


def fit(make, loss, use):
    torch.manual_seed(0)
    dtype = torch.float32 if loss is in_half else torch.float64
    model = nn.Sequential(nn.Linear(6, 6), make(), nn.Linear(6, 3)).to(dtype)
    loader, optimizer = DataLoader(POINTS, 10), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model[0].bias.register_hook(lambda gradient: 2 * gradient)
    if use:
        shuffle_shares()
        model, loader = paceline.prepare(paceline.shard_model(model, [model[1]]), loader)
    average = copy.deepcopy(model)
    scaler = torch.amp.GradScaler("cpu", enabled=loss is in_half)
    for _ in range(2):
        for number, (x, y, _) in enumerate(loader):
            overflow = torch.inf if loss is in_half and number == 2 and not dist.get_rank() else 1
            scaler.scale(loss(model, x.to(dtype), y) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            for slow, quick in zip(average.parameters(), model.parameters(), strict=True):
                slow.data.lerp_(quick.data, 0.5)
    with torch.no_grad():
        tested = average.eval()(POINTS.x.to(dtype))
    return {"weights": whole(model.state_dict()), "tested": tested, "scale": scaler.get_scale()}


def every_kind(use):
    return {name: fit(*kind, use) for name, kind in KINDS.items()}


def test_these_models_and_losses_give_the_result_of_one_process():
    alone = run(1, every_kind, False)[0].value
    for rank in run(3, every_kind, True):
        for name, ours in rank.value.items():
            assert_same(ours, alone[name], 0.02 if "autocast" in name else 1e-9)
            assert ours["scale"] == alone[name]["scale"]


def for_several_ranks(use):
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(POINTS, 8, sampler=DistributedSampler(POINTS))
    optimizer, shares = torch.optim.AdamW(model.parameters(), lr=0.02), set()
    if use:
        shuffle_shares()
        model, loader = paceline.prepare(paceline.shard_model(model, [model[0]]), loader)
    wrapped = model if use else DistributedDataParallel(model)
    for _ in range(5):
        for x, y, _ in loader:
            logits = wrapped(x)
            F.cross_entropy(logits - logits.mean(0), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            shares.add(getattr(loader, "shares", None))
    return whole(model.state_dict()), shares


def test_a_script_with_a_distributed_sampler_keeps_its_meaning_and_lends_rows():
    (stock, _), (ours, shares) = (run(2, for_several_ranks, use)[0].value for use in (False, True))
    assert len(shares) > 2
    torch.testing.assert_close(ours, stock, rtol=1e-9, atol=1e-9)


def by_cost(use):
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(POINTS, 10)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    if use:
        paceline.shard_model(model, [model[0]])
        model, loader = paceline.prepare(model, loader, cost=[1 + n**2 % 37 for n in range(50)])
    for x, y, _ in loader:
        mean(model, x, y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model.state_dict())


def test_shares_by_cost():
    torch.testing.assert_close(run(3, by_cost, True)[0].value, run(1, by_cost, False)[0].value)


def stack():
    layers = (nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(8))
    return nn.Sequential(nn.Embedding(5, 6, padding_idx=0), *layers)


def from_the_meta_device(seed):
    torch.manual_seed(seed)
    with torch.device("meta"):
        model = stack()
    return whole(paceline.shard_model(model, model[1:]).state_dict())


def test_a_model_on_the_meta_device_gets_the_values_that_it_would_have_been_built_with():
    torch.manual_seed(3)
    expected = stack().state_dict()
    for rank in run(2, from_the_meta_device, 3):
        torch.testing.assert_close(rank.value, expected)


def only_the_first_has_values():
    torch.manual_seed(dist.get_rank())
    with torch.device("meta" if dist.get_rank() == 1 else "cpu"):
        model = stack()
    return whole(paceline.shard_model(model, model[1:], dtype=torch.float64).state_dict())


def test_every_owner_gets_the_values_of_rank_0():
    torch.manual_seed(0)
    expected = stack().state_dict()
    for rank in run(3, only_the_first_has_values):
        assert rank.value["0.weight"].dtype == torch.float64
        torch.testing.assert_close(rank.value, expected, check_dtype=False)


def gathered_at_once(autocast):
    """The most units whose values exist, in forward and in backward, and the order of events."""
    buffers, counts, plain = [], [], transfers.Fetch.__init__

    def fetch(self, *args):
        plain(self, *args)
        buffers.append(weakref.ref(self._buffer.untyped_storage()))

    def count(*_):
        counts.append((sum(each() is not None for each in buffers), len(buffers)))

    gc.disable()
    transfers.Fetch.__init__ = fetch
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(8)))
    paceline.shard_model(model, model)
    for layer in model:
        layer[1].register_forward_hook(lambda _, __, out: (count(), out.register_hook(count))[0])
    saved = []
    for _ in range(2):
        buffers.clear(), counts.clear()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.ones(2, 6)).sum()
        saved = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (6, 6)]
        saved = sum(not t.is_meta for t in saved)
        loss.backward()
    own = sum(local(p).numel() > 0 and p.ndim == 2 for p in model.parameters())
    return counts, saved - 2 * own


@pytest.mark.parametrize("autocast", [False, True])
def test_a_rank_holds_one_unit_and_has_asked_for_the_next(autocast):
    for rank in run(2, gathered_at_once, autocast):
        counts, kept_for_backward = rank.value
        assert max(alive for alive, _ in counts) <= 3 and kept_for_backward <= 0
        assert [begun for _, begun in counts[:7]] == [*range(2, 9)]
        assert counts[-1][1] == 16


def with_a_slow_rank():
    model = build(Recipe(), "model")
    if dist.get_rank() == 1:
        model.blocks[0][1].register_forward_hook(lambda *_: time.sleep(0.05))
        model.blocks[1][1].register_full_backward_hook(lambda *_: time.sleep(0.05))
    model, loader = paceline.prepare(model, DataLoader(POINTS, 5), balance=False)
    for x, _, _ in loader:
        model(x).mean().backward()
    return process.current().ranks


def test_waiting_for_a_unit_is_not_counted_as_compute():
    quick, slow = run(2, with_a_slow_rank)[0].value
    assert quick.waiting_seconds > 0.6 * (slow.compute_seconds - quick.compute_seconds) > 0.3


def test_a_model_that_cannot_fit_is_refused_with_how_much_is_missing():
    ranks = launch(2, build, replace(Recipe(), memory=(5000, 6000)), "model")
    assert all("MemoryError: the model does not fit: " in rank.error for rank in ranks)
    assert all("of memory is missing" in rank.error for rank in ranks)


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= self.weight > 0
        return super().forward(x)


class Raw(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return x * self.scale


def sharded(model=None):
    model = model or mlp()
    return paceline.shard_model(model, [])


def penalised():
    model = sharded()
    (model(POINTS.x[:2].clone()).sum() + model[0].weight.square().sum()).backward()


def with_a_late_parameter():
    model = sharded()
    model.append(nn.Linear(3, 3))
    paceline.prepare(model, DataLoader(POINTS, 8))


def with_chosen_inputs():
    model = sharded()
    model(POINTS.x).mean().backward(inputs=[*model.parameters()])


def stale():
    model = sharded()
    loss = model(POINTS.x[:2].clone().requires_grad_()).sum()
    nn.init.zeros_(model[0].weight)
    loss.backward()


def coupled():
    model, loader = paceline.prepare(sharded(), DataLoader(POINTS, 8))
    for x, _, _ in loader:
        logits = model(x)
        (logits @ logits.T).logsumexp(1).mean().backward()


def on_other_paths():
    model = nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(4))
    with limited_memory([1e9, 2000]):
        paceline.shard_model(model, model)
    model[dist.get_rank()](torch.ones(6)).sum().backward()


def without_values():
    with torch.device("meta"):
        model = Raw()
    sharded(model)(torch.ones(6))


MISTAKES = {
    "a module of the model": lambda: paceline.shard_model(mlp(), [nn.Linear(1, 1)]),
    "is never called": lambda: paceline.shard_model(m := Routed(), [m.experts]),
    "must be a list of modules": lambda: paceline.shard_model(mlp(), nn.Linear),
    "the same units": lambda: paceline.shard_model(m := mlp(), m[: dist.get_rank()]),
    "does the work of DDP": lambda: sharded(DistributedDataParallel(mlp())),
    "cannot be wrapped in DDP": lambda: DistributedDataParallel(sharded())(POINTS.x[:2].clone()),
    "before prepare": lambda: sharded(paceline.prepare(mlp(), DataLoader(POINTS, 8))[0]),
    "Leave out pieces": lambda: paceline.prepare(sharded(), DataLoader(POINTS, 8), pieces=True),
    "sharded with its parameters": lambda: paceline.shard_optimizer(
        torch.optim.AdamW(sharded().parameters())
    ),
    "cannot be saved as it is": lambda: torch.save(sharded().state_dict(), "/dev/null"),
    "Apply shard_model to the whole model last": with_a_late_parameter,
    "that no other rank would hear of": penalised,
    "only with backward()": with_chosen_inputs,
    "modified by an inplace operation": stale,
    "the samples of a batch": coupled,
    "did not read the same values": lambda: sharded()[2 * dist.get_rank()].weight.sum(0).tolist(),
    "changes a parameter": lambda: sharded(Masked(6, 6))(torch.ones(6)),
    "still has no values": without_values,
    "called different parts": on_other_paths,
}


def make_mistake(message):
    MISTAKES[message]()


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused_by_name(message):
    ranks = launch(2, make_mistake, message)
    assert all(rank.exit_code for rank in ranks)
    assert any(message in rank.error for rank in ranks), ranks


def under_compile(use, whole):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3))).double()
    loader = DataLoader(torch.linspace(-1, 1, 48 * 6).view(-1, 6).double(), 8)
    if use:
        paceline.shard_model(model, model)
    for part in [model] if whole else model:
        part.compile(backend="aot_eager")
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.05), []
    if use:
        model, loader = paceline.prepare(model, loader)
    for x in loader:
        F.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            losses.append(model(torch.ones(1, 6).double()).sum().item())
    return losses


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_or_unit_gives_the_result_of_one_process(whole):
    (alone,) = run(1, under_compile, False, whole)
    for rank in run(2, under_compile, True, whole):
        assert rank.value == pytest.approx(alone.value, abs=1e-9)
