"""Under shares that change at every step, training gives the parameters of one process."""

import contextlib
import dataclasses
import functools
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, WeightedRandomSampler

import paceline
from tests.runtime.ranks import run
from tests.runtime.scripts import Points, Stream, batches_of, fit, mlp, plain, with_paceline

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


class Branches(nn.Module):
    """One layer is used by few samples, one by none, and one parameter only by the loss."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = mlp(), mlp(), mlp()
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        logits = self.common(x)
        rare = x[:, 0] > 1.5
        if rare.any():
            logits = logits + rare[:, None] * self.rare(x)
        return {"logits": logits, "note": "not a tensor"}


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


class Opaque(Branches):
    def forward(self, x):
        return Output(super().forward(x)["logits"])


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.rest, self.reentrant = nn.Linear(6, 6).double(), mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=self.reentrant)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 3, sparse=True).double()

    def forward(self, x):
        return self.table((x[:, 0] * 5).long() % 40)


class Ragged:
    """A batch sampler with no stated size, that draws from Python's generator."""

    def __iter__(self):
        order = iter(random.sample(range(50), 50))
        return iter([list(itertools.islice(order, size)) for size in (2, 17, 1, 9, 21)])


class Assorted(nn.Module):
    """Gradients of three types, one of them large and one not in row order."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(6, 30_000).double()
        self.image = nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex128))
        self.unused = nn.Parameter(torch.ones(5, dtype=torch.float32))

    def forward(self, x):
        images = self.wide(x).view(len(x), -1, 2, 2, 2).mean(1)
        return (self.image(images).flatten(1) * self.phase).abs()


def by_parts(model, x, y):
    return F.cross_entropy(model[2](model[1](model[0](x))), y)


def changed_in_place(model, x, y):
    return F.cross_entropy(model(x).mul_(2), y)


def with_gradient_penalty(model, x, y):
    logits = model(x := x.clone().requires_grad_())
    (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
    return F.cross_entropy(logits, y) + slope.square().sum(1).mean()


def with_an_earlier_backward(model, x, y):
    logits = model(x)
    logits.square().mean().backward(retain_graph=True)
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad.data / 2
    return F.cross_entropy(logits, y)


def tempered(model, x, y):
    return F.cross_entropy(model(x)["logits"] / model.temperature, y)


def from_dataclass(model, x, y):
    return F.cross_entropy(model(x).logits, y)


def penalised(model, x, y):
    return F.cross_entropy(model(x), y) + 0.05 * sum(p.square().sum() for p in model.parameters())


def two_views(model, x, y):
    return F.cross_entropy(model(x), y) + F.mse_loss(model(x), model(x.flip(1)))


def class_weighted(model, x, y):
    return F.cross_entropy(model(x), y, weight=CLASS_WEIGHTS)


def class_weight(batch):
    return CLASS_WEIGHTS[batch[1]].sum()


def masked_mean(model, x, y):
    """Like a token average: a rank can hold no target at all, and then gets NaN."""
    return (F.cross_entropy(model(x), y, reduction="none") * (y > 0)).sum() / (y > 0).sum()


def target_count(batch):
    return (batch[1] > 0).sum()


def accumulate(prepare, *, quiet, model=Branches, loss=tempered, batch=12, **options):
    """Four micro-batches a step, over epochs of five. `quiet` says which run under `no_sync`."""
    torch.manual_seed(0)
    model, loader = prepare(model(), DataLoader(Points(), batch, shuffle=True), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    seen = []
    for step, (x, y, index) in enumerate(batch for _ in range(4) for batch in loader):
        skip = step % 4 in quiet and prepare is not plain
        with model.no_sync() if skip else contextlib.nullcontext():
            (loss(model, x, y) / 4).backward()
        if step % 4 == 3:
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(step % 8 == 3))
        seen.append(index.tolist())
    return model.state_dict(), seen


def in_pieces(prepare):
    """Each rank cuts its share into pieces of two, so the ranks make unequal numbers of passes."""
    torch.manual_seed(0)
    model, loader = prepare(mlp(), DataLoader(Points(), 16))
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for x, y, index in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        for start in range(0, len(x), 2):
            quiet = start + 2 < len(x) and prepare is not plain
            with model.no_sync() if quiet else contextlib.nullcontext():
                piece = slice(start, start + 2)
                (F.cross_entropy(model(x[piece]), y[piece], reduction="sum") / len(x)).backward()
        optimizer.step()
        seen.append(index.tolist())
    return model.state_dict(), seen


def pretrained(prepare):
    """A second prepared model takes over a layer of the first, which lives on."""
    models = []

    def keep(model, loader):
        models.append(model)
        return prepare(model, loader)

    fit(keep, epochs=1)
    return fit(prepare, model=lambda: nn.Sequential(models[0][0], nn.Linear(8, 3).double()))


def dict_batches(prepare):
    def collate(samples):
        x, y, index = zip(*samples, strict=True)
        return {"x": torch.stack(x), "y": torch.stack(y), "index": list(index)}

    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(5)
    sampler = WeightedRandomSampler(torch.arange(1.0, 51), 40, False, generator)
    model, loader = prepare(mlp(), DataLoader(Points(), 16, sampler=sampler, collate_fn=collate))
    optimizer, seen = torch.optim.Adam(model.parameters(), lr=0.01), []
    for batch in (batch for _ in range(3) for batch in loader):
        optimizer.zero_grad()
        F.cross_entropy(model.forward(batch["x"]), batch["y"]).backward()
        optimizer.step()
        seen.append(batch["index"])
    return model.state_dict(), seen


def peek_and_break(prepare):
    torch.manual_seed(0)
    loader = DataLoader(Points(), 8, shuffle=True, num_workers=1, persistent_workers=True)
    model, loader = prepare(mlp(), loader)
    next(iter(loader))
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        for x, y, index in itertools.islice(loader, 5):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            seen.append(index.tolist())
    return model.state_dict(), seen


def sparse(prepare):
    torch.manual_seed(0)
    model, loader = prepare(Lookup(), DataLoader(Points(), 16))
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for x, y, index in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        seen.append(index.tolist())
    return model.state_dict(), seen


def capped(prepare):
    return fit(prepare, options={"max_samples": 6 if paceline.init().rank else None})


def compiled(prepare, *, first):
    def compile_and_prepare(model, loader):
        if first:
            return prepare(torch.compile(model, backend="eager"), loader)
        model, loader = prepare(model, loader)
        return torch.compile(model, backend="eager"), loader

    return fit(compile_and_prepare, epochs=2)


case = functools.partial
CASES = {
    "shuffled, last batch smaller than the world": case(fit),
    "last batch of one": case(fit, batch_size=7),
    "batch larger than the data": case(fit, batch_size=64, epochs=6),
    "drop_last": case(fit, drop_last=True),
    "prefetching workers": case(fit, batch_size=5, num_workers=2, epochs=2),
    "persistent workers": case(fit, batch_size=5, num_workers=1, persistent_workers=True),
    "batch sampler of uneven batches": case(fit, batch_sampler=Ragged),
    "capped shares": capped,
    "iterable": case(fit, data=Stream, shuffle=False),
    "iterable with workers": case(fit, data=Stream, shuffle=False, num_workers=2, epochs=2),
    "unused parameters": case(fit, model=Branches, loss=tempered),
    "unused parameters behind a dataclass": case(fit, model=Opaque, loss=from_dataclass),
    "penalty on the parameters": case(fit, loss=penalised),
    "several forward passes": case(fit, loss=two_views),
    "activation checkpointing": case(fit, model=case(Recomputed, False)),
    "reentrant checkpointing": case(
        fit, model=case(Recomputed, True), options={"find_unused_parameters": False}
    ),
    "reentrant checkpointing that may skip parameters": case(fit, model=case(Recomputed, True)),
    "gradients of assorted types and layouts": case(fit, model=Assorted, epochs=1),
    "the model called by its parts": case(fit, loss=by_parts),
    "an output changed in place": case(fit, loss=changed_in_place),
    "a gradient penalty": case(fit, loss=with_gradient_penalty),
    "two backward passes for one forward": case(fit, loss=with_an_earlier_backward),
    "a layer shared with an earlier model": pretrained,
    "shares cut into pieces": in_pieces,
    "token averages under no_sync, often of no token": case(
        accumulate, quiet=(0, 1, 2), model=mlp, loss=masked_mean, batch=5, weight=target_count
    ),
    "class weights": case(fit, loss=class_weighted, options={"weight": class_weight}),
    "token average": case(fit, loss=masked_mean, batch_size=10, options={"weight": target_count}),
    "accumulation": case(accumulate, quiet=()),
    "accumulation under no_sync": case(accumulate, quiet=(0, 1, 2)),
    "accumulation partly under no_sync": case(accumulate, quiet=(1,)),
    "dict batches and a weighted sampler": dict_batches,
    "a peek and early breaks": peek_and_break,
    "sparse gradients": sparse,
    "compiled before prepare": case(compiled, first=True),
    "compiled after prepare": case(compiled, first=False),
}


def all_cases():
    results = {}
    for name, script in CASES.items():
        try:
            results[name] = with_paceline(script)
        except Exception as error:
            error.add_note(f"in the case {name!r}")
            raise
    return results


def all_oracles():
    return {name: script(plain) for name, script in CASES.items()}


@pytest.fixture(scope="module")
def oracles():
    return run(1, all_oracles)[0].value


@pytest.fixture(scope="module", params=[1, 3], ids="{} ranks".format)
def ranks(request):
    return run(request.param, all_cases)


@pytest.mark.parametrize("name", CASES)
def test_parameters_and_order_are_those_of_one_process(name, ranks, oracles):
    parameters, batches = oracles[name]
    assert batches_of(rank.value[name][1] for rank in ranks) == batches
    for rank in ranks:
        torch.testing.assert_close(rank.value[name][0], parameters, rtol=1e-9, atol=1e-11)


def test_the_shares_did_change_and_kept_to_their_caps(ranks):
    for rank in ranks[1:]:
        assert len({len(part) for part in rank.value["prefetching workers"][1]}) > 1
        assert max(len(part) for part in rank.value["capped shares"][1]) <= 6
    assert not ranks[0].logged("out of turn")


def mixed_precision(prepare):
    """The scale starts too high for float16, so the first steps overflow and are skipped."""
    torch.manual_seed(0)
    model, loader = prepare(mlp().float(), DataLoader(Points(), 16, shuffle=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**34, backoff_factor=2.0**-12)
    for x, y, _ in (batch for _ in range(3) for batch in loader):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x.float()), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict(), scaler.get_scale()


def test_autocast_and_grad_scaler():
    parameters, scale = run(1, mixed_precision, plain)[0].value
    assert scale == 2.0**10
    for rank in run(3, with_paceline, mixed_precision):
        assert rank.value[1] == scale
        torch.testing.assert_close(rank.value[0], parameters, rtol=0, atol=1e-3)
