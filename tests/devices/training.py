"""One training script on the rank's device, which runs with Paceline or as its plain oracle.

It computes in float64 unless told otherwise, so neither TF32 nor the order of a sum can hide a
wrong weight behind a wide tolerance.
"""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.balance.balancer import Balancer
from tests.runtime.scripts import shuffle_shares

FEATURES, CLASSES, TOKENS = 6, 5, 4
PADDING = -100


@dataclass(frozen=True)
class Recipe:
    samples: int = 96
    batch: int = 24
    epochs: int = 5
    width: int = 16
    accumulate: int = 1
    no_sync: bool = False
    padded: bool = False
    """Samples differ in their number of targets, and some have none."""
    branches: bool = False
    """One layer is used by few samples, and one by none."""
    autocast: torch.dtype | None = None
    scale_doubles_every: int | None = None
    """So many steps. It turns the GradScaler on, with or without autocast."""
    fused: bool = False
    """A fused Adam, for which the GradScaler does not make the host wait."""
    compile: str | None = None
    """Whether that comes "before" or "after" `prepare`."""
    balance: bool = True
    workers: int = 0


class Tagger(nn.Module):
    def __init__(self, width, branches):
        super().__init__()
        layers = [nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, width)]
        self.body = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, CLASSES))
        if branches:
            self.rare, self.never = nn.Linear(FEATURES, CLASSES), nn.Linear(FEATURES, CLASSES)

    def forward(self, x, rare=None):
        return self.body(x) if rare is None else self.body(x) + rare[:, None, None] * self.rare(x)


def loader_of(recipe, device):
    dice = torch.Generator().manual_seed(1)
    x = torch.randn(recipe.samples, TOKENS, FEATURES, generator=dice, dtype=torch.float64)
    y = x[..., :CLASSES].argmax(2)
    if recipe.padded:
        lengths = torch.randint(TOKENS + 1, (recipe.samples, 1), generator=dice)
        y[torch.arange(TOKENS) >= lengths] = PADDING
    return DataLoader(
        TensorDataset(x, y, torch.arange(recipe.samples)),
        recipe.batch,
        shuffle=True,
        generator=dice,
        pin_memory=device.type == "cuda",
        num_workers=recipe.workers,
        multiprocessing_context="fork" if recipe.workers else None,
    )


def target_count(batch):
    return (batch[1] != PADDING).sum()


class Run:
    def __init__(self, recipe, plain=False):
        self.recipe, self.plain, self.device = recipe, plain, paceline.init().device
        self.dtype = torch.float32 if recipe.autocast else torch.float64
        torch.manual_seed(0)
        self.module = Tagger(recipe.width, recipe.branches).to(self.device, self.dtype)
        self.model, self.loader = self.module, loader_of(recipe, self.device)
        self.first = self.parameters()
        if not plain:
            self._prepare()
        # Weight decay tells a gradient of zero from none.
        self.optimizer = torch.optim.SGD(self.module.parameters(), 0.05, 0.9, weight_decay=0.01)
        if recipe.fused:
            self.optimizer = torch.optim.Adam(self.module.parameters(), 0.01, fused=True)
        # The scale starts too high for float16, so the first steps overflow and are skipped.
        self.scaler = torch.amp.GradScaler(
            self.device.type,
            2.0**34,
            backoff_factor=2.0**-12,
            growth_interval=recipe.scale_doubles_every or 2000,
            enabled=recipe.autocast is torch.half or bool(recipe.scale_doubles_every),
        )
        self.seen = []

    def _prepare(self):
        # On a CPU the graph is only captured, since Inductor's C++ would take a minute.
        backend = "inductor" if self.device.type == "cuda" else "eager"
        if self.recipe.compile == "before":
            self.model = torch.compile(self.model, backend=backend)
        weight = target_count if self.recipe.padded else None
        self.model, self.loader = paceline.prepare(
            self.model, self.loader, weight=weight, balance=self.recipe.balance
        )
        if self.recipe.compile == "after":
            self.model = torch.compile(self.model, backend=backend)

    def batches(self):
        count = self.recipe.epochs
        for _ in range(count) if self.plain else self.loader.epochs(count):
            yield from self.loader

    def train_on(self, x, y, index):
        recipe = self.recipe
        self.seen.append(index.tolist())
        updating = len(self.seen) % recipe.accumulate == 0
        quiet = recipe.no_sync and not updating and not self.plain
        with self.model.no_sync() if quiet else contextlib.nullcontext():
            loss = self._loss(x, y, index % 16 == 0)
            self.scaler.scale(loss / recipe.accumulate).backward()
        if updating:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        if not self.plain:
            paceline.report(loss=loss)

    def _loss(self, x, y, rare):
        x, y = (tensor.to(self.device, non_blocking=True) for tensor in (x, y))
        rare = rare.to(self.device) if self.recipe.branches and rare.any() else None
        narrow = self.recipe.autocast
        with torch.autocast(self.device.type, narrow, enabled=narrow is not None):
            logits = self.model(x.to(self.dtype), rare)
            return F.cross_entropy(logits.flatten(0, 1), y.flatten(), ignore_index=PADDING)

    def catch_up(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def parameters(self):
        return torch.cat([p.detach().flatten() for p in self.module.parameters()]).cpu()

    def result(self):
        return {
            "change": self.parameters() - self.first,
            "seen": self.seen,
            "scale": self.scaler.get_scale(),
            "scaler": self.scaler.state_dict(),
        }


@contextlib.contextmanager
def changing_shares():
    with mock.patch.object(Balancer, "observe", Balancer.observe):
        shuffle_shares()
        yield


@contextlib.contextmanager
def without_synchronising(device):
    """Inside, torch raises an error for a copy or a read that makes the host wait for a GPU."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def fit(recipe, plain=False):
    with changing_shares():
        run = Run(recipe, plain)
        for step, batch in enumerate(run.batches()):
            run.train_on(*batch)
            if step % 3 == 2:
                # Shares change only when a step's times are in, which a host far ahead never sees.
                run.catch_up()
    return run.result()


def assert_as_one_process(results, expected, tolerance=1e-9):
    """`tolerance` is a part of how far training moved the parameters."""
    first, *others = (result["change"] for result in results)
    assert all(torch.equal(other, first) for other in others)
    assert (first - expected["change"]).norm() < tolerance * expected["change"].norm()
    assert all(result["scaler"] == expected["scaler"] for result in results)
