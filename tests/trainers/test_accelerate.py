"""Accelerate's own features, under shares that move."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paceline
from tests.runtime.scripts import Points, mlp
from tests.trainers.scripts import (
    BATCH,
    SAMPLES,
    Rows,
    accelerated,
    adamw,
    assert_same,
    both,
    mean,
    on_ranks,
    terminate_at,
    train,
)

CLASS_WEIGHTS = torch.arange(1.0, 4, dtype=torch.float64)


def by_class(logits, y):
    return F.cross_entropy(logits, y, CLASS_WEIGHTS)


def every_case():
    from accelerate import DataLoaderConfiguration as Loading

    cases = {
        "a dispatched stream": {"data": Rows},
        "a stream for each rank": {
            "data": Rows,
            "dataloader_config": Loading(dispatch_batches=False),
        },
        "a seedable sampler": {"dataloader_config": Loading(use_seedable_sampler=True)},
        "split batches": {"dataloader_config": Loading(split_batches=True), "accumulate": 1},
    }
    return {name: both(accelerated, **options) for name, options in cases.items()}


def test_these_scripts_give_the_stock_result_under_moving_shares():
    for name, (stock, ours) in on_ranks(2, every_case)[0].value.items():
        assert ours.moved, name
        assert ours.parameters.allclose(stock.parameters, rtol=0, atol=1e-9), name


def weighted(use, batch):
    import accelerate

    weight = {"weight": lambda batch: CLASS_WEIGHTS[batch[1]].sum()}
    accelerator = paceline.accelerate.Accelerator(**weight) if use else accelerate.Accelerator()
    model = mlp()
    model, optimizer, loader = accelerator.prepare(
        model, adamw(model), DataLoader(Points(80), batch)
    )
    for x, y, _ in loader:
        accelerator.backward(by_class(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return model, None


def test_a_weight_gives_the_gradient_of_the_whole_batch():
    ours = on_ranks(2, train, weighted, True, 4)[0].value
    assert ours.moved
    assert_same(on_ranks(1, train, weighted, False, 8)[0].value, ours)


def resuming_itself(use, folder, *, resume=False, look=False, zipped=False):
    import accelerate

    loading = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    kind = paceline.accelerate.Accelerator if use else accelerate.Accelerator
    accelerator, model = kind(dataloader_config=loading), mlp()
    loaders = [DataLoader(Points(SAMPLES), BATCH, shuffle=True) for _ in range(2)]
    model, optimizer, other, loader = accelerator.prepare(model, adamw(model), *loaders)
    if look:  # An evaluation that forgets model.eval(), and a look at a batch.
        for x, _, _ in other:
            with torch.no_grad():
                model(x)
        next(iter(loader))
    if resume:
        accelerator.load_state(folder / "own")
    for epoch in range(int(resume), 3):
        active = accelerator.skip_first_batches(loader, 5) if resume and epoch == 1 else loader
        active.set_epoch(epoch)
        for number, batches in enumerate(zip(*[active, other][: 1 + zipped], strict=True), start=1):
            accelerator.backward(sum(mean(model(x), y) for x, y, _ in batches))
            optimizer.step()
            optimizer.zero_grad()
            if (epoch, number) == (1, 5) and not resume:
                accelerator.save_state(folder / "own")
    accelerator.wait_for_everyone()
    return model, None


def own_ways(folder):
    ways = [{}, {"resume": True}, {"look": True}, {"zipped": True}]
    return [both(resuming_itself, folder, **options) for options in ways]


def test_a_script_that_saves_resumes_looks_or_zips_by_itself(tmp_path):
    first, _ = on_ranks(2, own_ways, tmp_path)
    for stock, ours in first.value:
        assert_same(stock, ours)
    assert all(ours.lent for _, ours in first.value)
    assert_same(first.value[0][0], first.value[1][1])


def test_a_script_that_counts_its_own_epochs_is_told_that_it_will_not_resume(tmp_path):
    job = tmp_path / "job"
    first, _ = on_ranks(2, train, resuming_itself, True, tmp_path, folder=job)
    assert len(first.logged("will not resume by itself: the script does not loop over")) == 1
    assert not job.exists() and first.value.progress["saved_step"] is None


def loading_what_the_main_process_saved(folder):
    accelerator, model = paceline.accelerate.Accelerator(), mlp()
    accelerator.prepare(model, adamw(model), DataLoader(Points(), BATCH))
    if accelerator.is_main_process:
        accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)


def test_a_state_that_one_rank_saved_is_not_taken_for_a_resize(tmp_path):
    assert not on_ranks(2, loading_what_the_main_process_saved, tmp_path)[0].logged("has changed")


def forgetting_its_schedule(use):
    accelerator, model = paceline.accelerate.Accelerator(), mlp()
    torch.optim.lr_scheduler.StepLR(optimizer := adamw(model), 1)
    model, _, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), BATCH))
    return model, [len(list(loader)) for _ in accelerator.epochs(1)]


def test_no_checkpoint_is_saved_that_would_lack_a_schedule(tmp_path):
    (alone,) = on_ranks(1, train, forgetting_its_schedule, True, folder=tmp_path)
    assert alone.logged("was not given to accelerator.prepare")


def test_a_dispatched_stream_resumes_and_is_padded_as_before(tmp_path):
    stock = on_ranks(3, train, accelerated, False, data=Rows)[0].value
    job, options = (3, train, accelerated, True), {"folder": tmp_path, "data": Rows}
    on_ranks(*job, fault=terminate_at(9), must_succeed=False, **options)
    assert_same(stock, on_ranks(*job, **options)[0].value)


class Jittered(Points):
    def __getitem__(self, index):
        x, y, _ = super().__getitem__(index)
        return x + torch.rand(1 + index % 2).sum(), y, index


def noisy(use, workers):
    """The loader and the loop draw from one generator, as in a diffusion model's script."""
    import accelerate

    accelerator = paceline.accelerate.Accelerator() if use else accelerate.Accelerator()
    loader = DataLoader(Jittered(SAMPLES), BATCH, shuffle=True, num_workers=workers)
    model, optimizer, loader = accelerator.prepare(model := mlp(), adamw(model), loader)
    for _ in accelerator.epochs(2) if use else range(2):
        for x, y, _ in loader:
            accelerator.backward(mean(model(x + torch.randn_like(x)), y))
            optimizer.step()
            optimizer.zero_grad()
    return model, None


@pytest.mark.parametrize("workers", [0, 1])
def test_augmentation_and_noise_are_the_stock_runs(workers):
    stock, ours = on_ranks(2, both, noisy, workers)[0].value
    assert ours.lent
    assert_same(stock, ours)


def test_a_stop_keeps_the_augmentation_of_the_batch_that_was_loaded_early(tmp_path):
    stock = on_ranks(2, train, noisy, False, 0)[0].value
    on_ranks(2, train, noisy, True, 0, folder=tmp_path, fault=terminate_at(4), must_succeed=False)
    assert_same(stock, on_ranks(2, train, noisy, True, 0, folder=tmp_path)[0].value)
