"""The modules' own behaviour: shapes, evaluation, metrics, overlap, and what goes wrong."""

import copy
import logging
import re
import threading
from dataclasses import replace

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import paceline
from lab import mpi
from paceline import embedding
from paceline.embedding import Embedding, EmbeddingBag
from paceline.embedding.shard import Shard
from paceline.embedding.stages import LOOK_AHEAD
from paceline.reporting import process
from paceline.reporting.metrics import ProgressCollector
from paceline_core.contract import worker
from tests.collectives.ranks import forked, under_mpiexec
from tests.embedding.conftest import join
from tests.embedding.scripts import (
    DIM,
    EXAMPLE,
    Case,
    Run,
    assert_as_one_process,
    data,
    fit,
    largest_need,
    loader_of,
    usual,
)
from tests.runtime.test_reporting import series


def compare_bags(mode, last, weighted):
    """Two samples of two fields. One bag is empty, and one holds padding."""
    table = EmbeddingBag(3, mode=mode, fields=2, padding_idx=0, include_last_offset=last, std=1)
    ids, offsets = torch.tensor([5, 6, 5, 0, 6, 5]), torch.tensor([0, 2, 5, 5, 6][: 4 + last])
    scales = torch.arange(6.0, requires_grad=True) if weighted else None

    @torch.no_grad()
    def rows():
        singles = torch.tensor([5, 5, 6, 6, 0, 0]), torch.arange(6 + last)
        return table(*singles).view(6, 3)

    weight, places = rows().requires_grad_(), torch.tensor([0, 2, 1, 4, 3, 1])
    plain = F.embedding_bag(
        places, weight, offsets[:4], mode=mode, per_sample_weights=scales, padding_idx=4
    )
    optimiser, pooled = embedding.SGD(table, lr=1), table(ids, offsets, scales)
    torch.testing.assert_close(pooled, plain.view(2, 2, 3))
    expected = torch.autograd.grad(plain.square().sum(), [weight, scales][: 1 + weighted])
    pooled.square().sum().backward()
    optimiser.step()
    torch.testing.assert_close(rows(), weight - expected[0])
    assert not weighted or torch.allclose(scales.grad, expected[1])
    return table.statistics()["rows"]


@pytest.mark.parametrize(
    ("mode", "last", "weighted"),
    [("sum", False, True), ("mean", True, False), ("max", False, False)],
)
def test_bags_with_offsets_are_those_of_torch(ranks, mode, last, weighted):
    assert ranks(2).run(compare_bags, mode, last, weighted) == [4, 4]


def shapes():
    table, found = Embedding(4, padding_idx=-1), []
    optimiser = embedding.SGD(table)
    for shape in [(), (0,), (3,), (2, 0), (2, 3, 2)]:
        for dtype in torch.int32, torch.int64:
            rows = table(torch.ones(shape, dtype=dtype))
            rows.sum().backward()
            optimiser.step()
            found.append(rows.shape == (*shape, 4))
    padded = table(torch.tensor([[-1, 2], [3, -1]]).T)
    return all(found), (padded == 0).all(-1).tolist()


def test_ids_of_any_shape(ranks):
    assert ranks(2).run(shapes) == [(True, [[True, False], [False, True]])] * 2


class Factors(nn.Module):
    """No dense layer at all, and one table that does not look ahead."""

    def __init__(self):
        super().__init__()
        self.users = Embedding(3, ids=lambda batch: batch[0][:, 0], std=0.5, cache_rows=16)
        self.items = Embedding(3, std=0.5, cache_rows=16)

    def forward(self, ids):
        return (self.users(ids[:, 0]) * self.items(ids[:, 1])).sum(1)


def factorise():
    torch.manual_seed(0)
    model, loader = Factors().double(), loader_of(Case())
    model, loader = paceline.prepare(model, loader, find_unused_parameters=False)
    optimiser, evaluate = embedding.SparseAdam(model, lr=0.1), torch.no_grad()(model)
    before = evaluate(data(Case())[0])
    for ids, labels in loader:
        optimiser.zero_grad()
        F.mse_loss(model(ids), labels.double()).backward()
        optimiser.step()
    return evaluate(data(Case())[0]) - before


def test_a_model_of_two_tables_and_nothing_else(ranks):
    [alone], shared = ranks(1).run(factorise), ranks(3).run(factorise)
    torch.testing.assert_close(shared, [alone] * 3)
    assert alone.abs().mean() > 0.05


def evaluate_without_updates(how):
    run = Run(Case(epochs=1))
    usual(run)
    shard = run.table._table.holding.shard
    before = run.all_rows(), len(shard), replace(shard.counts)
    run.table.train(how != "eval").requires_grad_(how != "frozen")
    with torch.set_grad_enabled(how != "no_grad"):
        rows = run.table(data(run.case)[0] + 1)
    if rows.requires_grad:
        rows.sum().backward()
    run.rows.step()
    return torch.equal(run.all_rows(), before[0]) and (len(shard), shard.counts) == before[1:]


@pytest.mark.parametrize("how", ["no_grad", "eval", "frozen"])
def test_evaluation_makes_and_changes_nothing(ranks, how):
    assert ranks(2).run(evaluate_without_updates, how) == [True, True]


def train_and_scrape():
    usual(run := Run(Case(tight=True, table={"exchange": "alltoall"})))
    registry = CollectorRegistry()
    registry.register(ProgressCollector(process.current()))
    return generate_latest(registry).decode(), run.table.statistics()


def test_a_pod_serves_the_counts_of_all_its_ranks(ranks):
    text, total = ranks(2).run(train_and_scrape)[0]
    found, case, row_bytes = series(text), Case(), 2 * DIM * 8

    def summed(name, *labels):
        return sum(found[name, *sorted([rank, "table", *labels])] for rank in "01")

    def distinct(ids):
        return sum(len(column.unique()) for column in ids.T)

    loader = loader_of(case)
    asked = sum(distinct(ids) for _ in range(case.epochs) for ids, _ in loader)
    assert summed(worker.TABLE_ROWS) == total["rows"] == distinct(data(case)[0])
    assert summed(worker.TABLE_HITS) + summed(worker.TABLE_MISSES) == asked
    assert summed(worker.TABLE_HITS) / asked == total["hit_ratio"] > 0
    assert 0 < found[worker.TABLE_HIT_RATIO, "1", "table"] < 1
    assert summed(worker.TABLE_MOVED, "to_cache") == total["misses"] * row_bytes
    written = total["misses"] - 2 * largest_need(case, 2)
    assert summed(worker.TABLE_MOVED, "to_host") == written * row_bytes
    assert summed(worker.TABLE_MOVED, "network") > 0
    assert summed(worker.TABLE_STALLS, "cache") > 0 < summed(worker.TABLE_STALLS, "loading")
    manual = (EXAMPLE.parents[1] / "docs" / "embeddings.md").read_text()
    names = re.compile(r"paceline_embedding_\w+")
    assert set(names.findall(manual)) == set(names.findall(text))


class Numbers(Dataset):
    def __init__(self, on_load=lambda index: None):
        self._on_load = on_load

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self._on_load(index)
        return index


def small(dataset=None, **options):
    table = Embedding(2, **{"ids": lambda batch: batch, **options})
    table, loader = paceline.prepare(table, DataLoader(dataset or Numbers(), 4), balance=False)
    return table, loader, embedding.SGD(table)


def steps(table, loader, optimiser):
    for batch in loader:
        table(batch).sum().backward()
        optimiser.step()
        yield batch


def watch_the_stages():
    loaded, planned, seen = [], threading.Semaphore(0), []
    admit = Shard.admit

    def admit_and_tell(*args):
        admission = admit(*args)
        planned.release()
        return admission

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shard, "admit", admit_and_tell)
        numbers = Numbers(lambda _: loaded.append(threading.current_thread()))
        for step, _ in enumerate(steps(*small(numbers))):
            for _ in range(1 + LOOK_AHEAD if step == 0 else step + LOOK_AHEAD < 10):
                assert planned.acquire(timeout=30)
            seen.append(len(loaded) // 4)
    return seen, threading.current_thread() in loaded


def test_later_batches_are_loaded_and_cached_during_a_step_but_only_so_many(ranks):
    assert ranks(1).run(watch_the_stages) == [([3, 4, 5, 6, 7, 8, 9, 10, 10, 10], False)]


def alternate():
    """One cache has no room to look ahead while the other model draws its batches."""
    tight, roomy = small(cache_rows=4), small()
    return len(list(zip(steps(*tight), steps(*roomy), strict=True)))


def test_two_models_can_take_turns(ranks):
    assert ranks(2).run(alternate) == [10, 10]


def fail_in(stage):
    """Rank 1 fails in the sixth batch, and then the fault goes away."""
    faulty, admit = [paceline.init().rank == 1], Shard.admit

    def trip(where, ids):
        if faulty[0] and where == stage and any(20 <= id < 24 for id in ids):
            raise OSError(f"trouble in {stage}")

    def admit_or_fail(shard, keys, patience):
        trip("the cache", keys)
        return admit(shard, keys, patience)

    numbers = Numbers(lambda index: trip("loading", [index]))
    parts, done = small(numbers, ids=lambda ids: trip("ids", ids) or ids, cache_rows=4), []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception) as failure:
        patch.setattr(Shard, "admit", admit_or_fail)
        done.extend(steps(*parts))
    faulty[0] = False
    return str(failure.value), len(done), len(list(steps(*parts)))


@pytest.mark.parametrize("stage", ["loading", "ids", "the cache"])
def test_an_error_in_any_stage_reaches_every_rank_at_its_batch(ranks, stage):
    assert ranks(2).run(fail_in, stage) == [
        (f"rank 1 failed with OSError: trouble in {stage}", 5, 10),
        (f"trouble in {stage}", 5, 10),
    ]


@pytest.mark.parametrize("options", [{}, {"ahead": False}, {"accumulate": 2}])
def test_a_cache_that_is_too_small_says_what_it_needs(ranks, options):
    need = largest_need(case := Case(**options), 2)
    for error in ranks(2).attempt(fit, replace(case, table={"cache_rows": need - 1})):
        assert isinstance(error, ValueError)
        assert f"Set cache_rows to at least {need}." in str(error)
        assert ("wait for the optimiser" in str(error)) == ("accumulate" in options)


def die_on_rank_1():
    paceline.init(timeout=30)
    for step, _ in enumerate(steps(*small())):
        if step == 3 and paceline.init().rank == 1:
            raise SystemExit


def test_a_lost_rank_is_an_error_and_not_a_hang():
    with forked(2) as job:
        job.start(die_on_rank_1)
        assert isinstance(job.answer(0), RuntimeError)


def disagree():
    rank = paceline.init().rank
    with pytest.raises(ValueError, match="must be the same on all ranks"):
        Embedding(2 + rank)
    tables = [Embedding(2), Embedding(2)]
    with pytest.raises(RuntimeError, match="in the same order"), torch.no_grad():
        tables[rank](torch.tensor([1]))


def test_ranks_that_disagree_are_told(ranks):
    ranks(2).run(disagree)


def other_ids():
    table, loader, _ = small()
    for batch in loader:
        table(batch + 1)


def backward_after_the_step():
    optimiser = embedding.SGD(table := Embedding(2))
    rows = table(torch.tensor([1]))
    optimiser.step()
    rows.sum().backward()


def change_optimiser_in_the_loop():
    table, loader, _ = small()
    for _ in loader:
        embedding.Adagrad(table)


def unscale():
    optimiser, scaler = embedding.SGD(table := Embedding(2)), torch.amp.GradScaler("cpu")
    scaler.scale(table(torch.tensor([1])).sum()).backward()
    scaler.unscale_(optimiser)
    scaler.step(optimiser)


ONES = torch.ones(4, dtype=torch.int64)
MISTAKES = {
    "embedding_dim must be a whole number": lambda: Embedding(0),
    "cache_rows must be a whole number": lambda: Embedding(2, cache_rows=0.1),
    "memory_bytes must be a whole number": lambda: Embedding(2, memory_bytes="1Gi"),
    "std must be a finite": lambda: Embedding(2, std=-1),
    "exchange must be auto": lambda: Embedding(2, exchange="ring"),
    "so it needs `ids`": lambda: Embedding(2, exchange="early"),
    "ids must be a function": lambda: Embedding(2, ids=0),
    "Not a directory": lambda: Embedding(2, directory=EXAMPLE / "job.yaml" / "rows"),
    "mode must be sum": lambda: EmbeddingBag(2, mode="min"),
    "ids must be integers": lambda: Embedding(2)(ONES.float()),
    "ids must be a tensor": lambda: Embedding(2)([1]),
    "last dimension of its ids must be 3": lambda: Embedding(2, fields=3)(ONES),
    "each sample needs 3 bags": lambda: EmbeddingBag(2, fields=3)(ONES.view(2, 2)),
    "and no offsets": lambda: EmbeddingBag(2)(ONES),
    "rises from 0 to at most 4": lambda: EmbeddingBag(2)(ONES, torch.tensor([0, 5])),
    "float32 or float64": lambda: Embedding(2).half()(ONES),
    "has no optimiser": lambda: Embedding(2)(ONES).sum().backward(),
    "cannot be copied": lambda: copy.deepcopy(Embedding(2)),
    "pass the model": lambda: embedding.SGD(Embedding(2).parameters()),
    "no paceline.embedding table": lambda: embedding.SGD(nn.Linear(1, 1)),
    "lr must be finite": lambda: embedding.Adagrad(Embedding(2), lr=-1),
    "betas must be two": lambda: embedding.SparseAdam(Embedding(2), betas=(1, 0)),
    "function did not return": other_ids,
    "after its rows were let go": backward_after_the_step,
    "inside a loop over the loader": change_optimiser_in_the_loop,
    "just call scaler.step": unscale,
}


def make_mistake(message):
    MISTAKES[message]()


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(ranks, message):
    [error] = ranks(1).attempt(make_mistake, message)
    assert message in str(error)


def save_a_state_dict():
    handler, log = logging.Handler(), []
    handler.emit = lambda record: log.append(record.getMessage())
    list(steps(*(parts := small())))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("paceline"), "handlers", [handler])
        parts[0].state_dict()
    return log


def test_state_dict_warns_that_it_lacks_the_rows(ranks):
    [[warning]] = ranks(1).run(save_a_state_dict)
    assert "does not hold the rows" in warning


def test_over_mpi(ranks):
    with under_mpiexec(mpi.OPEN_MPI, 2) as job:
        job.run(join)
        results = job.run(fit, Case(tight=True))
    assert_as_one_process(ranks, Case(tight=True), results)
