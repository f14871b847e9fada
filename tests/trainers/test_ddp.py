"""A DDP script keeps its meaning: its options, its samples and its loss."""

import copy
import functools
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from paceline.reporting import process
from paceline.sampling import order
from tests.runtime.scripts import Points, mlp
from tests.trainers.scripts import (
    BATCH,
    SAMPLES,
    Rows,
    adamw,
    assert_same,
    both,
    ddp,
    mean,
    on_ranks,
    train,
)


class OwnSampler:
    """Every rank shuffles alike with Python's generator, and keeps its part."""

    def __iter__(self):
        return iter(random.sample(range(69), 69)[dist.get_rank() :: 3])

    def __len__(self):
        return 23


def own_sampler():
    random.seed(0)
    return DataLoader(Points(SAMPLES), BATCH, sampler=OwnSampler())


def own_seed():
    generator = torch.Generator().manual_seed(dist.get_rank())
    return DataLoader(Points(24), BATCH, shuffle=True, generator=generator)


def unequal_batches():
    rank = dist.get_rank()
    ends = [0, *range(3 + rank, 20, 4), 23]
    own = [*range(rank, 69, 3)]
    batches = [own[start:end] for start, end in itertools.pairwise(ends)]
    return DataLoader(Points(SAMPLES), batch_sampler=batches[:5])


def with_workers():
    points = Points(SAMPLES)
    return DataLoader(points, BATCH, sampler=DistributedSampler(points), num_workers=1)


def in_short_windows():
    order.WINDOW, order._GATHERED = 20, 6
    points = Points(SAMPLES)
    return DataLoader(points, BATCH, sampler=DistributedSampler(points, drop_last=True))


def gathering(logits, y):
    dist.all_gather([torch.empty_like(y) for _ in range(3)], y)
    return mean(logits, y)


def normalised(model):
    norm = nn.BatchNorm1d(6, affine=False, track_running_stats=False)
    return DistributedDataParallel(nn.Sequential(norm, model))


def with_a_penalty(model):
    model.register_forward_hook(lambda *_: PENALTY.append(model[0].weight.square().sum()))
    return DistributedDataParallel(model)


PENALTY = []
MOVING = {
    "accumulation under no_sync": {"accumulate": 2},
    "a sampler of its own": {"loader": own_sampler},
    "a shuffle of its own": {"loader": own_seed},
    "loader workers": {"loader": with_workers},
    "a stream for each rank": {"loader": lambda: DataLoader(Rows(own=True), BATCH)},
    "DDP's options": {
        "wrap": functools.partial(
            DistributedDataParallel,
            bucket_cap_mb=0.0002,
            gradient_as_bucket_view=True,
            find_unused_parameters=True,
        )
    },
    "a compiled DDP": {
        "wrap": lambda m: torch.compile(DistributedDataParallel(m), backend="eager")
    },
    "a sum": {"loss": functools.partial(F.cross_entropy, reduction="sum")},
    "a sum over a fixed size": {"loss": lambda out, y: (out[:, 0] - y).square().sum() / BATCH},
    "a sum over the batch's length": {"loss": lambda out, y: (out[:, 0] - y).abs().sum() / len(y)},
    "two means": {"loss": lambda out, y: mean(out, y) + 0.1 * F.mse_loss(out[:, 0], y.double())},
    "label smoothing": {"loss": functools.partial(F.cross_entropy, label_smoothing=0.1)},
    "a penalty on the weights": {
        "wrap": with_a_penalty,
        "loss": lambda out, y: mean(out, y) + 0.01 * PENALTY.pop(),
    },
    "the mean of a sum": {"loss": lambda out, y: out.square().sum().mean()},
    "a long epoch": {"loader": in_short_windows},
}
EVEN = {
    "is not a plain mean": {"loss": lambda out, y: F.cross_entropy(out, y, torch.arange(1.0, 4))},
    "not a plain mean over": {"loss": lambda out, y: mean(out / out.std().item(), y)},
    "goes through sqrt": {"loss": lambda out, y: mean(out, y).sqrt()},
    "goes through mm": {"loss": lambda out, y: mean(out @ out.T, torch.arange(len(y)))},
    "goes through mean": {"loss": lambda out, y: mean(out - out.detach().mean(0), y)},
    "goes through native_batch_norm": {"wrap": normalised},
    "torch.compile or a custom": {"loss": torch.compile(mean, backend="aot_eager")},
    "gathers a row for each sample": {"loss": gathering},
}


def every_case(cases):
    return {name: both(ddp, **options) for name, options in globals()[cases].items()}


def test_these_scripts_give_ddps_result_under_moving_shares():
    first, *_ = ranks = on_ranks(3, every_case, "MOVING")
    assert not first.logged("stay even")
    for rank in ranks:
        for name, (stock, ours) in rank.value.items():
            assert ours.moved, name
            assert ours.parameters.allclose(stock.parameters, rtol=0, atol=1e-9), name


def test_a_loss_that_uneven_shares_would_change_keeps_them_even_and_says_so_once():
    first, *_ = on_ranks(3, every_case, "EVEN")
    told = first.logged("so the shares stay even")
    for (cause, (stock, ours)), line in zip(first.value.items(), told, strict=True):
        assert cause in line and not ours.moved and not ours.progress["balanced"]
        assert_same(stock, ours)


def test_ranks_with_unequal_batches_are_weighed_alike_as_ddp_does():
    assert_same(*on_ranks(3, both, ddp, loader=unequal_batches)[0].value)


def mean_and_sum(logits, y):
    return mean(logits, y) + logits.square().sum()


def divided_early(logits, y):
    return (F.cross_entropy(logits, y, reduction="none") / len(y)).sum()


@pytest.mark.parametrize(
    ("loss", "fault"),
    [(mean_and_sum, "adds a sum over samples to a mean"), (divided_early, "is neither a mean")],
)
def test_what_only_uneven_shares_show_is_refused_before_the_first_uneven_update(loss, fault):
    for rank in on_ranks(3, train, ddp, True, loss=loss, must_succeed=False):
        assert f"the loss {fault}" in rank.error


def coupled_from_step(first):
    steps = itertools.count(1)

    def loss(logits, y):
        return mean(logits, y) + (logits.mean(0).square().sum() if next(steps) >= first else 0)

    return train(ddp, True, loss=loss)


def test_a_term_that_starts_late_brings_back_even_shares_and_names_the_step():
    first, _ = on_ranks(2, coupled_from_step, 12)
    assert first.logged("From step 9, the result may differ")
    assert first.value.moved and set(first.value.shares[18:]) <= {(4, 4), (3, 3)}


def by_hand(use, *, kind):
    points, model, other = Points(SAMPLES), *(DistributedDataParallel(mlp()) for _ in range(2))
    whole = nn.ModuleList([model, other])
    loader = DataLoader(points, BATCH, sampler=DistributedSampler(points), drop_last=True)
    optimizer = adamw(whole)
    if use:
        _, loader = paceline.prepare([model, other] if kind == "two models" else model, loader)
    for _ in range(3):
        batches = iter(loader)
        if kind == "prefetching":
            batches = iter_ahead(batches)
        for number, (x, y, _) in enumerate(batches):
            model.require_backward_grad_sync = kind != "the flag" or number % 2 == 0
            if kind == "a second loss":
                model(x).square().mean().backward()
            logits = model(x) + other(x) if "two" in kind else model(x)
            mean(logits, y).backward()
            if model.require_backward_grad_sync:
                optimizer.step()
                optimizer.zero_grad()
    assert isinstance(copy.deepcopy(model), DistributedDataParallel)
    assert next(iter(model.state_dict())) == "module.0.weight"
    return whole, None


def iter_ahead(batches):
    ahead = next(batches)
    for batch in batches:
        yield ahead
        ahead = batch
    yield ahead


def every_kind():
    kinds = "the flag", "two models", "one of two models", "prefetching", "a second loss"
    return [both(by_hand, kind=kind) for kind in kinds]


def test_loops_that_steer_ddp_by_hand():
    first, _ = on_ranks(2, every_kind)
    for stock, ours in first.value:
        assert_same(stock, ours)
    assert [ours.moved for _, ours in first.value] == [True, True, False, False, False]
    assert first.logged("averaged evenly by a DDP of the script's own")
    assert first.logged("a batch has several backward passes")
    assert first.logged("not seen to come from the tensors of the batch drawn last")


def options_kept_and_refused():
    points = Points(SAMPLES)

    def prepared(model=mlp, hook=None, state=None, **options):
        wrapped = DistributedDataParallel(model(), **options)
        if hook:
            wrapped.register_comm_hook(state, hook)
        loader = DataLoader(points, BATCH, sampler=DistributedSampler(points))
        model, loader = paceline.prepare(wrapped, loader)
        assert model is wrapped
        with model.join():
            for x, y, _ in loader:
                model.zero_grad()
                mean(model(x), y).backward()
        return model

    def ignoring():
        model = mlp()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
        return model

    gradient = prepared(hook=default_hooks.fp16_compress_hook).module[0].weight.grad
    assert gradient.equal(gradient.half().double())
    prepared(bucket_cap_mb=3)
    assert process.current().allreduce["bucket_bytes"] == 3 * 2**20
    with pytest.raises(ValueError, match="call register_comm_hook before"):
        prepared().register_comm_hook(None, default_hooks.allreduce_hook)
    with pytest.raises(ValueError, match="the communication hook powerSGD_hook"):
        prepared(hook=powerSGD_hook.powerSGD_hook, state=powerSGD_hook.PowerSGDState(None))
    with pytest.raises(ValueError, match="parameters or buffers to ignore"):
        prepared(ignoring)
    with pytest.raises(ValueError, match="a process_group of only some ranks"):
        prepared(process_group=dist.new_subgroups(1)[0])
    normed = functools.partial(mlp, nn.BatchNorm1d(8))
    return [
        prepared(normed, broadcast_buffers=shared).module[1].running_mean.clone()
        for shared in (True, False)
    ]


def test_ddps_options_are_kept_or_refused_by_name():
    first, second = (rank.value for rank in on_ranks(2, options_kept_and_refused))
    assert first[0].equal(second[0]) and not first[1].equal(second[1])
