"""Beside exactness: `prepare` changes nothing else, and harms nothing in silence."""

import copy
import inspect
import io
import mmap
import os
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
)

import paceline
from paceline.guards import drift
from paceline.hardware import devices
from paceline.sampling.memory import UNLIMITED, Memory, room
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, batches_of, fit, mlp, with_paceline


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


class OwnIter(DataLoader):
    def __iter__(self):
        return super().__iter__()


def refusals():
    rank, points = paceline.init().rank, Points()
    loader, distributed = DataLoader(points, 8), DistributedSampler(points)
    prepared = paceline.prepare(mlp(), loader)
    mistakes = {
        "Remove the wrapper": lambda: (nn.Sequential(DistributedDataParallel(mlp())), loader),
        "share a parameter": lambda: ([shared := mlp(), nn.Sequential(shared)], loader),
        "wrapped in DataParallel": lambda: (nn.Sequential(nn.DataParallel(mlp())), loader),
        "use paceline.split": lambda: (prepared[0], loader),
        "Pass the original": lambda: (mlp(), prepared[1]),
        "no values yet": lambda: (nn.LazyLinear(3), loader),
        "no parameter": lambda: (mlp().requires_grad_(False), loader),
        "must be a torch.nn.Module": lambda: (loader, mlp()),
        "not a list": lambda: (mlp(), []),
        "its own __iter__": lambda: (mlp(), OwnIter(points)),
        "batch_size=None": lambda: (mlp(), DataLoader(points, None)),
        "whole data set": lambda: (mlp(), DataLoader(Points(50 + rank), 8)),
        "global batch size": lambda: (mlp(), DataLoader(points, 8 + rank)),
    }
    for expected, arguments in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=expected):
            paceline.prepare(*arguments())
    with pytest.raises(ValueError, match="has a DistributedSampler"):
        paceline.split(DataLoader(points, batch_sampler=BatchSampler(distributed, 8, False)))
    with pytest.raises(ValueError, match="does not fit"):
        paceline.prepare(mlp(), loader, max_samples=3)
    with pytest.raises(ValueError, match="max_samples must be"):
        paceline.prepare(mlp(), loader, max_samples=0)
    with pytest.raises(ValueError, match="not negative"):
        next(iter(paceline.prepare(mlp(), loader, weight=lambda batch: -1)[1]))
    return len(mistakes)


def test_what_would_train_wrongly_is_refused_with_the_fix():
    assert [rank.value for rank in run(2, refusals)] == [13, 13]


def still_the_same_model():
    torch.manual_seed(paceline.init().rank)
    original = mlp()
    keys, signature = list(original.state_dict()), inspect.signature(original.forward)
    model, loader = paceline.prepare(original, DataLoader(Points(), 16))
    assert model is original and list(model.state_dict()) == keys
    assert inspect.signature(model.forward) == signature
    assert (len(loader), len(loader.dataset), loader.batch_size) == (4, 50, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y, _ in loader:
        with model.no_sync():
            model(x).sum().backward()
        step(model, optimizer, x, y)
    if paceline.init().rank == 0:  # None of this may wait for another rank.
        model(x)
        file = io.BytesIO()
        torch.save(model, file)
        assert b"paceline" not in file.getvalue()
        for twin in (
            copy.deepcopy(model),
            torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        ):
            assert torch.equal(twin(x), model(x))
            nn.init.zeros_(twin[2].weight)
            assert not torch.equal(twin(x), model(x))
            twin(x).sum().backward()
    return model.state_dict()


def test_the_model_keeps_its_keys_and_can_be_copied_and_saved():
    first, second = run(2, still_the_same_model)
    torch.testing.assert_close(first.value, second.value, rtol=0, atol=0)
    assert first.logged("global batch 16, divided between 2 ranks")
    assert not second.logged("global batch")


def with_dropout():
    masks = []
    dropout = nn.Dropout()
    dropout.register_forward_hook(lambda _, __, output: masks.append((output[0] == 0).tolist()))
    return with_paceline(fit, model=lambda: mlp(dropout), batch_size=10)[1], masks[0]


def test_with_dropout_every_sample_is_seen_once_an_epoch_and_masks_differ():
    ranks = run(3, with_dropout)
    batches = batches_of(rank.value[0] for rank in ranks)
    epochs = [[i for batch in batches[start : start + 5] for i in batch] for start in (0, 5, 10)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(50))] * 3
    assert sum(len(part) for rank in ranks for part in rank.value[0]) == 150
    assert epochs[0] != epochs[1]
    assert len({tuple(rank.value[1]) for rank in ranks}) == 3


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(())


def augmentations():
    torch.manual_seed(0)
    _, loader = paceline.prepare(mlp(), DataLoader(Augmented(), 4, num_workers=1))
    return [value for _ in range(2) for batch in loader for value in batch.tolist()]


def test_loader_workers_of_different_ranks_draw_different_numbers():
    assert len({value for rank in run(2, augmentations) for value in rank.value}) == 16


def different_workers():
    return with_paceline(fit, batch_size=4, num_workers=paceline.init().rank * 2, epochs=1)[1]


def test_ranks_may_have_different_numbers_of_workers():
    batches = batches_of(rank.value for rank in run(2, different_workers))
    assert sorted(index for batch in batches for index in batch) == list(range(50))


def evaluate():
    _, loader = paceline.prepare(mlp(), DataLoader(Points(), 16, shuffle=True))
    counts = torch.zeros(3, 50)
    with torch.no_grad():
        for _, _, index in loader:
            counts[0, index] += 1
    for row, batch in ((1, 7), (2, 1)):
        for _, _, index in paceline.split(DataLoader(Points(), batch, shuffle=True)):
            counts[row, index] += 1
    return paceline.all_reduce(counts), loader.step


def test_evaluation_counts_every_sample_once_and_no_step():
    for rank in run(3, evaluate):
        assert torch.equal(rank.value[0], torch.ones(3, 50))
        assert rank.value[1] == 0


def drifting(cause):
    rank = paceline.init().rank
    drift.PERIOD = 30
    model, loader = paceline.prepare(mlp(), DataLoader(Points(), 5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y, _ in (batch for _ in range(3) for batch in loader):
        if cause == "bypass":  # With no optimiser and no backward pass, only the check can tell.
            loss = F.cross_entropy(model(x), y)
            model[2].bias.data -= 1e-7 * torch.autograd.grad(loss, model[2].bias)[0]
        else:
            step(model, optimizer, x, y)
        if rank == 1 and loader.step == 25 and cause != "bypass":
            model[2].bias.data += torch.tensor([1, -1, 0]) * {"bug": 0.1, "rounding": 1e-7}[cause]
    return model.state_dict()


@pytest.mark.parametrize(
    ("cause", "expected"), [("bug", "30, parameter '2.bias'"), ("bypass", "3,")]
)
def test_replicas_that_drift_apart_stop_every_rank(cause, expected):
    for rank in launch(2, drifting, cause):
        assert f"DriftError: after step {expected}" in rank.error


def test_differences_of_rounding_are_undone():
    first, second = run(2, drifting, "rounding")
    torch.testing.assert_close(first.value, second.value, rtol=0, atol=0)


class Sharded(IterableDataset):
    def __iter__(self):
        points = Points()
        return (points[index] for index in range(paceline.init().rank, 50, 2))


def test_a_stream_that_shards_itself_is_refused():
    for rank in launch(2, with_paceline, fit, data=Sharded, shuffle=False):
        assert "do not shard it by rank" in rank.error


def draw_ahead():
    model, loader = paceline.prepare(mlp(), DataLoader(Points(), 16))
    for x, y, _ in list(loader):
        F.cross_entropy(model(x), y).backward()


def test_batches_drawn_ahead_and_an_unused_checkpoint_folder_are_flagged(tmp_path):
    first, _ = run(2, draw_ahead, env={"PACELINE_CHECKPOINT_DIR": tmp_path})
    assert len(first.logged("out of turn")) == 1
    assert len(first.logged("does not call paceline.checkpoint")) == 1


def sleepy(balance):
    """Rank 1 sleeps ten times as long for each sample."""
    delay = 0.0002 * (10 if paceline.init().rank else 1)
    model, loader = paceline.prepare(mlp(), DataLoader(Points(), 50), balance=balance)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y, _ in (batch for _ in range(200 if balance else 15) for batch in loader):
        time.sleep(delay * len(x))
        step(model, optimizer, x, y)
        if loader.shares[1] < 15:
            break
    return loader.shares


def test_shares_follow_measured_time_unless_told_not_to():
    first, second = run(2, sleepy, True)
    assert first.value == second.value and first.value[1] < 15
    assert run(2, sleepy, False)[0].value == (25, 25)


def test_room_errs_low_but_never_below_what_has_run():
    assert room(samples=10, resting=400, peak=500, capacity=1000) == 50
    assert room(samples=10, resting=400, peak=990, capacity=1000) == 10
    assert room(samples=10, resting=400, peak=400, capacity=1000) == UNLIMITED


def room_in_a_container(folder, name, mapped=None):
    """Each sample takes 10 MB, and the limit leaves about 1,000 MB."""
    with open("/proc/self/statm") as file:  # noqa: PTH123
        resting = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(f"{int(2 * (resting + 1e9) / 0.9)}\n")
    memory = Memory(devices.HOST, sharers=2, cgroup=folder)
    memory.before_training()
    if mapped:
        (folder / "rows").write_bytes(bytes(1 << 20) * 300)
        with (folder / "rows").open("r+b") as file:
            rows = mmap.mmap(file.fileno() if mapped == "file" else -1, 300 << 20)
        torch.frombuffer(rows, dtype=torch.uint8).fill_(1)
    torch.ones(200_000_000, dtype=torch.uint8)
    return memory.after_step(20)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="needs /proc")
@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_bounds_the_room(tmp_path, name):
    assert 70 <= run(1, room_in_a_container, tmp_path, name)[0].value <= 102


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="needs /proc")
@pytest.mark.parametrize("mapped", ["file", "shared"])
def test_a_growing_table_is_not_taken_for_memory_that_samples_need(tmp_path, mapped):
    """Counted with the samples, it would leave room for 39."""
    assert 50 <= run(1, room_in_a_container, tmp_path, "memory.max", mapped)[0].value <= 102


@pytest.mark.parametrize("text", ["max\n", f"{2**63 - 4096}\n"])
def test_no_limit_means_no_bound(tmp_path, text):
    (tmp_path / "memory.max").write_text(text)
    assert Memory(devices.HOST, sharers=1, cgroup=tmp_path).after_step(5) == UNLIMITED
