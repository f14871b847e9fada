"""A script of one process whose samples depend on each other gets its result, or is stopped."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import paceline
from paceline.gradients import whole_batch_norm
from paceline.guards.coupling import joins_samples
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, fit, mlp, plain, with_paceline


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=self.reentrant)


def recomputed(reentrant):
    model = Recomputed(nn.Linear(6, 6).double(), normalised())
    model.reentrant = reentrant
    return model


def normalised():
    return mlp(nn.Sequential(nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten(), nn.Tanh()))


BY_CLASS = torch.arange(1.0, 4, dtype=torch.float64)
NORMALISED = {
    "plain": {"model": normalised},
    "a last batch that leaves a rank without samples": {"model": normalised, "batch_size": 47},
    "checkpoints": {"model": functools.partial(recomputed, False)},
    "reentrant checkpoints": {"model": functools.partial(recomputed, True)},
    "a weighted loss": {
        "model": normalised,
        "loss": lambda model, x, y: F.cross_entropy(model(x), y, BY_CLASS),
        "options": {"weight": lambda batch: BY_CLASS[batch[1]].sum()},
    },
}


def each_normalised(prepare):
    return {name: fit(prepare, **options)[0] for name, options in NORMALISED.items()}


def test_batch_norm_has_the_statistics_of_the_whole_batch():
    alone = run(1, each_normalised, plain)[0].value
    for rank in run(3, with_paceline, each_normalised):
        torch.testing.assert_close(rank.value, alone, rtol=1e-9, atol=1e-11)


def test_local_statistics_are_an_option_and_end_the_same_everywhere():
    local, options = {"PACELINE_BATCH_NORM": "local"}, {"model": normalised, "batch_size": 47}
    first, *others = (rank.value[0] for rank in run(3, with_paceline, fit, env=local, **options))
    assert not first["0.weight"].allclose(run(1, fit, plain, **options)[0].value[0]["0.weight"])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def unequal_calls():
    whole_batch_norm._SECONDS_TO_MEET = 1.0
    with pytest.raises(ValueError, match="leave pieces out"):
        with_paceline(fit, model=normalised, options={"pieces": True})
    model, loader = paceline.prepare(normalised(), torch.utils.data.DataLoader(Points(), 8))
    for x, _, _ in loader:
        if paceline.init().rank == 0:
            model(x)
        paceline.job.session.current().peers.gather(None)


def test_batch_norm_that_cannot_see_the_whole_batch_is_refused_by_name():
    first, _ = launch(2, unequal_calls)
    assert "only some ranks have come to a BatchNorm" in first.error
    assert "PACELINE_BATCH_NORM=local" in first.error


def dice(z, y):
    p, t = z.sigmoid(), F.one_hot(y, 3)
    return 1 - (2 * (p * t).sum(0) / (p.sum(0) + t.sum(0))).mean()


COUPLED = {
    "Dice": dice,
    "a root": lambda z, y: F.cross_entropy(z, y).sqrt(),
    "a covariance": lambda z, y: F.cross_entropy(z, y) + z.T.cov().square().sum(),
    "contrastive": lambda z, y: F.cross_entropy(z @ z.T, torch.arange(len(z)).roll(1)),
}
APART = {
    "cross-entropy": F.cross_entropy,
    "by class": lambda z, y: F.cross_entropy(z, y, BY_CLASS),
    "L1": lambda z, y: F.l1_loss(z[:, 0], y.double()),
    "linear": lambda z, y: z.mean(),
}


@pytest.mark.parametrize("name", COUPLED | APART)
def test_a_second_derivative_tells_the_losses_apart(name):
    z, y = torch.randn(8, 3, dtype=torch.float64, requires_grad=True) * 1, Points(8).y
    assert joins_samples((COUPLED | APART)[name](z, y), [z], 8) == (name in COUPLED)


def test_two_views_of_a_sample_may_be_compared():
    z = torch.randn(16, 3, requires_grad=True) * 1
    assert not joins_samples(F.cosine_similarity(*z.chunk(2)).mean(), [z], 8)


def coupled_from(first, **options):
    updates = []
    register_optimizer_step_post_hook(lambda *_: updates.append(None))

    def loss(model, x, y):
        return (dice if len(updates) + 1 >= first else F.cross_entropy)(model(x), y)

    try:
        fit(paceline.prepare, loss=loss, options=options)
    except RuntimeError as error:
        return len(updates), str(error)
    return len(updates), None


@pytest.mark.parametrize(("first", "updates"), [(1, 0), (6, 8)])
def test_a_coupled_loss_stops_the_run_and_is_told_what_to_do(first, updates):
    for rank in run(2, coupled_from, first, balance=True):
        assert rank.value[0] == updates and "wrap the model in DDP" in rank.value[1]


def test_a_script_that_keeps_even_shares_sees_to_its_loss_itself():
    assert run(2, coupled_from, 1, balance=False)[0].value == (12, None)
