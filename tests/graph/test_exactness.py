"""Any number of workers and lanes gives the loss and parameters of plain sequential training."""

import contextlib
import functools
import itertools
import pickle

import pytest
import torch

from paceline import graph
from tests.graph.scripts import MODELS, build, fit, generated, same
from tests.runtime.ranks import run
from tests.support import public_data

FILES = {
    "covid": ("england_covid.json", {}),
    "tennis": ("twitter_tennis_rg17.json", {}),
    "college": ("CollegeMsg.txt", {"period": "1d"}),
}


@functools.cache
def groups_of(data):
    """Eleven groups, so that in batches of five the last has fewer groups than workers."""
    if data == "generated":
        return graph.groups(generated(), window=3)
    name, options = FILES[data]
    snapshots = graph.read(public_data(f"graphs/{name}"), **options)
    for snapshot in snapshots:
        snapshot.x = snapshot.x.double().log1p()
    groups = graph.groups(snapshots, window=3)
    return groups[:6] + groups[-1 : 6 : -len(groups) // 5][:5]


def train(data, groups, model, options=None):
    epochs = 2 if data == "generated" else 1
    return fit(build(model, groups), groups, options, batch_size=5, epochs=epochs)


@functools.cache
def plain(data, model):
    return train(data, groups_of(data), model)


def every_case(pickled):
    graphs = pickle.loads(pickled)  # As an argument, each tensor would take a file descriptor.
    return {
        (data, model, lanes): train(data, graphs[data], model, {"lanes": lanes})
        for data, model, lanes in itertools.product(graphs, MODELS, (1, 2))
    }


@functools.cache
def prepared(workers):
    """One start of the ranks serves all the graphs that are at hand."""
    graphs = {}
    for data in ("generated", *FILES):
        with contextlib.suppress(pytest.skip.Exception):
            graphs[data] = groups_of(data)
    return [rank.value for rank in run(workers, every_case, pickle.dumps(graphs))]


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("data", ["generated", *FILES])
def test_training_is_that_of_one_plain_process(data, workers, model, lanes):
    expected = plain(data, model)
    first, *others = (cases[data, model, lanes] for cases in prepared(workers))
    same(first, expected)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    start = build(model, groups_of(data)).state_dict()
    assert all(not torch.equal(start[name], value) for name, value in first[1].items())


@pytest.mark.parametrize("data", ["generated", "college"])
def test_those_graphs_hold_the_hard_cases(data):
    groups = groups_of(data)
    assert len(groups) == 11
    for position in (0, 1, 2):
        assert any(group.window[position].num_nodes == 0 for group in groups)
    assert any(group.target.num_nodes == 0 for group in groups)
    ids = [[set(snapshot.n_id.tolist()) for snapshot in group.window] for group in groups]
    assert any((first & last) - middle for first, middle, last in ids)
