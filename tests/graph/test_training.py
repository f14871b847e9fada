"""Options, models of one's own and mistakes. All cases share one group of two ranks."""

import threading
import time
import traceback
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv, SAGEConv, global_mean_pool

import paceline
from paceline import embedding, graph
from tests.graph.scripts import build, fit, generated, loss_of, plain_backward, same
from tests.runtime.ranks import run

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def run_all():
    failures = {}
    for name, function in CASES.items():
        try:
            function(graph.groups(generated(), window=3))
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


def prepare(groups, model=None, batch_size=6, **options):
    return graph.prepare(model or build("tgcn", groups), DataLoader(groups, batch_size), **options)


def agree(make, groups, options, **settings):
    """Train a model from `make` both ways."""
    torch.manual_seed(0)
    ours = fit(make().double(), groups, options, **settings)
    torch.manual_seed(0)
    same(ours, fit(make().double(), groups, **settings))


class Custom(graph.Model):
    """Nested values, a narrowing layer, and parameters that are frozen, unused or seldom used."""

    def __init__(self, **options):
        super().__init__()
        self.wide, self.narrow = GCNConv(3, 6, **options), GCNConv(6, 2, **options)
        self.sage = SAGEConv(2, 2)
        self.unused, self.seldom = nn.Linear(2, 1), nn.Parameter(torch.ones(2))
        self.narrow.lin.weight.requires_grad_(not options)

    def operators(self, ops, window):
        parts = []
        for snapshot in window:
            x = ops.convolve(self.wide, snapshot, then=torch.tanh)
            x = ops.convolve(self.narrow, snapshot, x, then=torch.tanh)
            ops.dense(self.unused, x)
            parts.append(ops.graph(self.mix, x, snapshot.edge_index))
        return ops.dense(self.join, {"parts": parts}, window[-1].num_nodes)

    def mix(self, x, edges):
        return {"same": x, "mixed": [self.sage(x, edges), None]}

    def join(self, nested, nodes):
        total = sum(part["mixed"][0].sum(dim=0) for part in nested["parts"]) / 20
        return nested["parts"][-1]["same"] + total * (self.seldom if nodes > 30 else 1)


class Attentive(graph.Model):
    def __init__(self, **options):
        super().__init__()
        self.first = GATConv(3, 2, heads=3, **options)
        self.second = GATConv(6 if self.first.concat else 2, 2, **options)

    def operators(self, ops, window):
        last = window[-1]
        return ops.attend(self.second, last, ops.attend(self.first, last, then=torch.tanh))


class Opaque(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(3, 2)

    def forward(self, window):
        outputs = [self.conv(snapshot.x, snapshot.edge_index) for snapshot in window]
        return outputs[-1] + global_mean_pool(torch.cat([*outputs, torch.ones(1, 2)]), None)


class Scripted(graph.Model):
    def __init__(self, script):
        super().__init__()
        self.layer, self.script = nn.Linear(3, 2).double(), script

    def operators(self, ops, window):
        return self.script(self, ops, window)


@case
def options_do_not_change_the_result(groups):
    for options in ({}, {"balance": False}, {"cache_bytes": 0}, {"cache_bytes": 8000, "lanes": 2}):
        agree(lambda: build("tgcn", groups), groups, options, epochs=1, batch_size=3)


@case
def a_model_of_ones_own_is_exact(groups):
    layers = [{}, {"improved": True}, {"add_self_loops": False}, {"normalize": False}]
    for options in (*layers, {"flow": "target_to_source"}, {"aggr": "mean"}):
        agree(lambda o=options: Custom(**o), groups, {"lanes": 2}, epochs=1, batch_size=4)


@case
def attention_is_exact_with_every_option(groups):
    layers = [{}, {"concat": False, "bias": False}, {"add_self_loops": False, "negative_slope": 0}]
    for options in (*layers, {"flow": "target_to_source"}, {"aggr": "mean"}, {"residual": True}):
        agree(lambda o=options: Attentive(**o), groups, {"lanes": 2}, epochs=1, batch_size=4)


@case
def layers_may_run_as_in_pyg_once_the_cache_overflows(_):
    snapshots = generated()
    for snapshot in snapshots:
        snapshot.edge_weight = None
    groups = graph.groups(snapshots, window=3)
    for name in ("tgcn", "evolvegcn", "gat-lstm"):
        agree(lambda n=name: build(n, groups), groups, {"cache_bytes": 0, "lanes": 1}, batch_size=2)
    with mock.patch.object(GCNConv, "forward", autospec=True, side_effect=GCNConv.forward) as pyg:
        for cache_bytes in (1 << 20, 0):
            options = {"cache_bytes": cache_bytes, "lanes": 1, "balance": False}
            for batch in prepare(groups, batch_size=2, **options)[1]:
                batch.backward(loss_of)
            assert pyg.called == (cache_bytes == 0)


@case
def any_module_over_a_window_is_exact(groups):
    agree(Opaque, groups, {})
    agree(Opaque, groups, {"lanes": 2})


@case
def groups_may_repeat_and_come_from_several_graphs(groups):
    other = graph.groups(generated()[::-1], window=2, horizon=0, stride=3)
    agree(lambda: build("gat-lstm", groups), groups[:4] * 2 + other, {"lanes": 2}, epochs=1)


@case
def single_precision_agrees_to_its_tolerance(_):
    groups = graph.groups(generated(dtype=torch.float32), window=3)
    ours = fit(build("tgcn", groups), groups, {"lanes": 2})
    torch.testing.assert_close(ours, fit(build("tgcn", groups), groups))


@case
def autocast_reaches_both_lanes(_):
    groups = graph.groups(generated(dtype=torch.float32), window=3)
    kinds = []

    def loss(output, group):
        kinds.append(output.dtype)
        return loss_of(output, group)

    model, loader = prepare(groups, batch_size=11, lanes=2, balance=False)
    with torch.autocast("cpu", torch.bfloat16):
        (mean,) = [batch.backward(loss) for batch in loader]
    assert set(kinds) == {torch.bfloat16}
    reference = build("tgcn", groups)
    torch.testing.assert_close(mean, plain_backward(reference, groups), rtol=0.02, atol=0)
    torch.testing.assert_close(model.head.bias.grad, reference.head.bias.grad, rtol=0, atol=0.02)


@case
def gradients_accumulate_and_rank_0_sets_the_start(groups):
    model, reference = build("tgcn", groups), build("tgcn", groups)
    model.head.bias.data += paceline.init().rank
    model, loader = prepare(groups, model)
    for batch, plain in zip(loader, (groups[:6], groups[6:]), strict=True):
        batch.backward(loss_of)
        plain_backward(reference, plain)
    same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


@case
def shared_work_is_done_once(groups):
    calls = []

    def count(name, value):
        calls.append(name)
        return value * 1

    def script(self, ops, window):
        inputs = [ops.dense(self.layer, ops.fixed(count, "fixed", s.x)) for s in window]
        # Two equal calls in one window stay two, as dropout needs.
        return [ops.dense(count, "trained", x) for x in inputs * 2]

    def loss(output, group):
        return torch.cat(output).sum()

    # In each of two steps, a rank gets three windows of three, which cover five snapshots.
    dataset = [groups[start] for start in (8, 1, 9, 2, 10, 3)]
    for cache_bytes, expected in (1 << 20, (5, 2 * 2 * 5)), (0, (2 * 9, 2 * 2 * 9)):
        calls.clear()
        _, loader = prepare(dataset, Scripted(script), balance=False, cache_bytes=cache_bytes)
        for batch in (batch for _ in range(2) for batch in loader):
            batch.backward(loss)
        assert (calls.count("fixed"), calls.count("trained")) == expected


@case
def both_lanes_run_forward_and_backward(groups):
    threads = {"forward": set(), "backward": set()}

    def watched(layer, x):
        threads["forward"].add(threading.get_ident())
        output = layer(x)
        output.register_hook(lambda _: threads["backward"].add(threading.get_ident()))
        return output

    def script(self, ops, window):
        return [ops.graph(watched, self.layer, snapshot.x) for snapshot in window]

    for lanes in (1, 2):
        for batch in prepare(groups, Scripted(script), lanes=lanes, balance=False)[1]:
            batch.backward(lambda output, group: torch.cat(output).sum())
        assert [len(seen) for seen in threads.values()] == [lanes, lanes]


@case
def weights_that_cannot_be_normalised_are_named(_):
    edges = {"edge_index": torch.tensor([[0], [1]]), "edge_weight": torch.tensor([-3.0])}
    groups = graph.groups([Data(x=torch.ones(2, 3), **edges)] * 3, window=1)
    for batch in prepare(groups, balance=False)[1]:
        with pytest.raises(ValueError, match="sum to less than zero"):
            batch.backward(loss_of)


@case
def a_slow_rank_gets_fewer_groups(groups):
    """The clock is simulated: it moves only in the loss, and five times as fast on rank 1."""
    now = [0.0]

    def loss(output, group):
        now[0] += 5.0 if paceline.init().rank else 1.0
        return loss_of(output, group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: now[0])
        _, loader = prepare(groups + groups[:1], Opaque().double(), batch_size=12)
        for batch in (batch for _ in range(8) for batch in loader):
            batch.backward(loss)
    assert loader.shares == (10, 2)
    assert len(batch.groups) == loader.shares[paceline.init().rank]


@case
def regrouping_trains_each_group_once_an_epoch(groups):
    def steps(**options):
        dice = torch.Generator().manual_seed(0)
        loader = DataLoader(groups, 3, shuffle=True, generator=dice)
        _, loader = graph.prepare(build("tgcn", groups), loader, **options)
        found = torch.zeros(len(loader), len(groups))
        for step, batch in enumerate(loader):
            found[step, [group.start for group in batch.groups]] = 1
        return paceline.all_reduce(found)

    usual, regrouped = steps(), steps(regroup_steps=2)
    assert not torch.equal(usual, regrouped)
    assert torch.equal(usual.sum(dim=1), regrouped.sum(dim=1))
    assert torch.equal(usual.view(2, 2, -1).sum(dim=1), regrouped.view(2, 2, -1).sum(dim=1))


@case
def evaluation_sees_each_group_once(groups):
    _, loader = prepare(groups, batch_size=1)
    for batch in loader:
        batch.backward(loss_of)
    for source in (loader, paceline.split(DataLoader(groups, 4, collate_fn=list))):
        seen = torch.zeros(len(groups))
        with torch.no_grad():
            for group in (group for part in source for group in part):
                seen[group.start] += 1
        assert paceline.all_reduce(seen).tolist() == [1] * len(groups)


@case
def mistakes_in_a_step_are_named_and_lose_no_gradient(groups):
    outside = nn.Linear(2, 1).double()

    def output(self, ops, window):
        return ops.dense(self.layer, window[-1].x)

    mistakes = {
        "placeholder": (lambda *a: F.relu(output(*a)), loss_of),
        "no value yet": (lambda *a: output(*a)[0] + 1, loss_of),
        "shape: in training": (lambda *a: output(*a).shape, loss_of),
        "depends on a parameter": (lambda s, ops, w: ops.fixed(s.layer, w[-1].x), loss_of),
        "could change": (lambda s, ops, w: ops.fixed(torch.neg, output(s, ops, w)), loss_of),
        "outside ops": (lambda s, ops, w: ops.dense(torch.neg, s.layer(w[-1].x)), loss_of),
        "cached=True": (lambda s, ops, w: ops.convolve(GCNConv(3, 2, cached=True), w[0]), loss_of),
        "in the operator Linear": (lambda s, ops, w: ops.dense(s.layer, w[0].n_id), loss_of),
        "a tensor of one number": (output, lambda output, group: output),
        "not the model's": (output, lambda output, group: outside(output).sum()),
        "as a function": (output, torch.zeros(())),
    }
    for lanes in (1, 2):
        for message, (script, loss) in mistakes.items():
            model, loader = prepare(groups[8:], Scripted(script), lanes=lanes, balance=False)
            before = model.layer.bias.grad = torch.ones(2).double()
            for batch in loader:
                with pytest.raises(Exception, match=message):
                    batch.backward(loss)
            assert model.layer.bias.grad is before
            assert before.tolist() == [1, 1]


@case
def mistakes_in_the_set_up_are_named(groups):
    rank = paceline.init().rank
    for message, arguments in {
        "lanes must be": {"lanes": 3},
        "cache_bytes must be": {"cache_bytes": "1Gi"},
        "regroup_steps must be": {"regroup_steps": True},
        "already prepared": {"model": prepare(groups)[0]},
        "graph.groups": {"groups": generated(), "model": Opaque()},
        "has no groups": {"groups": [], "model": Opaque()},
        "SyncBatchNorm": {"model": nn.SyncBatchNorm(2)},
        "cannot hold": {"model": nn.Sequential(nn.Linear(2, 2), embedding.Embedding(2))},
        "differ in their snapshot groups": {"groups": groups[rank : rank + 5]},
        "differ in their model": {"model": graph.TGCN(3, 4 + rank, 1)},
        "differ in their balance": {"balance": bool(rank)},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            prepare(**{"groups": groups, **arguments})


@pytest.fixture(scope="module")
def failures():
    return [rank.value for rank in run(2, run_all)]


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name, failures):
    assert not (found := [own[name] for own in failures if name in own]), found[0]
