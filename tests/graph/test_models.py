"""Snapshots and groups, and that the models compute what the manual says."""

import importlib
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.nn import GATConv

from paceline import graph
from paceline.graph.overlap.attention import _Attention, edges_by_head
from tests.graph.scripts import MODELS, build, generated, same
from tests.runtime.ranks import launch

GROUPS = graph.groups(generated(), window=4)


def snapshot(nodes=2, **fields):
    return Data(**{"x": torch.ones(nodes, 1), **fields})


def test_windows_slide_and_share_their_snapshots():
    snapshots = [snapshot(nodes) for nodes in range(9)]
    groups = graph.groups(iter(snapshots), window=3, horizon=2, stride=2)
    found = [(g.start, [s.num_nodes for s in g.window], g.target.num_nodes) for g in groups]
    assert found == [(0, [0, 1, 2], 4), (2, [2, 3, 4], 6), (4, [4, 5, 6], 8)]
    assert groups[0].window[2] is groups[1].window[0]
    assert "edge_index" not in snapshots[0]
    assert groups[0].to("meta").window[2].x.is_meta
    assert groups[1].window[0].x.is_cpu


def test_weights_in_edge_attr_are_taken_up():
    weighted = snapshot(edge_index=torch.tensor([[0], [1]]), edge_attr=torch.tensor([3]))
    (group,) = graph.groups([weighted], window=1, horizon=0)
    same(group.target.edge_weight, torch.tensor([3.0]))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": torch.ones(2, 1)}, "snapshot 1 is a dict"),
        (Data(num_nodes=3), "snapshot 1: x must be"),
        (Data(edge_index=torch.tensor([[0], [1]])), "snapshot 1: x must be"),
        (snapshot(x=torch.ones(2, 5)), "snapshot 1: x is .* but an earlier"),
        (snapshot(x=torch.tensor([[0], [torch.nan]])), "not finite in row 1"),
        (snapshot(num_nodes=3), "num_nodes is 3"),
        (snapshot(edge_index=torch.zeros(3, 2).long()), "of shape .2, edges"),
        (snapshot(edge_index=torch.tensor([[0], [7]])), "holds 7, but x has 2 rows"),
        (snapshot(edge_weight=torch.ones(1)), "edge_weight must hold"),
        (snapshot(n_id=torch.arange(2)), "snapshot 0: once any snapshot has n_id"),
    ],
)
def test_a_bad_snapshot_is_named(bad, message):
    with pytest.raises((TypeError, ValueError), match=message):
        graph.groups([snapshot(), bad], window=1)


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="needs 3 snapshots, but there are 2"):
        graph.groups([snapshot()] * 2, window=2)
    with pytest.raises(ValueError, match="window must be"):
        graph.groups([snapshot()], window=0)
    with pytest.raises(ValueError, match="names a node twice"):
        graph.groups([snapshot(n_id=torch.tensor([4, 4]))] * 2, window=1)


ids = st.lists(st.integers(-3, 12), unique=True, max_size=10)


@settings(max_examples=50)
@given(ids, ids)
def test_common_nodes_are_matched_by_id(first, second):
    snapshots = [snapshot(len(n), n_id=torch.tensor(n).long()) for n in (first, second, [0])]
    rows = graph.common_nodes(*graph.groups(snapshots, window=2)[0].window)
    expected = [[first.index(node), row] for row, node in enumerate(second) if node in first]
    assert torch.stack(rows, dim=1).tolist() == expected


@pytest.mark.parametrize("name", ["tgcn", "gat-lstm"])
def test_a_node_keeps_its_state_while_it_is_away(name):
    """Against stock layers, with a cell that runs on one node at a time."""
    model = build(name, GROUPS)
    if name == "gat-lstm":
        attention = GATConv(3, 2, 4).double()
        attention.load_state_dict(model.attention.state_dict())

    def encode(s):
        if name == "gat-lstm":
            return torch.nn.functional.elu(attention(s.x, s.edge_index))
        edges = s.edge_index, s.edge_weight
        return model.second(model.first(s.x, *edges).relu(), *edges)

    for group in (GROUPS[1], GROUPS[5], GROUPS[9]):
        states = {}
        for s in group.window:
            for node, x in zip(s.n_id.tolist(), encode(s), strict=True):
                states[node] = model.cell(x, states.get(node))
        last = [states[node] for node in group.window[-1].n_id.tolist()]
        hidden = torch.stack([state[0] if name == "gat-lstm" else state for state in last])
        same(model(group.window), model.head(hidden))


@pytest.mark.parametrize("name", MODELS)
def test_the_first_snapshot_of_a_window_matters(name):
    model, window = build(name, GROUPS), GROUPS[9].window
    changed = window[0].clone()
    changed.x = -changed.x
    assert not torch.allclose(model(window), model((changed, *window[1:])))


def import_without_torch_geometric():
    for name in [name for name in sys.modules if name.startswith("paceline")]:
        del sys.modules[name]
    sys.modules["torch_geometric"] = None
    importlib.import_module("paceline")
    importlib.import_module("paceline.graph")


def test_without_torch_geometric_only_this_import_fails_and_says_what_to_install():
    (rank,) = launch(1, import_without_torch_geometric)
    assert rank.error.endswith("pip install 'paceline[graph]'\n")
    assert 'import_module("paceline.graph")' in rank.error


@pytest.mark.parametrize(("nodes", "count"), [(1, 5), (2, 0), (6, 30)])
def test_attention_has_the_right_gradient_under_dropout_and_with_parallel_edges(nodes, count):
    torch.manual_seed(0)
    edges = edges_by_head(torch.randint(nodes, (2, count)), nodes, 2, False)
    rows, scores = (torch.randn(size).double() for size in [(2 * nodes, 3), 2 * count])
    kept = 2.0 * torch.randint(2, scores.shape).double()
    inputs = rows.requires_grad_(), scores.requires_grad_()
    assert torch.autograd.gradcheck(lambda *given: _Attention.apply(*given, kept, edges), inputs)
