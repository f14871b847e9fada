"""A loss passes as a sum over samples only if dividing its batch keeps the gradient."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.data import DataLoader

import paceline
from paceline.guards.mixing import Replay
from paceline.hardware import devices
from paceline.lending.calls import UnfitError
from tests.runtime.ranks import run
from tests.runtime.scripts import Points, fit, mlp

SAMPLES = 12


def each(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def without_first_class(y):
    return y.masked_fill(y == 0, -100)


def filled_in_place(model, x, y):
    table = torch.zeros(len(x), 4, dtype=x.dtype)
    table[:, 1:] = model(x.mul_(2))
    return F.cross_entropy(table, y)


def logged(model, x, y):
    loss = each(model, x, y).mean()
    assert loss.isfinite() and loss.item() > 0
    return loss / 4


def advantages(model, x, y):
    losses = each(model, x, y)
    return (losses * (losses - losses.mean()).detach()).mean()


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0).detach()


class Attending(nn.Module):
    def forward(self, x):
        return (x @ x.T).softmax(1) @ x


APART = {
    "a mean": lambda *given: each(*given).mean(),
    "focal": lambda *given: (each(*given) * each(*given).detach().sigmoid()).mean(),
    "two views": lambda m, x, y: F.mse_loss(m(x), m(x.flip(1)).detach()),
    "noise": lambda m, x, y: each(m, x + torch.randn_like(x), y).mean(),
    "a penalty": lambda m, x, y: (
        each(m, x, y).mean() + sum(p.square().sum() for p in m.parameters())
    ),
    "a shift that cancels": lambda m, x, y: F.cross_entropy(m(x) - m(x).max().detach(), y),
    "in place": filled_in_place,
    "logged": logged,
}
MIXED = {
    "advantages": advantages,
    "the hardest half": lambda *given: each(*given).topk(len(given[1]) // 2).values.mean(),
    "scaled by its spread": lambda *given: each(*given).mean() / each(*given).detach().std(),
    "inputs centred": lambda m, x, y: each(m, x - x.mean(0), y).mean(),
    "mixup": lambda m, x, y: each(m, 0.7 * x + 0.3 * x.flip(0), y).mean(),
    "classes balanced": lambda m, x, y: (each(m, x, y) / (y[:, None] == y).double().mean(1)).mean(),
    "by token": lambda m, x, y: F.cross_entropy(m(x), without_first_class(y)),
    "a layer that centres": APART["a mean"],
    "a layer that attends": APART["a mean"],
}
LAYERS = {"a layer that centres": Centred, "a layer that attends": Attending}
ON_THE_HOST = {
    "item": lambda *given: each(*given).mean() / each(*given).max().item(),
    "NumPy": lambda m, x, y: each(m, x - torch.from_numpy(x.numpy().mean(0)), y).mean(),
    "a list": lambda m, x, y: each(m, x, y).mean() * (1 / (0.5 + sum(y.tolist()))),
    "picked": lambda m, x, y: each(m, x, y)[y > 0].mean(),
}


def setting(name="", layer=nn.Tanh):
    torch.manual_seed(0)
    points = Points(SAMPLES)
    points.y[-1] = 1
    return mlp(LAYERS.get(name, layer)()), points.x, points.y


def mixes(loss, model, x, y, weight=None):
    replay = Replay([model], None, devices.of(x.device), weight)
    replay.start([x, y])
    try:
        return replay.mixes(loss(model, x, y), len(x), surely=True)
    finally:
        replay.drop()


def is_kept_by_dividing(name):
    def gradient(ranks):
        model, x, y = setting(name)
        pairs = zip(x.chunk(ranks), y.chunk(ranks), strict=True)
        loss = (APART | MIXED | ON_THE_HOST)[name]
        total = sum(loss(model, x.clone(), y) for x, y in pairs) / ranks
        return torch.autograd.grad(total, model[0].weight)[0]

    return torch.allclose(gradient(1), gradient(3))


@pytest.mark.parametrize("name", APART | MIXED)
def test_the_numbers_tell_what_dividing_would_change(name):
    assert name == "noise" or is_kept_by_dividing(name) == (name in APART)
    assert mixes((APART | MIXED)[name], *setting(name)) == (name in MIXED)


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_what_cannot_be_computed_again_does_not_pass(name):
    assert not is_kept_by_dividing(name)
    with pytest.raises(UnfitError):
        mixes(ON_THE_HOST[name], *setting())
    assert "numpy" not in vars(torch.Tensor)


def test_what_a_hook_has_kept_stays_that_of_the_scripts_own_call():
    (model, x, y), kept = setting(), []
    model[0].register_forward_hook(lambda _, __, output: kept.append(output))
    with pytest.raises(UnfitError, match="has hooks"):
        mixes(APART["a mean"], model, x, y)
    assert len(kept) == 1


@pytest.mark.parametrize("masks", [True, False])
def test_padding_that_counts_joins_the_samples_which_set_its_width(masks):
    _, _, y = setting()
    mask = torch.arange(9) < torch.randint(2, 9, (SAMPLES, 1))
    tokens, model = torch.randint(2, 7, mask.shape) * mask, nn.Embedding(7, 3)
    replay = Replay([model], None, devices.of(y.device), None)
    replay.may_pad = True
    replay.start([tokens, mask, y])
    loss = F.cross_entropy((model(tokens) * (mask[..., None] if masks else 1)).sum(1), y)
    assert replay.mixes(loss, SAMPLES, surely=False) != masks


def test_a_mean_over_tokens_passes_with_its_weight():
    assert not mixes(MIXED["by token"], *setting(), weight=lambda batch: (batch[1] > 0).sum())


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(8)])
def test_masks_and_statistics_are_held_still_and_no_trace_is_left(layer):
    def after(watched):
        model, x, y = setting(layer=layer)
        loss = APART["noise"]
        assert not mixes(loss, model, x, y) if watched else loss(model, x, y)
        return model.state_dict(), torch.rand(3)

    torch.testing.assert_close(after(True), after(False), rtol=0, atol=0)


def test_under_autocast_a_small_gap_is_in_doubt():
    model, x, y = setting()
    casting, given = torch.autocast("cpu", torch.bfloat16), (model.float(), x.float(), y)
    assert not mixes(casting(APART["a mean"]), *given)
    assert mixes(casting(MIXED["scaled by its spread"]), *given)
    with pytest.raises(UnfitError, match="rounds coarsely"):
        mixes(casting(lambda *given: each(*given).mean() + advantages(*given) / 50), *given)


def is_watched_after_a_look():
    _, loader = paceline.prepare(mlp(), DataLoader(Points(), 16))
    next(iter(loader))
    return bool(_get_current_dispatch_mode_stack())


def test_a_look_at_a_batch_leaves_torch_as_it_was():
    assert [rank.value for rank in run(2, is_watched_after_a_look)] == [False, False]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        return x * self.calls.add_(1).rsqrt()


def in_units(middle):
    model = mlp(middle())
    for unit in (model[0], model[2], model) if paceline.init().size > 1 else ():
        fully_shard(unit, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


def sharded(middle):
    weights, _ = fit(paceline.prepare, model=functools.partial(in_units, middle))
    return {name: getattr(t, "full_tensor", t.clone)() for name, t in weights.items()}


def test_a_replay_that_is_broken_off_leaves_a_sharded_model_to_train_on():
    torch.testing.assert_close(*(run(size, sharded, Counting)[0].value for size in (2, 1)))


def is_refused_under_fsdp():
    with pytest.raises(RuntimeError, match="mixes the samples"):
        sharded(Centred)


def test_mixing_is_found_under_fsdp():
    run(2, is_refused_under_fsdp)


def updates_before_the_stop(name):
    updates = []
    register_optimizer_step_post_hook(lambda *_: updates.append(None))
    with pytest.raises(RuntimeError) as raised:
        fit(paceline.prepare, model=lambda: setting(name)[0], loss=MIXED[name], options={})
    return len(updates), str(raised.value)


@pytest.mark.parametrize("name", ["inputs centred", "a layer that centres"])
def test_a_script_of_one_process_stops_before_its_first_update(name):
    first, second = (rank.value for rank in run(2, updates_before_the_stop, name))
    assert first[0] == second[0] == 0
    assert "mixes the samples" in first[1] and "wrap the model in DDP" in first[1]
