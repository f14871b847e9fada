"""Uneven shares over FSDP2 give the parameters of one process."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

import paceline
from paceline.reporting import process
from tests.runtime.ranks import run
from tests.runtime.scripts import Points, mlp
from tests.sharded.scripts import POINTS, Recipe, assert_same, build, train, whole

RECIPES = {
    "tied, clipped, and an empty share": Recipe(),
    "accumulation": Recipe(accumulate=2),
    "accumulation with no reduction": Recipe(accumulate=7, hold_gradients=True),
    "frozen, and thawed later": Recipe(frozen=True, thaw_at=4),
    "activation checkpointing": Recipe(recompute="plain"),
    "reentrant checkpointing": Recipe(recompute="reentrant"),
    "built on the meta device": Recipe(meta=True),
    "kept gathered for backward": Recipe(fsdp={"reshard_after_forward": False}),
    "mixed precision": Recipe(precision=torch.float32),
}


def every_recipe(sharding, use):
    return {name: train(sharding, recipe, use=use) for name, recipe in RECIPES.items()}


@pytest.fixture(scope="module")
def alone():
    return run(1, every_recipe, None, False)[0].value


def test_these_scripts_give_the_result_of_one_process(alone):
    for rank in run(3, every_recipe, "fsdp", True):
        for name, ours in rank.value.items():
            assert len(ours["shares"]) > 2, name
            assert_same(ours, alone[name], 1e-4 if "precision" in name else 1e-9)


def wide(use):
    """Large enough for the tuner to race its plans in segments, with shards that need padding."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 400), *(nn.Linear(400, 400) for _ in range(4))).double()
    loader = DataLoader(POINTS, 10)
    if use:
        for unit in (*model, model):
            fully_shard(unit, mesh=dist.init_device_mesh("cpu", (3,)))
        model, loader = paceline.prepare(model, loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, _, _ in loader:
        model(x).square().mean().backward()
        optimizer.step()
    return whole(model.state_dict())


def test_the_result_is_exact_while_the_tuner_tries_plans():
    torch.testing.assert_close(run(3, wide, True)[0].value, run(1, wide, False)[0].value)


def unseeded(mesh):
    """The second replica starts with other values, which it must give up."""
    return train("fsdp", Recipe(mesh=mesh, offset=0 if dist.get_rank() < mesh[1] else 0.1))


@pytest.mark.parametrize("mesh", [(2, 2), (2, 1)])
def test_a_mesh_that_shards_and_replicates(alone, mesh):
    for rank in run(mesh[0] * mesh[1], unseeded, mesh):
        torch.testing.assert_close(
            rank.value["weights"], alone["tied, clipped, and an empty share"]["weights"]
        )


def first_keeps_its_shard_on_the_host():
    offload = {"offload_policy": CPUOffloadPolicy(pin_memory=False)}
    return train("fsdp", Recipe(fsdp={} if dist.get_rank() else offload))


def test_offloading_changes_no_result(alone):
    for rank in run(2, first_keeps_its_shard_on_the_host):
        assert_same(rank.value, alone["tied, clipped, and an empty share"])


def stock_and_ours():
    return [train("fsdp", Recipe(per_rank=True), use=use) for use in (False, True)]


def test_a_script_with_a_distributed_sampler_keeps_its_meaning():
    stock, ours = run(2, stock_and_ours)[0].value
    assert len(ours["shares"]) > 2
    torch.testing.assert_close(ours["weights"], stock["weights"], rtol=1e-9, atol=1e-9)
    size = sum(tensor.nbytes for name, tensor in ours["weights"].items() if name != "again.weight")
    assert size < ours["progress"]["gathered_bytes"] < 2 * size
    assert ours["progress"]["sharded_bytes"] == 4 * size


def with_a_slow_rank(mesh):
    model = build(Recipe(mesh=mesh), "fsdp")
    if dist.get_rank() == 1:
        model.blocks[0][1].register_forward_hook(lambda *_: time.sleep(0.05))
        model.blocks[1][1].register_full_backward_hook(lambda *_: time.sleep(0.05))
    model, loader = paceline.prepare(model, DataLoader(POINTS, 5), balance=False)
    for x, _, _ in loader:
        model(x).mean().backward()
    return process.current().ranks


@pytest.mark.parametrize("mesh", [(), (2, 1)])
def test_waiting_at_each_layer_is_not_counted_as_compute(mesh):
    quick, slow = run(2, with_a_slow_rank, mesh)[0].value
    assert quick.waiting_seconds > 0.6 * (slow.compute_seconds - quick.compute_seconds) > 0.3


def carrying_state():
    cell = fully_shard(nn.RNNCell(6, 4).double(), mesh=dist.init_device_mesh("cpu", (2,)))
    cell, loader = paceline.prepare(cell, DataLoader(POINTS, 10))
    state = None
    for x, _, _ in loader:
        state = cell(x, state if state is None else state.detach())
        state.mean().backward()


def test_state_that_is_carried_between_batches_holds_the_shares():
    assert run(2, carrying_state)[0].logged("an output of the last batch is an input")


def refusals():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    loader, mesh = DataLoader(POINTS, 8), dist.init_device_mesh("cpu", (2,))
    stages = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))

    def half_sharded():
        model = mlp()
        fully_shard(model[0], mesh=mesh)
        return model

    def first_generation():
        model = FullyShardedDataParallel.__new__(FullyShardedDataParallel)
        nn.Module.__init__(model)
        return model

    mistakes = {
        "FSDP1": first_generation,
        "tensor parallelism": lambda: parallelize_module(mlp(), mesh, {"0": ColwiseParallel()}),
        "pipeline parallelism": lambda: fully_shard(mlp(), mesh=stages["data"]),
        "'2.weight' is not sharded": half_sharded,
    }
    for cause, make in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            paceline.prepare(make(), loader)
    model = fully_shard(mlp(), mesh=mesh)
    with pytest.raises(ValueError, match="Leave out pieces"):
        paceline.prepare(model, loader, pieces=True)
    with pytest.raises(ValueError, match="sharded with its parameters"):
        paceline.shard_optimizer(torch.optim.SGD(model.parameters()))
    model, loader = paceline.prepare(model, loader)
    scale = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": scale}], lr=0.1)
    with pytest.raises(RuntimeError, match="not sharded, and whose gradient is this rank's alone"):
        for x, _, _ in loader:
            (model(x) * scale).mean().backward()
            optimizer.step()
    return scale.item()


def test_what_cannot_be_balanced_is_refused_by_name():
    assert [rank.value for rank in run(2, refusals)] == [1, 1]


def evaluate_beside_a_dropped_model():
    model = mlp()
    kept = [paceline.prepare(fully_shard(model), DataLoader(Points(), 8))]
    del model
    if dist.get_rank():
        kept.clear()
        gc.collect()
    return sum(len(x) for x, _, _ in paceline.split(DataLoader(Points(9), 8)))


def test_a_model_that_only_some_ranks_have_collected_holds_up_no_evaluation():
    assert sum(rank.value for rank in run(2, evaluate_beside_a_dropped_model)) == 9
