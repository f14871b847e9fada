"""A script whose batch size is each rank's is resized as if undisturbed, or not at all."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from paceline.reporting import process
from tests.runtime.scripts import Points, mlp
from tests.runtime.test_mixing import Centred
from tests.trainers.scripts import (
    BATCH,
    TOLERANCES,
    Rows,
    accelerated,
    adamw,
    assert_same,
    ddp,
    lightning,
    mean,
    on_ranks,
    terminate_at,
    train,
    trainer,
)

MAY_CHANGE = {"PACELINE_BATCH_MAY_CHANGE": 1}


def counting_its_steps(use, *, divides=False):
    """Its length and its schedule follow from the loader's, and so from the number of ranks."""
    model, points = DistributedDataParallel(mlp()), Points(72)
    batch = 3 * BATCH // dist.get_world_size() if divides else BATCH
    loader = DataLoader(points, batch, sampler=DistributedSampler(points))
    optimizer, steps = adamw(model), 3 * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    model, loader = paceline.prepare(model, loader)
    paceline.checkpoint(loader, {"optimizer": optimizer, "schedule": schedule})
    for x, y, _ in loader.steps(steps):
        optimizer.zero_grad()
        mean(model(x), y).backward()
        optimizer.step()
        schedule.step()
    return model, None


def making_up_for_ranks(use, way, folder):
    batches = 2 // int(os.environ["WORLD_SIZE"])
    if way == "ddp":
        return ddp(use, accumulate=batches)
    return lightning(use, folder, accumulate_grad_batches=batches)


def own_rows():
    return DataLoader(Rows(own=True), BATCH)


def stopped(ranks, *job, **options):
    ended = on_ranks(ranks, train, *job, fault=terminate_at(2), must_succeed=False, **options)
    assert [rank.exit_code for rank in ended] == [143] * ranks, ended
    return ended


@pytest.mark.parametrize("divides", [False, True])
def test_a_ddp_script_keeps_its_batch_schedule_and_length_through_two_resizes(tmp_path, divides):
    job, options = (counting_its_steps, True), {"divides": divides}
    whole = on_ranks(3, train, *job, **options)[0].value
    stopped(3, *job, folder=tmp_path, **options)
    stopped(2, *job, folder=tmp_path, **options)
    (last,) = on_ranks(1, train, *job, folder=tmp_path, **options)
    assert last.value.progress["resumed_step"] == 6
    assert_same(whole, last.value)


def test_a_ddp_script_may_ask_for_its_own_batches(tmp_path):
    stopped(3, ddp, True, folder=tmp_path)
    first, _ = on_ranks(2, train, ddp, True, folder=tmp_path, variables=MAY_CHANGE)
    assert first.logged(f"the global batch has changed from 3 x {BATCH} to 2 x {BATCH}")
    assert [*map(sum, first.value.shares[:4])] == [3 * BATCH] * 3 + [2 * BATCH]


def test_a_batch_that_cannot_be_kept_is_announced_and_then_refused(tmp_path):
    job, options = (ddp, True), {"folder": tmp_path, "loader": own_rows}
    first, _ = stopped(2, *job, variables={"PACELINE_ELASTIC": 1}, **options)
    assert first.logged("will not resume by itself at another size")
    (refused,) = on_ranks(1, train, *job, must_succeed=False, **options)
    assert "batches depend on the number of ranks. Resume with 2 ranks" in refused.error
    resumed, _ = on_ranks(2, train, *job, **options)
    assert resumed.value.progress["resumed_step"] == 3
    assert_same(on_ranks(2, train, ddp, False, loader=own_rows)[0].value, resumed.value)


def test_a_script_that_makes_up_for_fewer_ranks_stops_before_it_updates(tmp_path):
    job, folder = (making_up_for_ranks, True, "ddp", None), tmp_path
    stopped(2, *job, folder=folder)
    (refused,) = on_ranks(1, train, *job, folder=folder, must_succeed=False)
    assert "for an update, and took 1. Resume with 2 ranks" in refused.error
    (asked,) = on_ranks(1, train, *job, folder=folder, variables=MAY_CHANGE)
    assert asked.value.progress["resumed_step"] == 3


def test_lightning_gets_its_earlier_accumulation_back(tmp_path):
    job, folder = (making_up_for_ranks, True, "lightning", tmp_path / "output"), tmp_path / "saves"
    stopped(2, *job, folder=folder)
    (resumed,) = on_ranks(1, train, *job, folder=folder)
    assert_same(on_ranks(2, train, *job)[0].value, resumed.value)


def summed(logits, y):
    return F.cross_entropy(logits, y, reduction="sum")


def contrastive(logits, _):
    return F.cross_entropy(logits @ logits.T, torch.arange(len(logits)))


def with_batch_norm(model):
    return DistributedDataParallel(nn.Sequential(model, nn.BatchNorm1d(model[-1].out_features)))


def scaled_by_its_spread(logits, y):
    return mean(logits / logits.detach().std(), y)


def with_centring(model):
    return DistributedDataParallel(nn.Sequential(Centred(), model))


def with_own_loss(use, folder, loss, *, divides=False):
    import transformers

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            return loss(model(inputs["input_ids"]).logits[:, 1], None)

    batch = 2 * BATCH // int(os.environ["WORLD_SIZE"]) if divides else BATCH
    return trainer(use, folder, kind=lambda: Own, per_device_train_batch_size=batch)


def with_all_negatives(logits, _):
    everyones = [torch.empty_like(logits) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, logits.detach().contiguous())
    return (logits @ torch.cat(everyones).T).logsumexp(1).mean()


@pytest.mark.parametrize(
    ("script", "options", "reason"),
    [
        (ddp, {"loss": summed}, "its loss is a sum"),
        (ddp, {"wrap": with_batch_norm}, "BatchNorm takes its statistics from each rank's batch"),
        (accelerated, {"loss": contrastive}, "its loss mixes the samples"),
        (ddp, {"loss": scaled_by_its_spread}, "its loss mixes the samples"),
        (ddp, {"wrap": with_centring}, "its loss mixes the samples"),
        (with_own_loss, {"loss": with_all_negatives}, "its step gathers the other ranks' rows"),
    ],
)
def test_a_loss_that_a_resize_would_change_is_announced_and_then_refused(
    tmp_path, script, options, reason
):
    job, options = (script, True, tmp_path / "output"), options | {"folder": tmp_path / "saves"}
    first, _ = stopped(2, *job, variables={"PACELINE_ELASTIC": 1}, **options)
    assert first.logged(f"will not resume by itself at another size, since {reason}")
    (refused,) = on_ranks(1, train, *job, must_succeed=False, **options)
    assert f"since {reason}" in refused.error and "Resume with 2 ranks" in refused.error


def test_a_divisor_that_stays_as_the_batch_grows_stops_the_resized_run(tmp_path):
    job, options = (ddp, True), {"loss": over_the_first_batch, "folder": tmp_path}
    stopped(2, *job, **options)
    (refused,) = on_ranks(1, train, *job, must_succeed=False, **options)
    assert "divides by something other than the batch's size" in refused.error
    resumed, _ = on_ranks(2, train, *job, **options)
    assert resumed.value.progress["resumed_step"] == 3


def over_the_first_batch(logits, y):
    return summed(logits, y) / BATCH


def test_the_trainer_keeps_its_micro_batches_and_so_any_loss(tmp_path):
    job, folder = (with_own_loss, True, tmp_path / "output", contrastive), tmp_path / "saves"
    stopped(2, *job, folder=folder)
    (resumed,) = on_ranks(1, train, *job, folder=folder)
    assert_same(on_ranks(2, train, *job)[0].value, resumed.value, TOLERANCES["trainer"])


def test_a_trainer_whose_script_resizes_its_micro_batches_must_have_a_mean(tmp_path):
    job = with_own_loss, True, tmp_path / "output", contrastive
    options = {"divides": True, "folder": tmp_path / "saves"}
    stopped(2, *job, **options)
    (refused,) = on_ranks(1, train, *job, must_succeed=False, **options)
    assert "its loss mixes the samples" in refused.error


def moves_and_has_fixed_size():
    return train(ddp, True).moved, process.current().has_fixed_size


def test_rows_that_are_lent_do_not_count_against_a_mean(tmp_path):
    job = {"folder": tmp_path, "variables": {"PACELINE_ELASTIC": 1}}
    assert {rank.value for rank in on_ranks(3, moves_and_has_fixed_size, **job)} == {(True, False)}
