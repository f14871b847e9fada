"""A sharded optimiser gives the result of the whole one, with its state divided."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paceline
from paceline.balance.ownership import Ownership, targets
from tests.runtime.ranks import run
from tests.runtime.scripts import mlp
from tests.sharded.scripts import POINTS, Recipe, assert_same, limited_memory, train


def in_groups(parameters):
    parameters = list(parameters)
    groups = [[p for p in parameters if (p.ndim > 1) == decays] for decays in (True, False)]
    settings = [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "lr": 0.3}]
    return torch.optim.SGD(settings, lr=0.1, momentum=0.9)


RECIPES = {
    "AdamW": Recipe(),
    "fused": Recipe(functools.partial(torch.optim.Adam, lr=0.02, fused=True)),
    "groups": Recipe(in_groups, accumulate=2),
    "Adafactor": Recipe(torch.optim.Adafactor),
    "Adagrad, whose state is there from the start": Recipe(torch.optim.Adagrad),
    "thawed later": Recipe(frozen=True, thaw_at=4),
}


def every_recipe(use):
    return {name: train("optimiser", recipe, use=use) for name, recipe in RECIPES.items()}


def test_these_optimisers_give_the_result_of_one_process_and_hold_each_state_once():
    alone, ranks = run(1, every_recipe, False)[0].value, run(3, every_recipe, True)
    for name, expected in alone.items():
        held = [rank.value[name]["held"] for rank in ranks]
        assert sum(held) == expected["held"] and max(held) < 0.45 * sum(held), name
        for rank in ranks:
            assert_same(rank.value[name], expected)


def with_little_memory_on_rank_2():
    with limited_memory([8000, 4000, 2400]):
        return train("optimiser", Recipe())["held"]


def test_a_rank_with_little_memory_holds_little_state():
    first, second, third = (rank.value for rank in run(3, with_little_memory_on_rank_2))
    assert first > 3 * second > 0 and third == 0


def reading_at_once(use, compiled):
    """It reads and changes the parameters straight after each step, and scales its loss."""
    torch.manual_seed(0)
    model, loader = mlp().float(), DataLoader(POINTS, 10)
    average, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", init_scale=2.0**126)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    if use:
        model, loader = paceline.prepare(model, loader, balance=False)
        optimizer = paceline.shard_optimizer(optimizer)
    forward, seen = torch.compile(model, backend="eager") if compiled else model, []
    memory = model[0].weight.detach().numpy()  # As a CUDA graph or an extension would read it.
    for step, (x, y, _) in enumerate(loader):
        loss = F.cross_entropy(forward(x.float()), y)
        scaler.scale(loss * (1e9 if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        seen.append(memory.copy())
        with torch.no_grad():
            model[2].weight.clamp_(-0.2, 0.2)
            torch._foreach_lerp_([*average.parameters()], [*model.parameters()], 0.5)
    return model.state_dict(), average.state_dict(), scaler.get_scale(), seen


@pytest.mark.parametrize("compiled", [False, True])
def test_whatever_reads_a_parameter_first_sees_its_new_values(compiled):
    expected = run(1, reading_at_once, False, False)[0].value
    for rank in run(2, reading_at_once, True, compiled):
        torch.testing.assert_close(rank.value, expected)


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        stepped = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm([p.grad for p in stepped])
        for parameter in stepped:
            parameter -= parameter.grad / norm


def refusals():
    for kind in (torch.optim.LBFGS, Normalised):
        with pytest.raises(ValueError, match=f"{kind.__name__} needs all parameters at once"):
            paceline.shard_optimizer(kind(mlp().parameters()))
    with pytest.raises(TypeError, match="not a Sequential"):
        paceline.shard_optimizer(mlp())
    with pytest.raises(ValueError, match="the same parameters"):
        layer = mlp()[2 * paceline.init().rank]
        paceline.shard_optimizer(torch.optim.Adam(layer.parameters()))
    optimizer = paceline.shard_optimizer(torch.optim.Adam(mlp().parameters()))
    with pytest.raises(ValueError, match="already sharded"):
        paceline.shard_optimizer(optimizer)
    with pytest.raises(RuntimeError, match=r"Give the optimiser to paceline\.checkpoint"):
        optimizer.state_dict()
    return True


def test_mistakes_are_refused_by_name():
    assert all(rank.value for rank in run(2, refusals))


@settings(max_examples=50, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(-50, 4000), st.floats(0.1, 10)), min_size=1, max_size=6),
    st.lists(st.integers(1, 100), min_size=1, max_size=30),
)
def test_state_fits_wherever_it_could_to_within_a_parameter(ranks, sizes):
    rooms, speeds = zip(*ranks, strict=True)
    parts, held = targets(sum(sizes), rooms, speeds, speeds), [0] * len(ranks)
    assert sum(parts) == pytest.approx(1)
    for size, owner in zip(sizes, Ownership(parts).assign(sizes), strict=True):
        held[owner] += size
    if sum(max(room, 0) for room in rooms) >= sum(sizes):
        assert all(n <= max(room, 0) + max(sizes) for n, room in zip(held, rooms, strict=True))


def test_with_memory_to_spare_state_follows_speed():
    assert targets(1000, [1e9] * 3, [4, 2, 2], [1, 1, 1]) == [0.5, 0.25, 0.25]


def test_a_rank_on_a_slow_link_owns_little():
    assert targets(1000, [1e9] * 3, [1, 1, 1], [9, 9, 2]) == [0.45, 0.45, 0.1]
