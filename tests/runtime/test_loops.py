"""What real loops need: pieces, a step budget, a last save, and several models."""

import itertools
import os
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from paceline.common import shutdown
from paceline.sampling.memory import Memory
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, Stream, mlp, plain, shuffle_shares

CLASS_WEIGHTS = torch.tensor([0.0, 1.0, 3.0], dtype=torch.float64)


def vector(*models):
    return nn.utils.parameters_to_vector(nn.ModuleList(models).parameters()).detach()


def in_pieces(use, *, data=Points, weights=None, workers=0, most=3, every=1):
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(data(), 16, num_workers=workers)
    optimizer, sizes = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), set()
    if use:
        shuffle_shares()
        weight = None if weights is None else lambda batch: weights[batch[1]].sum()
        model, loader = paceline.prepare(
            model, loader, pieces=True, max_samples=most, weight=weight
        )
    for _ in range(3):
        for number, share in enumerate(loader, start=1):
            for (x, y, _), fraction in share if use else [(share, 1)]:
                (F.cross_entropy(model(x), y, weights) * fraction).backward()
                sizes.add(len(x))
            if number % every == 0:
                optimizer.step()
                optimizer.zero_grad()
    return vector(model), max(sizes)


@pytest.mark.parametrize(
    "options",
    [{}, {"weights": CLASS_WEIGHTS}, {"data": Stream}, {"workers": 1, "every": 2}],
    ids=["plain", "weighted", "a stream", "workers and accumulation"],
)
def test_shares_beyond_max_samples_are_taken_in_pieces(options):
    def of(size, use):
        return [rank.value for rank in run(size, in_pieces, use, **options)]

    ((wanted, _),) = of(1, False)
    for parameters, largest in of(3, True):
        assert parameters.allclose(wanted, rtol=0, atol=1e-12) and largest <= 3


def with_room_for_nine():
    Memory.after_step = lambda self, samples: 9
    return in_pieces(True, most=None)


def test_with_no_max_samples_a_piece_is_what_memory_holds():
    wanted, _ = run(1, in_pieces, False)[0].value
    for rank in run(2, with_room_for_nine):
        assert rank.value[0].allclose(wanted, rtol=0, atol=1e-12) and rank.value[1] <= 9


def adversarial(prepare):
    torch.manual_seed(0)
    maker, judge, teacher = nn.Linear(6, 6).double(), mlp(), mlp().requires_grad_(False)
    (maker, judge, teacher), loader = prepare([maker, judge, teacher], DataLoader(Points(), 16))
    making, judging = (torch.optim.Adam(model.parameters(), 0.01) for model in (maker, judge))
    for _ in range(3):
        for x, y, _ in loader:
            judging.zero_grad()
            F.cross_entropy(judge(x), y).backward()
            made = maker(x)
            F.cross_entropy(judge(made.detach()), 2 - y).backward()
            judging.step()
            making.zero_grad()
            F.mse_loss(judge(made), teacher(x)).backward()
            making.step()
    return vector(maker, judge)


def adversarial_with_paceline():
    shuffle_shares()
    return adversarial(paceline.prepare)


def test_several_models_train_on_one_loader():
    wanted = adversarial(plain)
    for rank in run(3, adversarial_with_paceline):
        assert rank.value.allclose(wanted, rtol=0, atol=1e-9)


def start(folder, *, sampler=None):
    torch.manual_seed(0)
    shuffle_shares()
    model, points = mlp(), Points()
    loader = DataLoader(points, 8, shuffle=not sampler, sampler=sampler and sampler(points))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, loader = paceline.prepare(model, loader)
    paceline.checkpoint(loader, {"optimizer": optimizer, "schedule": schedule}, directory=folder)

    def step(x, y, _):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return model, loader, schedule, step


def budget(folder, count, *, save_at=None, stop_at=None, saving_ranks=(0, 1), **options):
    model, loader, schedule, step = start(folder, **options)
    seen = []
    for batch in loader.steps(count):
        step(*batch)
        if loader.step == save_at and paceline.init().rank in saving_ranks:
            loader.save()
        schedule.step()
        seen.append(batch[2].tolist())
        if loader.step == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
    return vector(model), seen


def saved(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def test_a_step_budget_spans_epochs_saves_on_demand_and_can_be_raised(tmp_path):
    wanted, seen = run(1, budget, None, 17)[0].value
    assert len(seen) == 17
    run(2, budget, tmp_path, 10, save_at=4)
    assert saved(tmp_path) == [4, 10]
    assert [rank.exit_code for rank in launch(2, budget, tmp_path, 17, stop_at=12)] == [143] * 2
    for steps in (4, 0):
        parameters, seen = run(2, budget, tmp_path, 17)[0].value
        assert parameters.allclose(wanted, rtol=0, atol=1e-12) and len(seen) == steps


def test_a_step_budget_sets_each_epoch_on_the_sampler():
    _, seen = run(1, budget, None, 14, sampler=DistributedSampler)[0].value
    first, second = [*itertools.chain(*seen[:7])], [*itertools.chain(*seen[7:])]
    assert first != second and sorted(first) == sorted(second)


def save_on_one_rank(folder):
    paceline.training.loop._SECONDS_TO_ASK = 0.2
    return budget(folder, 9, save_at=4, saving_ranks=[0])


def test_a_save_that_one_rank_asks_for_is_refused(tmp_path):
    assert "Call it on every rank" in launch(2, save_on_one_rank, tmp_path)[0].error


def leaving(folder, where=None):
    """Seven batches an epoch. It leaves in step 10, or after it ends its second epoch."""
    model, loader, schedule, step = start(folder)
    each_epoch = "epoch" in (where or "")
    for epoch in loader.epochs(3):
        for batch in loader:
            if (where, loader.step) == ("before a step", 11):
                return None
            step(*batch)
            if (where, loader.step) == ("before the schedule", 10):
                return None
            if not each_epoch:
                schedule.step()
            if (where, loader.step) == ("after a step", 10):
                return None
        if (where, epoch) == ("before an epoch's schedule", 1):
            return None
        if each_epoch:
            schedule.step()
        if (where, epoch) == ("after an epoch", 1):
            break
    return vector(model)


def leaving_and_ending(folder, where):
    leaving(folder, where)
    torch.distributed.destroy_process_group = lambda: None  # The test's own barrier follows.
    shutdown.run()


@pytest.mark.parametrize(
    ("where", "step"),
    [
        ("after a step", 10),
        ("before a step", 10),
        ("before an epoch's schedule", 14),
        ("after an epoch", 14),
    ],
)
def test_a_loop_that_is_left_between_two_steps_saves_and_can_go_on(tmp_path, where, step):
    to_the_end = "at no epoch" if "epoch" in where else None
    wanted = run(1, leaving, None, to_the_end)[0].value
    run(2, leaving_and_ending, tmp_path, where)
    assert saved(tmp_path) == [step]
    first, _ = run(2, leaving, tmp_path, to_the_end)
    assert first.logged(f": step {step}, ") and first.value.allclose(wanted, rtol=0, atol=1e-12)


def test_a_loop_that_is_left_in_the_middle_of_a_step_says_that_it_saved_nothing(tmp_path):
    first, _ = run(2, leaving, tmp_path, "before the schedule")
    assert first.logged("the steps since 0 are not saved") and not saved(tmp_path)
