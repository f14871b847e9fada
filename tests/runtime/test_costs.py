"""A plain loop that gives `cost` trains as one process does."""

import itertools
import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset

import paceline
from paceline.balance.costs import Costs
from paceline.job import session
from tests.runtime.ranks import launch, run

SAMPLES, BATCH = 100, 24
_hear = Costs.hear


class Clips(Dataset):
    """Generated, of 2 to 90 frames."""

    def __init__(self):
        dice, self.reads = random.Random(0), 0
        self.lengths = [2 + int(88 * dice.random() ** 3) for _ in range(SAMPLES)]

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.reads += 1
        return torch.randn(self.lengths[index], 4, generator=torch.Generator().manual_seed(index))


class Stream(IterableDataset):
    def __init__(self, indices=range(SAMPLES)):
        self.indices = indices

    def __iter__(self):
        return map(Clips().__getitem__, self.indices)


class Shards(Stream):
    num_shards = 1

    def shard(self, num_shards, index):
        return Shards(self.indices[index::num_shards])


def collate(clips):
    mask = [torch.ones(len(clip)) for clip in clips]
    return [nn.utils.rnn.pad_sequence(each, batch_first=True) for each in (clips, mask)]


def with_changing_speeds():
    steps = itertools.count()

    def hear(self, figures):
        dice = random.Random(next(steps))
        for own in figures:
            own[:5] = [rate / (0.05 + dice.random()) for rate in (40, 1, 1, 0.001, 9)]
        _hear(self, figures)

    Costs.hear = hear


def fit(use, data=Clips, cost=len, *, sharded=False, killed_at=None, **options):
    """Returns the weights, the samples that this rank read, and the frames that it computed."""
    with_changing_speeds()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model, clips, frames = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), data(), 0
    loader = DataLoader(clips, BATCH, shuffle=data is Clips, collate_fn=collate)
    optimizer = torch.optim.SGD((fully_shard(model) if sharded else model).parameters(), 0.1, 0.9)
    if use:
        cost = [length / 1000 for length in clips.lengths] if cost == "by index" else cost
        weight = lambda batch: batch[1].sum()  # noqa: E731
        model, loader = paceline.prepare(model, loader, cost=cost, weight=weight, **options)
        paceline.checkpoint(loader, {"optimizer": optimizer}, every_steps=2)
    clips.reads = 0
    for _ in loader.epochs(3) if use else range(3):
        for share in loader:
            if use and (loader.step, dist.get_rank()) == (killed_at, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            for (x, mask), fraction in share if options.get("pieces") else [(share, 1)]:
                assert len(x) <= options.get("max_samples", BATCH)
                errors = F.mse_loss(model(x), x.flip(2), reduction="none").mean(2)
                ((errors * mask).sum() / mask.sum() * fraction).backward()
                frames += mask.numel()
            optimizer.step()
            optimizer.zero_grad()
    whole = [p.full_tensor() if sharded else p for p in model.parameters()]
    return nn.utils.parameters_to_vector(whole).detach(), clips.reads, frames


WAYS = {
    "by index": {"cost": "by index"},
    "by index, in pieces": {"cost": "by index", "pieces": True, "max_samples": 7},
    "by a function": {},
    "by a function, in pieces": {"pieces": True},
    "a stream": {"data": Stream, "pieces": True},
    "a stream of shards": {"data": Shards},
    "even shares": {"balance": False, "pieces": True},
    "FSDP2": {"cost": "by index", "sharded": True},
}


def each_way():
    found = {}
    for name, way in WAYS.items():
        found[name] = fit(False, way.get("data", Clips)), fit(True, **way)
        session.current().peers.gather(None)
        session.current().close()
    return found


@pytest.mark.parametrize("size", [1, 3])
def test_the_result_is_that_of_one_process_with_less_padding(size):
    ranks = run(size, each_way)
    for name, ((weights, reads, frames), ours) in ranks[0].value.items():
        assert torch.allclose(ours[0], weights, rtol=0, atol=1e-12), name
        read, computed = (sum(rank.value[name][1][n] for rank in ranks) for n in (1, 2))
        assert read == reads, name
        assert computed < 0.75 * frames or (size == 1 and "pieces" not in WAYS[name]), name


@pytest.mark.parametrize("cost", ["by index", len])
def test_a_killed_job_resumes_on_fewer_ranks(tmp_path, cost):
    options = {"cost": cost, "pieces": True, "env": {"PACELINE_CHECKPOINT_DIR": tmp_path}}
    assert launch(3, fit, True, killed_at=8, **options)[1].exit_code == -signal.SIGKILL
    first, _ = run(2, fit, True, **options)
    assert first.logged("resum")
    assert torch.allclose(first.value[0], run(1, fit, False)[0].value[0], rtol=0, atol=1e-12)


def refusals():
    found = []
    for options in (
        {"cost": [1, 2]},
        {"cost": "lengths"},
        {"cost": [float("nan")] * SAMPLES},
        {"cost": lambda _: -1},
        {"cost": [1] * SAMPLES, "data": Stream},
        {"max_samples": 3},
    ):
        with pytest.raises((TypeError, ValueError)) as error:
            fit(True, **options)
        found.append(str(error.value))
    return found


def test_bad_costs_are_named():
    causes = "100 samples", "a number for each", "is nan", "is -1", "a stream", "does not fit"
    for cause, message in zip(causes, run(2, refusals)[0].value, strict=True):
        assert cause in message
