"""Dynamic graph networks train as in one plain process on the CPU. On a GPU, lanes are streams."""

import pytest

pytest.importorskip("paceline.graph", exc_type=ImportError)

import paceline
from paceline import graph
from tests.graph.scripts import MODELS, build, fit, generated, same

# The small cache evicts, so memory that one lane made is freed while the other may still read it.
TWO_LANES = {"lanes": 2, "cache_bytes": 8000}


def train(name, options, epochs):
    groups = graph.groups(generated(), window=3)
    model = build(name, groups)
    if options is not None:
        model.to(paceline.init().device)
    return fit(model, groups, options, epochs=epochs)


def check(ranks, one_process, name, options, epochs):
    expected = one_process(train, name, None, epochs)
    for result in ranks(3).run(train, name, options, epochs):
        same(result, expected)


@pytest.mark.parametrize("name", MODELS)
def test_on_two_lanes(ranks, one_process, name):
    check(ranks, one_process, name, TWO_LANES, epochs=3)


def test_while_one_lane_is_tried_against_two(ranks, one_process):
    check(ranks, one_process, "tgcn", {}, epochs=10)
