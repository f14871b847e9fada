"""A rank that cannot hold its batch takes it in pieces, with the same result."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.lending import fitting
from tests.lending import kinds
from tests.lending.script import compared, script
from tests.trainers.scripts import (
    BATCH,
    TOLERANCES,
    WAYS,
    assert_same,
    ddp,
    on_ranks,
    train,
)

SAID = "has too little room for its batch"


def small_rank(free):
    """Rank 1 has so many bytes for activations."""
    fitting._LEAST_FOR_ACTIVATIONS = 1.0
    fitting.free_bytes = lambda *_: free if dist.get_rank() == 1 else 2.0**40


def each_model(names, **options):
    small_rank(500)
    return [compared(name, **options) for name in names]


def test_every_kind_of_model_keeps_its_result():
    names = [*kinds.AT_THE_ROOT, *kinds.INSIDE]
    first, small = on_ranks(2, each_model, names, loss="contrastive")
    assert not first.logged(SAID) and len(small.logged(SAID)) == len(names)
    assert len(small.logged("takes the model in pieces")) >= 6, "the rest have too large a row"
    assert sum(first.value) >= len(names) - 3, "rows are lent as well"


@pytest.mark.parametrize("loop", [name for name in kinds.LOOPS if name != "plain"])
def test_every_kind_of_loop_keeps_its_result(loop):
    names = ["plain", "its own mean over tokens"]
    _, small = on_ranks(2, each_model, names, loop=loop, loader="ragged", loss="Dice")
    assert len(small.logged(SAID)) == len(names)


def through(way, use, folder):
    small_rank(3000 if way == "trainer" else 300)
    return train(WAYS[way], use, folder)


@pytest.mark.parametrize("way", WAYS)
def test_every_way_in_keeps_its_result(way, tmp_path):
    stock, ours = (on_ranks(2, through, way, use, tmp_path)[1] for use in (False, True))
    assert ours.logged(SAID)
    assert_same(stock.value, ours.value, TOLERANCES[way])


def compiled():
    small_rank(500)
    return compared(
        wrap=lambda net: DistributedDataParallel(torch.compile(net, backend="aot_eager"))
    )


def test_a_compiled_model_keeps_its_result():
    assert on_ranks(2, compiled)[1].logged(SAID)


def rows_seen(limit):
    seen, plain = [], nn.Linear.forward

    def forward(self, rows):
        seen.extend([] if fitting.operators.is_watched() else [len(rows)])
        return plain(self, rows)

    nn.Linear.forward = forward
    options = {"max_samples": limit if dist.get_rank() else None}
    return train(ddp, True, options=options), max(seen)


def test_no_call_has_more_rows_than_max_samples():
    ours, most = on_ranks(2, rows_seen, BATCH // 2)[1].value
    assert most == BATCH // 2
    assert_same(on_ranks(2, train, ddp, False)[1].value, ours)


def switching_before_backward():
    def loop(model, batches, step, loss_of):
        x, y = next(batches)
        loss = model(x, y).square().mean()
        model.eval()
        loss.backward()
        return torch.zeros(())

    small_rank(500)
    train(script, True, loop=loop)


def test_a_model_that_changes_before_backward_stops_the_run():
    _, small = on_ranks(2, switching_before_backward, must_succeed=False)
    assert "changes the model between its call and backward" in small.error
