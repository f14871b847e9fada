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
    "a mean by class": {"loss": lambda out, y: F.cross_entropy(out, y, torch.arange(1.0, 4))},
    "a contrastive loss": {"loss": lambda out, y: mean(out @ out.T, torch.arange(len(y)))},
    "a compiled loss": {"loss": torch.compile(mean, backend="aot_eager")},
    "a loss that gathers": {"loss": gathering},
    "BatchNorm": {"wrap": normalised},
    "a long epoch": {"loader": in_short_windows},
}


def every_case():
    return {name: both(ddp, **options) for name, options in MOVING.items()}


def test_these_scripts_keep_their_batches_lend_rows_and_give_ddps_result():
    first, *_ = ranks = on_ranks(3, every_case)
    assert not first.logged("stay even")
    for rank in ranks:
        for name, (stock, ours) in rank.value.items():
            assert ours.lent and not ours.dealt, name
            assert ours.parameters.allclose(stock.parameters, rtol=0, atol=1e-9), name


def test_ranks_with_unequal_batches_are_weighed_alike_as_ddp_does():
    assert_same(*on_ranks(3, both, ddp, loader=unequal_batches)[0].value)


def test_with_balance_off_or_a_weight_no_row_is_lent():
    held = on_ranks(2, train, ddp, True, options={"balance": False})[0].value
    stock, dealt = on_ranks(2, both, ddp, options={"weight": samples_in})[0].value
    assert not held.moved and dealt.dealt and not dealt.lent
    assert_same(stock, dealt)


class Prefetching(DataLoader):
    def __iter__(self):
        return iter_ahead(super().__iter__())


def with_any_loader(use):
    points, model = Points(SAMPLES), DistributedDataParallel(mlp())
    loader = Prefetching(points, BATCH, sampler=DistributedSampler(points))
    if use:
        assert paceline.prepare(model, loader) == (model, loader)
    optimizer = adamw(model)
    for x, y, _ in itertools.chain(loader, loader):
        mean(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, None


def test_a_loader_that_cannot_be_taken_over_is_left_as_it_is_and_rows_are_lent():
    first, _ = on_ranks(2, both, with_any_loader)
    assert_same(*first.value)
    assert first.value[1].lent and first.logged("cannot be checkpointed: Prefetching has its own")


def samples_in(batch):
    return len(batch[0])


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
        assert ours.lent
    assert not first.logged("stay even")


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
