"""Streams that are made of shards, and streams that save their own place."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import paceline
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, batches_of, mlp, shuffle_shares

VERSION_3 = Path(__file__).parent / "checkpoint-v3"
POINTS = Points(60)
ENDS = [0, 5, 25, 31, 50, 60]
"""Five shards of unequal sizes."""

rows_read = []


def read(shards):
    for shard in shards:
        for index in range(ENDS[shard], ENDS[shard + 1]):
            rows_read.append(index)
            yield {"index": index}


def hugging_face():
    import datasets

    return datasets.IterableDataset.from_generator(read, gen_kwargs={"shards": [*range(5)]})


class Sharded(IterableDataset):
    def __init__(self, shards=range(5)):
        self.shards, self.num_shards = shards, len(shards)

    def shard(self, num_shards, index):
        return Sharded(self.shards[index::num_shards])

    def __iter__(self):
        # A sample is a view of a larger tensor.
        return ({**row, "x": POINTS.x[row["index"]]} for row in read(self.shards))


class Stateful(IterableDataset):
    start = place = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < 60:
            rows_read.append(self.place)
            self.place += 1
            yield {"index": self.place - 1}

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


STREAMS = {
    "of its own": Sharded,
    "stateful": Stateful,
    "hugging face": hugging_face,
    "shuffled": lambda: hugging_face().shuffle(seed=1, buffer_size=4),
    "cut short": lambda: hugging_face().skip(3).take(41),
    "divided by rank": lambda: hugging_face().shard(2, paceline.init().rank),
}


def update(model, optimizer, indices):
    optimizer.zero_grad()
    F.cross_entropy(model(POINTS.x[indices]), POINTS.y[indices]).backward()
    optimizer.step()


def train(kind, folder=None, *, stop_at=None, **options):
    torch.manual_seed(0)
    shuffle_shares()
    stream, model, seen = STREAMS[kind](), mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, loader = paceline.prepare(model, DataLoader(stream, 8, **options))
    own = {"stream": stream} if kind == "stateful" else {}
    paceline.checkpoint(loader, {"optimizer": optimizer, **own}, directory=folder)
    for epoch in loader.epochs(2):
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        for batch in loader:
            assert "x" not in batch or batch["x"].equal(POINTS.x[batch["index"]])
            update(model, optimizer, batch["index"])
            seen.append(batch["index"].tolist())
            if loader.step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
    return model.state_dict(), seen, len(rows_read)


def batches_in(ranks):
    return batches_of([rank.value[1] for rank in ranks])


def rows_read_by(ranks):
    return sum(rank.value[2] for rank in ranks)


def assert_trained_on(ranks, batches):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for indices in batches:
        update(model, optimizer, indices)
    for rank in ranks:
        torch.testing.assert_close(rank.value[0], model.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", ["of its own", "hugging face", "shuffled"])
def test_the_shards_are_read_once_by_all_ranks_together(kind):
    ranks = run(3, train, kind)
    batches = batches_in(ranks)
    assert [*map(len, batches)] == ([8] * 7 + [4]) * 2
    epochs = [[*itertools.chain(*epoch)] for epoch in (batches[:8], batches[8:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [*range(60)]
    assert kind != "shuffled" or epochs[0] != epochs[1]
    # The ranks compare their first samples, for which each fills a shuffle buffer once.
    assert rows_read_by(ranks) <= 120 + 3 * (20 if kind == "shuffled" else 1)
    assert_trained_on(ranks, batches)


def test_a_batch_takes_evenly_from_the_lanes_that_are_left():
    batches = batches_in(run(2, train, "of its own", drop_last=True))
    assert batches[0] == [0, 1, 2, 3, 5, 6, 7, 8]
    assert batches[5:7] == [[59, *range(31, 35), 35, 36, 37], [*range(38, 46)]]
    assert len(batches) == 14


def test_loader_workers_divide_a_lanes_shards():
    batches = batches_in(run(2, train, "hugging face", num_workers=2))
    assert sorted(itertools.chain(*batches[:8])) == [*range(60)]


def test_a_stream_whose_shards_would_be_another_stream_is_read_by_one_rank_in_its_order():
    ranks = run(2, train, "cut short")
    assert [*itertools.chain(*batches_in(ranks))] == [*range(3, 44)] * 2
    assert ranks[1].value[2] == 0


def test_a_stream_that_the_script_has_divided_by_rank_is_refused():
    for rank in launch(2, train, "divided by rank"):
        assert "do not shard it by rank" in rank.error


@pytest.mark.parametrize(
    ("kind", "size", "most_rows"),
    [
        ("hugging face", 2, 110),
        ("stateful", 3, 3 * 80),
        ("shuffled", 3, 180),
        ("of its own", 4, 124),
    ],
)
def test_a_resume_is_exact_and_reads_nothing_again_if_the_stream_can_save_its_place(
    tmp_path, kind, size, most_rows
):
    batches = batches_in(run(3, train, kind))
    assert [rank.exit_code for rank in launch(3, train, kind, tmp_path, stop_at=4)] == [143] * 3
    resumed = run(size, train, kind, tmp_path)
    assert batches_in(resumed) == batches[5:]
    assert_trained_on(resumed, batches)
    assert rows_read_by(resumed) <= most_rows and not resumed[0].logged("another stream")


def reading_all_of_it(*args, **options):
    paceline.sampling.shards.is_sharded = lambda stream: False
    return train(*args, **options)


def test_an_epoch_that_every_rank_read_whole_goes_on_in_its_order(tmp_path):
    launch(2, reading_all_of_it, "of its own", tmp_path, stop_at=4)
    assert [*itertools.chain(*batches_in(run(2, train, "of its own", tmp_path))[:3])] == [
        *range(40, 60)
    ]


def test_a_version_3_checkpoint_still_opens(tmp_path):
    """It was written by three ranks that got SIGTERM in step 4."""
    batches = batches_in(run(3, train, "of its own"))
    shutil.copytree(VERSION_3, tmp_path, dirs_exist_ok=True)
    assert_trained_on(run(2, train, "of its own", tmp_path), batches)
