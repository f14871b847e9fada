"""A script for DDP or FSDP2 that is put together from its kinds, and is its own oracle."""

import random

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from paceline.job import session
from paceline.training import stock_loop
from tests.lending import kinds
from tests.trainers.scripts import both

STEPS = 20


def sharded(model):
    return fully_shard(model.trunk) and fully_shard(model)


def script(
    use,
    model="plain",
    loss="a mean",
    loader="drawn",
    loop="plain",
    *,
    wrap=DistributedDataParallel,
    between=lambda model, step: None,
):
    """A kind is given by its name, or as itself."""
    session.current().peers.gather(None)
    session.current().close()  # Each script starts as a process does.
    net = kinds.MODELS.get(model, model)()
    wrapped, logged = wrap(net), []
    if use:
        assert stock_loop.follow(wrapped)
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.5, weight_decay=0.01)
    torch.manual_seed(dist.get_rank())
    random.seed(0)
    batches, one_step = kinds.LOADERS.get(loader, loader)(), kinds.LOOPS.get(loop, loop)
    for step in range(STEPS):
        between(wrapped, step)
        logged.append(one_step(wrapped, batches, step, kinds.LOSSES[loss]).item())
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return net, torch.cat([torch.tensor(logged), *(b.flatten() for b in net.buffers())])


def compared(*args, **options):
    """Whether rows were lent. The weights, buffers and losses must be the stock run's."""
    stock, ours = both(script, *args, **options)
    assert stock.parameters.isfinite().all() and not stock.lent
    for one, other in ((ours.parameters, stock.parameters), (ours.extra, stock.extra)):
        assert one.allclose(other, 1e-7, 1e-8), (args, options, (one - other).abs().max())
    return any(session.current().peers.gather(ours.lent))
