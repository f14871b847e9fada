"""Small training scripts, put together at random from what real ones do.

Each runs with or without Paceline, so it is its own oracle.
"""

import contextlib
import copy
import random
from dataclasses import dataclass, field, fields

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    DataLoader,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

import paceline
from paceline.checkpoints import run_folder
from tests.runtime.scripts import Points, Stream, mlp, plain

EPOCHS = 3


def one_of(*choices):
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True)
class Script:
    model: str = one_of("plain", "branches", "tied", "checkpointed")
    call: str = one_of("whole", "whole", "parts")
    freezing: str = one_of("none", "thaw", "freeze", "turns", "grow")
    outside: str = one_of("none", "none", "same optimiser", "own optimiser")
    optimiser: str = one_of("sgd", "adamw", "groups", "by hand")
    sampler: str = one_of("in order", "shuffled", "weighted", "subset", "stream")
    batch: int = one_of(4, 7, 16)
    drop_last: bool = one_of(False, True)
    collate: str = one_of("default", "default", "drops", "time first")
    loss: str = one_of("mean", "tokens", "penalty")
    passes: int = one_of(1, 1, 2, 3)
    quiet: bool = one_of(True, False)
    pieces: bool = one_of(False, False, True)
    set_to_none: bool = one_of(True, False)
    clipping: bool = one_of(False, True)
    average: bool = one_of(False, True)
    evaluation: str = one_of("none", "split", "no_grad")
    look: str = one_of("none", "none", "first", "every epoch")
    exit: str = one_of("none", "none", "skip", "break")
    killed_at: int = one_of(0, 0, 2, 5, 8)

    @classmethod
    def drawn(cls, seed):
        dice = random.Random(seed)
        return cls(**{f.name: dice.choice(f.metadata["choices"]) for f in fields(cls)})

    @property
    def resumes(self):
        """A grown model fits no earlier checkpoint, and only an optimiser shows a step's end."""
        return self.killed_at and self.freezing != "grow" and self.optimiser != "by hand"

    @property
    def may_be_refused(self):
        return self.outside != "none"


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.body, self.rare = kind, mlp(), nn.Linear(6, 3).double()
        self.first, self.second = nn.Linear(6, 6).double(), nn.Linear(6, 6).double()
        self.extra = nn.Identity()
        if kind == "tied":
            self.second.weight = self.first.weight

    def forward(self, x):
        hidden = self.second(self.first(x).tanh())
        if self.kind == "checkpointed":
            logits = torch.utils.checkpoint.checkpoint(self.body, hidden, use_reentrant=False)
        else:
            logits = self.body(hidden)
        if self.kind == "branches" and (chosen := x[:, 0] > 1.2).any():
            logits = logits + chosen[:, None] * self.rare(x)
        return self.extra(logits)


def dropping(samples):
    """No batch loses all its samples, but a share may."""
    kept = [sample for sample in samples if sample[2] % 11 > 1]
    return default_collate(kept) if kept else None


def time_first(samples):
    x, y, index = default_collate(samples)
    return x.T, y, index


def loader_of(script):
    options = {
        "in order": {},
        "stream": {},
        "shuffled": {"shuffle": True},
        "weighted": {"sampler": WeightedRandomSampler(torch.arange(1.0, 51), 40)},
        "subset": {"sampler": SubsetRandomSampler(range(5, 45))},
    }[script.sampler]
    collate = {"default": None, "drops": dropping, "time first": time_first}[script.collate]
    data = Stream() if script.sampler == "stream" else Points()
    return DataLoader(data, script.batch, collate_fn=collate, drop_last=script.drop_last, **options)


def targets(batch):
    return (batch[1] > 0).sum() if batch else 0


class Run:
    def __init__(self, script, prepare, folder):
        torch.manual_seed(0)
        self.script, self.alone, self.passes = script, prepare is plain, {"done": 0}
        self.model, self.scale = Net(script.model), nn.Parameter(torch.ones(3).double())
        self.model.first.requires_grad_(script.freezing != "thaw")
        weight = {"weight": targets} if script.loss == "tokens" else {}
        self.model, self.loader = prepare(self.model, loader_of(script), **weight)
        self.average = copy.deepcopy(self.model)
        self.optimisers = self.make_optimisers()
        if folder:
            state = {str(n): optimiser for n, optimiser in enumerate(self.optimisers)}
            state |= {"average": self.average, "passes": self.passes}
            state |= {"scale": nn.ParameterList([self.scale])}
            run_folder.taken.clear()  # As in a new process.
            paceline.checkpoint(self.loader, state, directory=folder, every_steps=1)
        self.epochs = self.loader.epochs(EPOCHS) if folder else range(EPOCHS)

    def make_optimisers(self):
        script, body = self.script, list(self.model.body.parameters())
        rest = [p for p in self.model.parameters() if all(p is not other for other in body)]
        rest += [self.scale] * (script.outside == "same optimiser")
        made = {
            "sgd": [torch.optim.SGD(body + rest, 0.1, momentum=0.9, weight_decay=0.01)],
            "adamw": [torch.optim.AdamW(body + rest, 0.01, eps=1e-4)],
            "groups": [torch.optim.SGD([{"params": body, "lr": 0.2}, {"params": rest}], 0.05)],
            "by hand": [],
        }[script.optimiser]
        return made + [torch.optim.SGD([self.scale], 0.1)] * (script.outside == "own optimiser")

    def train(self, until=None):
        script = self.script
        if script.look == "first":
            next(iter(self.loader))
        for epoch in self.epochs:
            self.change_the_model(epoch)
            if script.look == "every epoch":
                next(iter(self.loader))
            for number, batch in enumerate(self.loader):
                if batch is None or (script.exit == "skip" and self.is_skipped()):
                    continue
                self.step(*batch[:2])
                if self.passes["done"] == until:
                    return None
                if script.exit == "break" and not script.resumes and number == 2:
                    break
            self.evaluate()
        return self.model.state_dict(), self.average.state_dict(), self.scale.detach()

    def is_skipped(self):
        self.passes["seen"] = self.passes.get("seen", 0) + 1
        return self.passes["seen"] % 4 == 0

    def change_the_model(self, epoch):
        freezing = self.script.freezing
        trains = {"thaw": epoch > 0, "freeze": epoch == 0, "turns": epoch != 1}.get(freezing, True)
        self.model.first.requires_grad_(trains)
        if freezing == "grow" and epoch == 1:
            self.model.extra = nn.Linear(3, 3).double()
            self.average.extra = nn.Linear(3, 3).double()
            nn.init.zeros_(self.average.extra.weight), nn.init.zeros_(self.average.extra.bias)
            if self.script.optimiser != "by hand":
                self.optimisers[0].add_param_group({"params": self.model.extra.parameters()})

    def step(self, x, y):
        script = self.script
        x = x.T if script.collate == "time first" else x
        self.passes["done"] += 1
        updates = self.passes["done"] % script.passes == 0
        size = 3 if script.pieces and script.call == "whole" else len(x)
        for start in range(0, len(x), size):
            quiet = start + size < len(x) or (script.quiet and not updates)
            with self.model.no_sync() if quiet and self.may_be_quiet else contextlib.nullcontext():
                (self.loss(x, y, slice(start, start + size)) / script.passes).backward()
        if updates:
            self.update()

    @property
    def may_be_quiet(self):
        return not self.alone and self.script.call == "whole"

    def loss(self, x, y, piece):
        script, model = self.script, self.model
        logits = model(x[piece]) if script.call == "whole" else Net.forward(model, x[piece])
        logits = logits if script.outside == "none" else logits * self.scale
        losses = F.cross_entropy(logits, y[piece], reduction="none")
        if script.loss == "tokens":
            return (losses * (y[piece] > 0)).sum() / (y > 0).sum().clamp(min=1)
        if script.loss == "penalty":
            losses = losses + 0.01 * sum(p.square().sum() for p in model.body.parameters())
        return losses.sum() / len(x)

    @torch.no_grad()
    def update(self):
        script = self.script
        stepped = script.outside == "own optimiser" or (
            script.outside == "same optimiser" and script.optimiser != "by hand"
        )
        if script.clipping:
            nn.utils.clip_grad_norm_([*self.model.parameters(), *[self.scale] * stepped], 0.3)
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad(script.set_to_none)
        if script.optimiser == "by hand":
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter -= 0.1 * parameter.grad
            self.model.zero_grad(script.set_to_none)
        if script.average:
            for kept, live in zip(self.average.parameters(), self.model.parameters(), strict=True):
                kept.lerp_(live, 0.1)

    @torch.no_grad()
    def evaluate(self):
        if self.script.evaluation == "split":
            test = DataLoader(Points(), 8)
            for x, _, _ in test if self.alone else paceline.split(test):
                self.model(x)
        elif self.script.evaluation == "no_grad":
            for _ in self.loader:
                pass
