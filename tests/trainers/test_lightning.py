"""Lightning's own features, under shares that move."""

import functools

import pytest
from torch.utils.data import DataLoader

from tests.runtime.scripts import Points
from tests.trainers.scripts import (
    BATCH,
    SAMPLES,
    Rows,
    assert_same,
    both,
    lightning,
    on_ranks,
    terminate_at,
    train,
)


def stream():
    return DataLoader(Rows(own=True), BATCH)


MOVING = {
    "a stream": {"data": stream},
    "limits": {"limit_train_batches": 5, "max_steps": 8, "val_check_interval": 3},
    "clipping": {"gradient_clip_val": 0.1, "accumulate_grad_batches": 1},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
}


def every_case(folder):
    return {name: both(lightning, folder, **options) for name, options in MOVING.items()}


def test_these_trainers_give_the_stock_result_under_moving_shares(tmp_path):
    for name, (stock, ours) in on_ranks(2, every_case, tmp_path)[0].value.items():
        assert ours.moved, name
        assert ours.parameters.allclose(stock.parameters, rtol=0, atol=1e-9), name
        assert ours.extra[1] == pytest.approx(stock.extra[1]), name


def test_lightnings_older_name(tmp_path):
    stock, ours = on_ranks(2, both, lightning, tmp_path, package="pytorch_lightning")[0].value
    assert ours.moved
    assert_same(stock, ours)


def left_alone(folder):
    def two_loaders():
        return [DataLoader(Points(SAMPLES), BATCH), DataLoader(Points(SAMPLES), BATCH)]

    return both(lightning, folder, manual=True), both(lightning, folder, data=two_loaders)


def test_a_loop_that_cannot_be_taken_over_keeps_its_loader(tmp_path):
    first, _ = on_ranks(2, left_alone, tmp_path)
    causes, told = ("steps its optimisers itself", "several loaders"), first.logged("own loader")
    for (stock, ours), cause, line in zip(first.value, causes, told, strict=True):
        assert cause in line and not ours.shares and ours.progress["step"]
        assert_same(stock, ours)
    assert [ours.moved for _, ours in first.value] == [False, True]
    assert len(first.logged("runs backward inside its own call, so the shares stay even")) == 1


def saving(folder, **when):
    from lightning.pytorch.callbacks import ModelCheckpoint

    return [ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)]


def from_its_own_checkpoints(folder):
    resumed = []
    for use in (False, True):
        for when, step in (({"every_n_train_steps": 7}, 7), ({}, 5)):
            own = folder / f"{use}-{step}"
            whole = train(lightning, use, folder, callbacks=functools.partial(saving, own, **when))
            resumed.append(train(lightning, True, folder, resume=own / f"step={step}.ckpt"))
    return whole, resumed, train(lightning, False, folder, resume=own / "step=5.ckpt")


def test_ckpt_path_resumes_exactly_in_mid_epoch_and_between_epochs(tmp_path):
    whole, ours, stock = on_ranks(2, from_its_own_checkpoints, tmp_path)[0].value
    for each in (*ours, stock):
        assert_same(whole, each)


@pytest.mark.parametrize(("step", "options"), [(9, {}), (12, {"data": stream})])
def test_a_stop_at_an_epochs_end_or_in_a_stream(tmp_path, step, options):
    stock = on_ranks(2, train, lightning, False, tmp_path, **options)[0].value
    job = (2, train, lightning, True, tmp_path)
    on_ranks(*job, fault=terminate_at(step), must_succeed=False, **options)
    resumed = on_ranks(*job, **options)[0].value
    assert resumed.progress["resumed_step"] in (step, step + 1)
    assert_same(stock, resumed)
