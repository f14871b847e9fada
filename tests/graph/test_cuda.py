"""Lanes as CUDA streams. The ranks use Gloo, so one device is enough."""

import pytest
import torch

import paceline
from paceline import graph
from tests.graph.scripts import MODELS, build, fit, generated, same
from tests.runtime.ranks import run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def fit_on_gpu(name, options):
    groups = graph.groups(generated(), window=3)
    model = build(name, groups).to(paceline.init().device)
    losses, state = fit(model, groups, options, epochs=10)  # Long enough for a trial of lanes.
    return losses.cpu(), {key: value.cpu() for key, value in state.items()}


@pytest.mark.parametrize("options", [{}, {"lanes": 1}, {"lanes": 2, "cache_bytes": 8000}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_training_on_a_gpu_is_that_of_one_plain_process(name, options):
    groups = graph.groups(generated(), window=3)
    same(run(2, fit_on_gpu, name, options)[0].value, fit(build(name, groups), groups, epochs=10))
