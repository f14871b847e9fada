"""Kinds of model, loss and loop that scripts for DDP have. None knows of Paceline.

Each model takes rows of `WIDTH` values and their labels, and gives `WIDTH` values for each row.
Some also give a loss of their own.
"""

import contextlib
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH = 6


def layers(*middle):
    return nn.Sequential(nn.Linear(WIDTH, 8), *middle, nn.Tanh(), nn.Linear(8, WIDTH))


class Net(nn.Module):
    """`body` is the forward pass, as a function of the model, the rows and the labels."""

    def __init__(self, body=lambda self, x, y: self.trunk(x), *middle, **more):
        super().__init__()
        self.trunk, self.body = layers(*middle), body
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, x, y):
        return self.body(self, x, y)


@dataclass
class Output:
    z: torch.Tensor
    loss: torch.Tensor


def with_loss(loss_of):
    return lambda: Net(lambda self, x, y: Output(z := self.trunk(x), loss_of(z, y)))


def by_token(z, y):
    return F.cross_entropy(z[:, :, None].expand(-1, -1, y.shape[1]), y)


def by_shared_count(z, y):
    dist.all_reduce(count := (y >= 0).sum())
    return z.square().sum() / count


def routed(z, _):
    load = F.one_hot(z.argmax(1), WIDTH).to(z.dtype).mean(0)
    return z.square().mean() + 0.01 * (load * z.softmax(1).mean(0)).sum()


class AddsAGradient(torch.autograd.Function):
    """As some mixtures of experts add their router's loss."""

    @staticmethod
    def forward(ctx, z, loss):
        return z.clone()

    @staticmethod
    def backward(ctx, slope):
        return slope, slope.new_ones(())


def injecting(self, x, y):
    return AddsAGradient.apply(z := self.trunk(x), z.mean(0).square().sum())


def remembering(self, x, y):
    z = self.trunk(x + self.state[: len(x)])
    self.state = F.pad(z.detach(), (0, 0, 0, 16))
    return z


def counting(self, x, y):
    self.calls += 1
    return self.trunk(x) * (1 + 0.01 * self.calls)


def averaging(self, x, y):
    z = self.trunk(x)
    self.centre.lerp_(z.detach().mean(0), 0.1)
    return z - self.centre


def with_buffer(body):
    model = Net(body)
    model.register_buffer("centre", torch.zeros(WIDTH))
    return model


def switching(self, x, y):
    z = self.trunk(x)
    return z - self.mixing * z.flip(0)


def branching(self, x, y):
    """Only the ranks whose batch asks for it call the second part."""
    z = self.trunk(x)
    return self.other(z) if x.sum() > 0 else z + 0 * sum(p.sum() for p in self.other.parameters())


def by_rank(self, x, y):
    return self.trunk(x) * (1 + dist.get_rank())


def recomputed(reentrant):
    def body(self, x, y):
        return checkpoint(self.trunk, self.stem(x), use_reentrant=reentrant)

    return lambda: Net(body, stem=nn.Linear(WIDTH, WIDTH))


def images():
    norm = nn.Unflatten(1, (2, 2, 2)), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten()
    return Net(Net().body, *norm, nn.BatchNorm1d(8, momentum=None))


def recurrent(self, x, y):
    return self.trunk(self.cell(x[:, :, None])[1][0][-1])


def attending(self, x, y):
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    return self.trunk(self.block(x.view(-1, 3, 2), mask).flatten(1))


def tossing(self, x, y):
    z = self.trunk(x)
    return z + 0.5 * z.roll(1, 0) if random.random() < 0.3 else z


AT_THE_ROOT = {
    "plain": Net,
    "BatchNorm": images,
    "an LSTM": lambda: Net(recurrent, cell=nn.LSTM(1, WIDTH, batch_first=True)),
    "attention": lambda: Net(
        attending, block=nn.TransformerEncoderLayer(2, 1, 4, 0.0, batch_first=True)
    ),
    "a squeeze": lambda: Net(lambda self, x, y: self.trunk(x)[:, None].squeeze().softmax(1)),
    "checkpoints": recomputed(reentrant=False),
    "reentrant checkpoints": recomputed(reentrant=True),
    "its own mean": with_loss(lambda z, _: z.square().mean()),
    "its own sum": with_loss(lambda z, _: z.square().sum()),
    "its own mean over tokens": with_loss(by_token),
}
"""Models whose whole call can be lent."""

INSIDE = {
    "a router's loss": with_loss(routed),
    "a loss that calls its peers": with_loss(by_shared_count),
    "a hinge that is slack at first": with_loss(lambda z, _: (z.std(0) - 0.3).relu().sum()),
    "a sum and a mean": with_loss(lambda z, _: z.square().mean() + 0.1 * z.sum()),
    "a gradient that backward adds": lambda: Net(injecting),
    "rows in pairs": lambda: Net(lambda self, x, y: self.trunk(x) * self.trunk(x).flip(0)),
    "a plain part beside a unit": lambda: Net(
        lambda self, x, y: self.trunk(x) * self.other(x).flip(0), other=nn.Linear(WIDTH, WIDTH)
    ),
    "a part that is computed again": lambda: Net(
        lambda self, x, y: self.trunk(x) + checkpoint(self.other, x, use_reentrant=False).flip(0),
        other=layers(),
    ),
    "a row's place": lambda: Net(lambda self, x, y: self.trunk(x) + torch.arange(len(x))[:, None]),
    "a detached mean": lambda: Net(lambda self, x, y: self.trunk(x) - x.mean(0)),
    "state from batch to batch": lambda: Net(remembering, state=torch.zeros(16, WIDTH)),
    "a count of its calls": lambda: Net(counting, calls=0),
    "a moving average": lambda: with_buffer(averaging),
    "a part that only some ranks call": lambda: Net(branching, other=layers()),
    "another function on each rank": lambda: Net(by_rank),
    "Python's generator": lambda: Net(tossing),
    "BatchNorm and its own loss": lambda: Net(
        lambda self, x, y: Output(z := self.trunk(x), by_token(z, y)), nn.BatchNorm1d(8)
    ),
}
"""Models of which only a part can."""

MODELS = AT_THE_ROOT | INSIDE | {"a switch": lambda: Net(switching, mixing=0.0)}


def contrastive(z, x, step):
    z = F.normalize(z)
    return F.cross_entropy(z @ z.T.roll(1, 1), torch.arange(len(z)))


def dice(z, x, step):
    p, t = z.sigmoid(), (x > 0).to(z.dtype)
    return 1 - (2 * (p * t).sum(0) / (p.sum(0) + t.sum(0))).mean()


def gathered(z, x, step):
    everyones = [torch.empty_like(z) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, z.detach().contiguous())
    return (z @ torch.cat(everyones).T).logsumexp(1).mean()


LOSSES = {
    "a mean": lambda z, x, step: F.mse_loss(z, x),
    "a sum": lambda z, x, step: 0.1 * F.l1_loss(z, x, reduction="sum"),
    "contrastive": contrastive,
    "Dice": dice,
    "a root": lambda z, x, step: F.mse_loss(z, x).sqrt(),
    "detached": lambda z, x, step: ((z - z.detach().mean(0)) / z.detach().std()).sigmoid().mean(),
    "starting late": lambda z, x, step: F.mse_loss(z, x) + (step > 11) * z.T.cov().square().mean(),
    "gathered": gathered,
}


def drawn(rows=6, *, ragged=False):
    """A `get_batch` that draws from the global generator, as does all else in the script."""
    while True:
        count = rows + (int(torch.randint(3, ())) if ragged else 0)
        y = torch.randint(WIDTH, (count, 4))
        yield torch.randn(count, WIDTH), y.masked_fill(torch.arange(4) > y[:, :1], -100)


def mixed_up():
    for x, y in drawn():
        yield 0.7 * x + 0.3 * x.view(-1, 2, WIDTH).flip(1).flatten(0, 1), y


def padded_late():
    """At first a mean over tokens looks like one over rows."""
    for step, (x, y) in enumerate(drawn()):
        yield x, y if step > 9 else y.abs() % WIDTH


LOADERS = {
    "drawn": drawn,
    "ragged": lambda: drawn(ragged=True),
    "mixup": mixed_up,
    "padded late": padded_late,
}


def whole(output, x, step, loss_of):
    if isinstance(output, Output):
        return loss_of(output.z, x, step) + output.loss
    return loss_of(output, x, step)


def plain(model, batches, step, loss_of):
    x, y = next(batches)
    (loss := whole(model(x, y), x, step, loss_of)).backward()
    return loss


def two_views(model, batches, step, loss_of):
    x, y = next(batches)
    first, second = model(x, y), model(x.flip(1), y)
    (loss := whole(first, x, step, loss_of) * whole(second, x, step, loss_of)).backward()
    return loss


def accumulating(model, batches, step, loss_of):
    with getattr(model, "no_sync", contextlib.nullcontext)():
        first = plain(model, batches, step, loss_of)
    return first + plain(model, batches, step, loss_of)


def evaluating_alone(model, batches, step, loss_of):
    loss = plain(model, batches, step, loss_of)
    if dist.get_rank() == 0 and not any(True for _ in model.buffers()):
        with torch.no_grad():
            model.module.trunk(torch.ones(3, WIDTH))
    dist.barrier()
    return loss


def from_a_learned_input(model, batches, step, loss_of):
    x, y = next(batches)
    (loss := whole(model(x.requires_grad_(), y), x.detach(), step, loss_of)).backward()
    return loss + x.grad.square().sum()


LOOPS = {
    "plain": plain,
    "two views": two_views,
    "accumulating": accumulating,
    "evaluating alone": evaluating_alone,
    "a gradient for the input": from_a_learned_input,
}
