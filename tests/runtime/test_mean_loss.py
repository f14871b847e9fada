"""A loss passes as a mean only if regrouping its samples keeps the gradient."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from paceline.guards.mean_loss import NoMeanError, term_sizes

SAMPLES, TOKENS, WIDTH = 4, 3, 8


class Batch:
    def __init__(self, model, x, y):
        self.model, self.x, self.y = model, x, y
        self.each = model["layer"](model["table"](x))
        self.out, self.label = self.each[:, 0], y[:, 0]
        self.other = self.each[:, 1]

    def token_loss(self, labels, **options):
        return F.cross_entropy(self.each.flatten(0, 1), labels.flatten(), **options)

    def against_each(self, scores):
        return F.cross_entropy(scores, torch.arange(len(scores)))

    def penalty(self):
        return sum(parameter.pow(2).sum() for parameter in self.model.parameters())

    def looked_up(self):
        return self.model["table"](self.label)


def shifted(y):
    return F.pad(y[:, 1:], (0, 1), value=-100)


MEANS = {
    "cross-entropy": lambda b: F.cross_entropy(b.out, b.label),
    "smoothed": lambda b: F.cross_entropy(b.out, b.label, label_smoothing=0.1),
    "soft labels": lambda b: F.cross_entropy(b.out, F.one_hot(b.label, WIDTH).double()),
    "squares": lambda b: F.mse_loss(b.out, b.other.detach()),
    "by hand": lambda b: (b.out.softmax(-1) - 0.3).abs().sum(1).mean(),
    "binary": lambda b: F.binary_cross_entropy_with_logits(b.out[:, 0], b.label % 2 * 1.0),
    "summed and divided": lambda b: F.cross_entropy(b.out, b.label, reduction="sum") / len(b.x),
    "batchmean": lambda b: F.kl_div(b.out.log_softmax(1), b.other.exp(), reduction="batchmean"),
    "equally many tokens": lambda b: b.token_loss(shifted(b.y)),
    "tokens as an axis": lambda b: F.cross_entropy(b.each.transpose(1, 2), b.y),
    "scaled": lambda b: torch.tensor(1024.0) * (0.5 * b.out.square().mean() / 3),
    "stacked": lambda b: torch.stack([b.out.mean(), b.other.square().mean()]).sum(),
    "with a penalty": lambda b: b.out.square().mean() + 0.1 * b.penalty(),
    "pairs within a sample": lambda b: 1 - F.cosine_similarity(b.out, b.other).mean(),
}

OTHERS = {
    "summed": lambda b: F.cross_entropy(b.out, b.label, reduction="sum"),
    "summed by hand": lambda b: b.out.square().sum() / 100,
    "summed from a table": lambda b: b.looked_up().square().sum(),
    "times the batch": lambda b: b.out.square().mean() * len(b.x),
    "a mean and a sum": lambda b: b.out.square().mean() + b.other.abs().sum(),
    "ragged tokens": lambda b: b.token_loss(b.y.masked_fill(b.y < 3, -100)),
    "masked by hand": lambda b: (b.each.sum(2) * (b.y > 2)).sum() / (b.y > 2).sum(),
    "picked": lambda b: b.each[b.y > 2].square().mean(),
    "class weights": lambda b: F.cross_entropy(b.out, b.label, torch.arange(1.0, 9).double()),
    "root": lambda b: b.out.square().mean().sqrt(),
    "norm": lambda b: b.out.norm(),
    "dice": lambda b: 1 - (b.out.sigmoid() * b.other).sum() / b.out.sigmoid().sum(),
    "contrastive": lambda b: b.against_each(b.out @ b.other.T),
    "detached keys": lambda b: b.against_each(b.out @ b.other.detach().T),
    "by einsum": lambda b: b.against_each(torch.einsum("ad,bd->ab", b.out, b.other)),
    "by broadcast": lambda b: b.against_each((b.out[:, None] * b.other[None]).sum(-1)),
    "distances": lambda b: torch.cdist(b.out, b.other).mean(),
    "centred": lambda b: (b.out - b.out.mean(0)).square().mean(),
    "centred on one number": lambda b: (b.out - b.out.mean()).square().mean(),
    "neighbours": lambda b: (b.out * b.other.roll(1, 0)).mean(),
    "softmax over the batch": lambda b: b.out.log_softmax(-2).mean(),
}


def setting():
    torch.manual_seed(3)
    model = nn.ModuleDict({"table": nn.Embedding(WIDTH, 5), "layer": nn.Linear(5, WIDTH)})
    return model.double(), *torch.randint(WIDTH, (2, 2 * SAMPLES, TOKENS))


def is_kept_by_regrouping(loss):
    model, x, y = setting()

    def gradient(ranks):
        parts = zip(x.chunk(ranks), y.chunk(ranks), strict=True)
        total = sum(loss(Batch(model, *part)) for part in parts) / ranks
        return torch.autograd.grad(total, model["table"].weight)[0]

    return torch.allclose(gradient(1), gradient(2))


def judge(loss):
    model, x, y = setting()
    return term_sizes(loss(Batch(model, x[:SAMPLES], y[:SAMPLES])), SAMPLES)


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_passes(name):
    assert is_kept_by_regrouping(MEANS[name])
    assert judge(MEANS[name])


@pytest.mark.parametrize("name", OTHERS)
def test_a_loss_that_regrouping_changes_does_not(name):
    assert not is_kept_by_regrouping(OTHERS[name])
    with pytest.raises(NoMeanError):
        judge(OTHERS[name])


def test_a_sum_over_the_tokens_of_all_ranks_passes():
    model, x, y = setting()
    loss = Batch(model, x, y).token_loss(y, reduction="sum") / torch.tensor(37)
    assert term_sizes(loss * 2, len(x), tokens=37) == []
