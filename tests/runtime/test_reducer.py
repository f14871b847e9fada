"""When and how gradients leave a prepared model. That they are right is in test_exactness.py."""

import gc
import os
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import paceline
from paceline.collectives.pipeline import BucketPipeline
from paceline.collectives.transports.gloo import Gloo
from paceline.gradients import reducer, replica
from tests.runtime.ranks import launch, run

PINNED = {"PACELINE_ALLREDUCE": "library"}


class Shuffled(nn.Module):
    """Its layers run in another order than they were made in, and one only when asked."""

    def __init__(self):
        super().__init__()
        self.last, self.first, self.optional = (nn.Linear(256, 256) for _ in range(3))

    def forward(self, x, everything=True):
        self.output = self.last(self.first(x))
        return self.optional(self.output) if everything else self.output


def prepared(model, **options):
    model, loader = paceline.prepare(model, DataLoader(torch.ones(64, 256), 4), **options)
    return model, iter(loader)


def sends_before_the_first_layer():
    sent, send, counts = [], BucketPipeline.send, []
    BucketPipeline.send = lambda self, buffers: send(self, sent.append(buffers) or buffers)
    model, batches = prepared(Shuffled())
    model.first.weight.register_hook(lambda _: counts.append(len(sent)))
    for everything in (True, True, False, False):
        model.zero_grad()
        sent.clear()
        output = model(next(batches), everything)
        assert everything or output is model.output, "the output was cloned"
        output.sum().backward()
        assert (model.optional.weight.grad is not None) == everything
    storages = {buffer.untyped_storage().data_ptr() for (buffer,) in sent}
    assert storages == {model.first.weight.grad.untyped_storage().data_ptr()}
    return [count > 0 for count in counts]


def test_buckets_leave_in_the_order_of_backward_and_wait_once_for_an_unused_layer():
    for rank in run(2, sends_before_the_first_layer, env=PINNED):
        assert rank.value == [False, True, False, True]


def step_with_a_late_rank(marker, dies):
    """Rank 1 joins the third step only when rank 0 has begun two of its sums."""
    model, batches = prepared(Shuffled(), balance=False)
    for _ in range(2):
        model.zero_grad()
        model(next(batches)).mean().backward()
    expected = [parameter.grad.clone() for parameter in model.parameters()]
    model.zero_grad()
    begun, start = [], Gloo.start_all_reduce

    def start_and_tell(self, tensor):
        begun.append(start(self, tensor))
        if len(begun) == 2:
            marker.touch()
        return begun[-1]

    Gloo.start_all_reduce = start_and_tell
    loss, deadline = model(next(batches)).mean(), time.monotonic() + 30
    if torch.distributed.get_rank():
        while not marker.exists():
            assert time.monotonic() < deadline, "the second sum waited for the first"
            time.sleep(0.01)
        if dies:
            os._exit(1)
    loss.backward()
    return all(map(torch.equal, expected, (parameter.grad for parameter in model.parameters())))


def test_a_bucket_does_not_wait_for_the_one_before(tmp_path):
    ranks = run(2, step_with_a_late_rank, tmp_path / "begun", False, env=PINNED)
    assert [rank.value for rank in ranks] == [True, True]


def test_a_peer_that_dies_under_several_buckets_makes_backward_raise(tmp_path):
    survivor, _ = launch(2, step_with_a_late_rank, tmp_path / "begun", True, env=PINNED)
    assert "the gradient exchange failed on rank 0 of 2" in survivor.error


def gradient_beside_a_lagging_rank():
    if paceline.init().rank:
        reducer.devices = SimpleNamespace(of=lambda place: SimpleNamespace(is_async=True))
    model, batches = prepared(Shuffled())
    for _ in range(3):
        model.zero_grad()
        model(next(batches), False).sum(1).mean().backward()
    return model.last.bias.grad.tolist(), model.optional.bias.grad


def test_ranks_on_hosts_and_on_devices_send_the_same_buckets():
    for rank in run(2, gradient_beside_a_lagging_rank, env=PINNED):
        assert rank.value == ([1.0] * 256, None)


def graphs_compiled(first):
    graphs = []
    replica.USUAL_BYTES = 1 << 20

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = nn.Sequential(nn.Linear(256, 1024), nn.Linear(1024, 512), nn.Linear(512, 1024))
    model, batches = prepared(torch.compile(model, backend=backend) if first else model)
    model = model if first else torch.compile(model, backend=backend)
    for _ in range(3):
        model(next(batches)).sum().backward()
    return len(graphs)


@pytest.mark.parametrize("first", [True, False])
def test_a_compiled_model_is_cut_at_the_buckets_and_compiled_once(first):
    assert [rank.value for rank in run(2, graphs_compiled, first, env=PINNED)] == [3, 3]


def mistakes():
    model, batches = prepared(Shuffled(), find_unused_parameters=False)
    with pytest.raises(RuntimeError, match=r"'optional\.weight' got no gradient"):
        model(next(batches), False).sum().backward()

    model, batches = prepared(Shuffled())
    x = next(batches).requires_grad_()
    twice = model(checkpoint(model.first, x, use_reentrant=True))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        twice.sum().backward()
    with pytest.raises(RuntimeError, match="ranks are out of step"):
        model(x)

    (one, batches), (other, _) = prepared(model := Shuffled()), prepared(nn.Sequential(model.first))
    with pytest.raises(RuntimeError, match="two prepared models share a parameter"):
        (one(x) + other(x)).sum().backward()

    model, batches = prepared(Shuffled(), weight=lambda _: weight)
    weight = 1
    with model.no_sync():
        model(next(batches)).sum().backward()
    weight += paceline.init().rank
    with pytest.raises(RuntimeError, match="no forward pass of its own"):
        model.first(next(batches)).sum().backward()

    with pytest.raises(ValueError, match="ranks 0 and 1 differ in 'weight'"):
        prepared(nn.Linear(256, 1 + paceline.init().rank))


def test_what_cannot_be_exchanged_rightly_is_an_error():
    run(2, mistakes, env=PINNED)


def a_part_on_one_rank():
    model, batches = prepared(Shuffled())
    for x in batches:
        model(x).sum().backward()
    if paceline.init().rank == 0:
        model.zero_grad()
        model.first(x).sum().backward()
        assert model.first.bias.grad.eq(len(x)).all()


def test_after_the_loop_one_rank_may_train_a_part_alone():
    run(2, a_part_on_one_rank, env=PINNED)


def is_freed():
    model, batches = prepared(Shuffled())
    model(next(batches)).sum().backward()
    parameter = weakref.ref(model.first.weight)
    del model, batches
    gc.collect()
    gc.collect()
    return parameter() is None


def test_a_model_that_the_script_drops_is_freed():
    assert [rank.value for rank in run(2, is_freed, env=PINNED)] == [True, True]
