"""One rank of the trainers' benchmark."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import datasets
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import paceline
from bench.harness import fastest
from bench.language import BATCH, TOKENS, VOCABULARY, llama
from bench.ranks import limit_own_cpu, report
from bench.trainers import EVEN_CORES, UNEVEN_CORES, unedited
from bench.trainers.contender import Contender, Script, join_ranks, race
from bench.trainers.job import Job
from bench.trainers.scripts import SCRIPTS
from paceline.lending.search import Search

_BUCKET_MBS = None, 1, 4
_SHARDS, _ROWS_A_SHARD = 12, 70
_JOB_SECONDS = 300


def best_bucket(script: Script, rounds: int) -> int | None:
    """In MiB."""
    make = functools.partial(Contender, script, with_paceline=False, steps=1, rounds=rounds)
    contenders = {mb: make(bucket_mb=mb) for mb in _BUCKET_MBS}
    best = fastest({mb: contender.epoch for mb, contender in contenders.items()}, rounds=rounds)
    for contender in contenders.values():
        contender.finish()
    return best


def against_stock(
    scripts: Mapping[str, Script], cores: float, *, steps: int, rounds: int
) -> dict[str, Any]:
    """The scripts put one model in the same DDP, so the last one's search serves them all."""
    limit_own_cpu(cores)
    bucket_mb = best_bucket([*scripts.values()][-1], rounds)
    found: dict[str, Any] = {"bucket_mb": bucket_mb}
    for way, script in scripts.items():
        make = functools.partial(Contender, script, steps=steps, rounds=rounds)
        contenders = {"stock": make(with_paceline=False), "paceline": make(with_paceline=True)}
        if bucket_mb:
            contenders["stock_best"] = make(with_paceline=False, bucket_mb=bucket_mb)
        found[way] = race(contenders, rounds)
        found[way].setdefault("stock_best", found[way]["stock"])
    return found


def timing_comparisons(job: Job) -> list[float]:
    """The DDP script, which goes on for five minutes. Returns how long each comparison took."""
    compare, seconds, pause = Search.go_on, [], job.pause

    def timed(*args: Any) -> None:
        start = time.perf_counter()
        compare(*args)
        seconds.append(time.perf_counter() - start)

    def end_when_due() -> None:
        dist.all_reduce(elapsed := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
        if elapsed >= _JOB_SECONDS:
            raise TimeoutError

    pause()
    Search.go_on, job.pause, start = timed, end_when_due, time.perf_counter()  # type: ignore[method-assign,assignment]
    with contextlib.suppress(TimeoutError):
        SCRIPTS["ddp"](job)
    pause()
    return seconds


def comparisons(cores: float) -> dict[str, Any]:
    """All ranks wait for one, so the longest wait is a comparison's cost."""
    limit_own_cpu(cores)
    job = Contender(timing_comparisons, with_paceline=True, steps=4, rounds=sys.maxsize, untimed=0)
    seconds = 4 * job.epoch()
    dist.all_reduce(longest := torch.tensor(job.finish()["returned"]), dist.ReduceOp.MAX)
    return {"comparisons": longest.tolist(), "job": seconds}


def stream() -> dict[str, int]:
    counts = torch.zeros(2, dtype=torch.int64)
    rows_read = []

    def read(shards: list[int]) -> Iterator[dict[str, Any]]:
        for shard in shards:
            shape, generator = (_ROWS_A_SHARD, TOKENS), torch.Generator().manual_seed(shard)
            for row in torch.randint(VOCABULARY, shape, generator=generator).tolist():
                rows_read.append(shard)
                yield {"input_ids": row}

    rows = datasets.IterableDataset.from_generator(read, gen_kwargs={"shards": [*range(_SHARDS)]})
    model, loader = paceline.prepare(llama(), DataLoader(rows.with_format("torch"), BATCH))
    limit_own_cpu(UNEVEN_CORES[dist.get_rank()])
    for batch in loader:
        model(**batch, labels=batch["input_ids"]).loss.backward()
        counts[1] += len(batch["input_ids"])
    counts[0] = len(rows_read)
    dist.all_reduce(counts)
    return dict(zip(("read", "trained"), counts.tolist(), strict=True))


if __name__ == "__main__":
    rank = join_ranks()
    uneven = functools.partial(against_stock, cores=UNEVEN_CORES[rank], rounds=5)
    cases: dict[str, Callable[[], Any]] = {
        "uneven": lambda: uneven(SCRIPTS, steps=3),
        "even": lambda: against_stock(SCRIPTS, EVEN_CORES, steps=2, rounds=21),
        "unedited_ddp": lambda: uneven({"script": unedited.contrastive}, steps=8),
        "batch_norm": lambda: uneven({"script": unedited.batch_norm}, steps=8),
        "small_micro_batch": lambda: uneven({"script": unedited.supervised}, steps=2),
        "proof": lambda: comparisons(UNEVEN_CORES[rank]),
        "stream": stream,
    }
    report(cases[sys.argv[1]]())
    limit_own_cpu(None)
    dist.barrier()
