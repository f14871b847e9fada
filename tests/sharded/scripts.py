"""One small script that can be sharded in each way. As one plain process, it is its own oracle."""

import os
import signal
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from paceline.common.attributes import replaced
from paceline.compat.shards import local
from paceline.reporting import process
from paceline.sharding import plan
from tests.runtime.scripts import Points, shuffle_shares

POINTS = Points(50)
"""In batches of 8, the last has fewer samples than three ranks."""


class Network(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6), nn.LayerNorm(6))
            for _ in range(2)
        )
        self.again = nn.Linear(6, 6)
        self.again.weight = self.first.weight
        self.blocks[0].requires_grad_(not recipe.frozen)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            reentrant = self.recipe.recompute == "reentrant"
            x = checkpoint(block, x, use_reentrant=reentrant) if self.recipe.recompute else block(x)
        return self.last(self.again(x))


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02)


@dataclass(frozen=True)
class Recipe:
    optimiser: object = adamw
    mesh: tuple = ()
    frozen: bool = False
    thaw_at: int = 0
    recompute: str = ""
    meta: bool = False
    accumulate: int = 1
    hold_gradients: bool = False
    per_rank: bool = False
    precision: torch.dtype | None = None
    fsdp: dict = field(default_factory=dict)
    memory: tuple = ()
    """Each rank's free bytes, as `shard_model` is to find them."""
    offset: float = 0
    """Added to the first values of all parameters."""


def limited_memory(nbytes):
    told = {"free_bytes": lambda *_: nbytes[dist.get_rank()]} if nbytes else {}
    return replaced(plan, **told)


def build(recipe, sharding):
    device = paceline.init().device
    torch.manual_seed(0)
    model = Network(recipe).double().to(device)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += recipe.offset
    if sharding not in ("fsdp", "model"):
        return model
    weights, names = model.state_dict(), ("replicate", "shard")[-len(recipe.mesh) :]
    if recipe.meta:
        with torch.device("meta"):
            model = Network(recipe).double()
    if sharding == "model":
        with limited_memory(recipe.memory), torch.random.fork_rng([]):
            paceline.shard_model(model, model.blocks)
        if recipe.meta:
            model.load_state_dict(weights)
        return model
    shape = recipe.mesh or (dist.get_world_size(),)
    mesh = dist.init_device_mesh(device.type, shape, mesh_dim_names=names[-len(shape) :])
    policy = MixedPrecisionPolicy(recipe.precision, recipe.precision and torch.float64)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, **recipe.fsdp)
    if recipe.meta:
        from torch.distributed.tensor import distribute_tensor

        live = model.state_dict()
        shards = {n: distribute_tensor(v, mesh, live[n].placements) for n, v in weights.items()}
        model.to_empty(device=device)
        model.again.weight = model.first.weight
        model.load_state_dict(shards)
    return model


def train(sharding, recipe, *, folder=None, fault=None, use=True, **saving):
    """`sharding` is "model", "fsdp", "optimiser" or None. A `fault`: rank, step and action."""
    world, model = paceline.init(), build(recipe, sharding)
    sampler = DistributedSampler(POINTS) if recipe.per_rank else None
    loader = DataLoader(POINTS, 8, shuffle=not sampler, sampler=sampler)
    tests, epochs, shares = DataLoader(POINTS, 8), range(2), set()
    optimizer = recipe.optimiser(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 3, 1))
    if use:
        shuffle_shares()
        optimizer = paceline.shard_optimizer(optimizer) if sharding == "optimiser" else optimizer
        model, loader = paceline.prepare(model, loader)
        state = {"optimizer": optimizer, "schedule": schedule}
        paceline.checkpoint(loader, state, directory=folder, **saving)
        tests, epochs = paceline.split(tests), loader.epochs(2)
    step = loader.step if use else 0
    for _ in epochs:
        for x, y, _ in loader:
            step += 1
            shares.add(loader.shares if use else len(x))
            if step >= recipe.thaw_at > 0:
                model.requires_grad_(True)
            if recipe.hold_gradients and sharding == "fsdp":
                model.set_requires_gradient_sync(step % recipe.accumulate == 0)
            F.cross_entropy(model(x.to(world.device)), y.to(world.device)).backward()
            if step % recipe.accumulate == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            if fault and fault[:2] == (world.rank, step):
                fault[2](folder)
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    with torch.no_grad():
        for x, *_ in tests:
            total += model(x.to(world.device)).sum()
    return {
        "weights": whole(model.state_dict()),
        "tested": (paceline.all_reduce(total) if use else total).cpu(),
        "shares": shares,
        "held": sum(local(t).numel() for s in optimizer.state.values() for t in s.values()),
        "progress": dict(vars(process.current()), own_loss=None),
    }


def whole(state):
    return {
        n: (t.full_tensor() if hasattr(t, "full_tensor") else t).cpu() for n, t in state.items()
    }


def assert_same(ours, expected, tolerance=1e-9):
    for key in ("weights", "tested"):
        torch.testing.assert_close(ours[key], expected[key], rtol=tolerance, atol=tolerance)


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)
