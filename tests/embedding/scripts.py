"""One training script, which runs with a Paceline table or, as the oracle, with a plain one."""

import functools
import importlib.util
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import paceline
from paceline import embedding
from paceline.checkpoints import run_folder
from paceline.embedding import keys
from paceline.embedding.division import Division

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "ctr"
DIM = 5
PADDING = 7
OPTIMISERS = {
    "SGD": {"lr": 0.5},
    "Adagrad": {"lr": 0.1, "initial_accumulator_value": 0.01},
    "SparseAdam": {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-6},
}


@functools.cache
def clicks_module():
    spec = importlib.util.spec_from_file_location("clicks", EXAMPLE / "clicks.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@dataclass(frozen=True)
class Case:
    optimiser: str = "Adagrad"
    log: Path | None = None
    batch: int = 16
    epochs: int = 2
    bag: str | None = None
    """The mode of an EmbeddingBag, whose bags are padded."""
    ahead: bool = True
    tight: bool = False
    """The cache holds the largest batch, and not a row more."""
    accumulate: int = 1
    stream: bool = False
    dtype: torch.dtype = torch.float64
    device: str = "cpu"
    table: dict = field(default_factory=dict)
    loader: dict = field(default_factory=dict)


@functools.cache
def _data(log, bags):
    if log:
        ids, _, labels = zip(*clicks_module().Log(log), strict=True)
        return torch.from_numpy(np.stack(ids)), torch.tensor(np.array(labels))
    dice = np.random.default_rng(0)
    extremes = [0, -1, 2**63 - 1, -(2**63), PADDING]
    known = np.array([*extremes, *dice.integers(-(2**63), 2**63 - 1, 200)])
    # 97 samples leave a last batch of one, so some ranks get no share of it.
    drawn = (dice.zipf(1.2, (97, 3, 4) if bags else (97, 3)) - 1) % len(known)
    return torch.from_numpy(known[drawn]), torch.from_numpy(dice.integers(2, size=97))


def data(case):
    return _data(case.log, bool(case.bag))


def each_id(case):
    """Every id of the data once, in its own field, as rows of fields."""
    columns = [column.unique() for column in data(case)[0].unbind(1)]
    longest = max(map(len, columns))
    return torch.stack([column[torch.arange(longest) % len(column)] for column in columns], 1)


class Streamed(IterableDataset):
    def __init__(self, samples):
        self._samples = samples

    def __iter__(self):
        return iter(self._samples)


def loader_of(case):
    samples = TensorDataset(*data(case))
    if case.stream:
        return DataLoader(Streamed(samples), case.batch, **case.loader)
    order = torch.Generator().manual_seed(1)
    return DataLoader(samples, case.batch, shuffle=True, generator=order, **case.loader)


def largest_need(case, ranks):
    """The most rows that one rank owns of one step's batches."""
    loader, most = loader_of(case), 0
    batches = [
        ids.reshape(len(ids), ids.shape[1], -1) for _ in range(case.epochs) for ids, _ in loader
    ]
    for start in range(0, len(batches), case.accumulate):
        ids = torch.cat(batches[start : start + case.accumulate]).numpy()
        found = keys.of_fields(ids, np.arange(ids.shape[1])[:, None])
        distinct = np.unique(found[ids != PADDING] if case.bag else found)
        most = max(most, *Division.even(ranks).counts(distinct))
    return int(most)


class Plain(nn.Module):
    """A sparse table of torch's own, over a vocabulary of (field, id)."""

    def __init__(self, case, first_rows):
        super().__init__()
        self._case, self._places = case, {}
        weight = [torch.zeros(DIM, dtype=case.dtype)]
        for ids, rows in zip(each_id(case).tolist(), first_rows, strict=True):
            for name, row in zip(enumerate(ids), rows, strict=True):
                if name not in self._places and not (case.bag and name[1] == PADDING):
                    self._places[name] = len(weight)
                    weight.append(row)
        self.weight = nn.Parameter(torch.stack(weight))

    def forward(self, ids):
        bags = ids.reshape(len(ids), ids.shape[1], -1).tolist()
        places = torch.tensor(
            [
                [self._places.get((n, id), 0) for id in bag]
                for row in bags
                for n, bag in enumerate(row)
            ]
        )
        if self._case.bag:
            rows = F.embedding_bag(
                places, self.weight, mode=self._case.bag, sparse=True, padding_idx=0
            )
        else:
            rows = F.embedding(places, self.weight, sparse=True)
        return rows.view(*ids.shape[:2], DIM)


class Model(nn.Module):
    def __init__(self, table, fields):
        super().__init__()
        torch.manual_seed(1)
        self.table = table
        self.dense = nn.Sequential(nn.Linear(fields * DIM, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, ids):
        return self.dense(self.table(ids).flatten(1)).squeeze(1)


def new_table(case, seed=0):
    torch.manual_seed(seed)
    options = {"fields": data(case)[0].shape[1], "std": 0.3, "cache_rows": 20_000, **case.table}
    if case.ahead:
        options.setdefault("ids", lambda batch: batch[0])
    if case.tight:
        options["cache_rows"] = largest_need(case, paceline.init().size)
    if case.bag:
        return embedding.EmbeddingBag(DIM, mode=case.bag, padding_idx=PADDING, **options)
    return embedding.Embedding(DIM, **options)


class Run:
    """With `first_rows` it is the oracle, which knows nothing of Paceline."""

    def __init__(self, case, first_rows=None, *, seed=0):
        self.case, self.plain = case, first_rows is not None
        self.table = Plain(case, first_rows) if self.plain else new_table(case, seed)
        self.model = Model(self.table, data(case)[0].shape[1])
        self.model.to("cpu" if self.plain else case.device, case.dtype)
        self.loader, options = loader_of(case), OPTIMISERS[case.optimiser]
        if self.plain:
            self.rows = getattr(torch.optim, case.optimiser)(self.table.parameters(), **options)
        else:
            self.model, self.loader = paceline.prepare(self.model, self.loader)
            self.rows = getattr(embedding, case.optimiser)(self.model, **options)
        self.dense = torch.optim.SGD(self.model.dense.parameters(), lr=0.1, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.rows, 3, 0.8)
        self.losses, self.first_rows = [], self.all_rows()

    @torch.no_grad()
    def all_rows(self):
        ids = each_id(self.case)
        return self.table(ids[..., None] if self.case.bag else ids).cpu()

    def loss(self, ids, labels):
        logits = self.model(ids if self.plain else ids.to(self.case.device))
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits))

    def train_on(self, ids, labels):
        loss = self.loss(ids, labels)
        if len(self.losses) % self.case.accumulate == 0:
            self.dense.zero_grad()
            self.rows.zero_grad()
        loss.backward()
        self.losses.append(self.mean_over_ranks(loss, len(labels)))
        if len(self.losses) % self.case.accumulate == 0:
            self.step()

    def step(self):
        self.dense.step()
        self.rows.step()
        self.schedule.step()

    def mean_over_ranks(self, loss, samples):
        sums = torch.tensor([loss.item() * samples, samples], dtype=torch.float64)
        total, count = sums if self.plain else paceline.all_reduce(sums)
        return float(total / count)

    def epochs(self):
        return range(self.case.epochs) if self.plain else self.loader.epochs(self.case.epochs)

    def result(self):
        dense = {name: value.cpu() for name, value in self.model.dense.state_dict().items()}
        losses = torch.tensor(self.losses, dtype=self.case.dtype)
        return {"first": self.first_rows, "losses": losses, "rows": self.all_rows(), "dense": dense}


def usual(run):
    for _ in run.epochs():
        for batch in run.loader:
            run.train_on(*batch)


def fit(case, script=usual, first_rows=None):
    run = Run(case, first_rows)
    script(run)
    return run.result()


def fit_and_save(case, folder, stop_at=None, seed=0, **options):
    """Takes up the newest checkpoint. With `stop_at`, the last rank gets SIGTERM in that step."""
    run, place = Run(case, seed=seed), paceline.init()
    state = {"dense": run.dense, "rows": run.rows, "schedule": run.schedule}
    run_folder.taken.clear()  # As in a new process.
    paceline.checkpoint(run.loader, state, directory=folder, **options)
    try:
        for _ in run.epochs():
            for batch in run.loader:
                run.train_on(*batch)
                if run.loader.step == stop_at and place.rank == place.size - 1:
                    os.kill(os.getpid(), signal.SIGTERM)
    except SystemExit:
        assert stop_at
    return run.result()


def assert_as_one_process(ranks, case, results, script=usual):
    [expected] = ranks(1).run(fit, case, script, results[0]["first"])
    tolerance = 1e-9 if case.dtype == torch.float64 else 2e-5
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)
    assert (expected["rows"] - expected["first"]).abs().max() > 100 * tolerance
