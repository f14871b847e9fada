"""One rank of the trainers' benchmark."""

import functools
import gc
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import paceline
from bench.harness import fastest, interleave
from bench.language import BATCH, TOKENS, VOCABULARY, llama
from bench.ranks import limit_own_cpu, pin, report
from bench.trainers import EVEN_CORES, UNEVEN_CORES, WAYS
from bench.trainers.scripts import SCRIPTS, Job
from paceline.collectives.transports.gloo import calm_network_threads
from paceline.reporting import process

SETTLE_STEPS = 24
"""Untimed steps in which the shares and the gradient exchange are found."""

_STOCK_SETTLE_STEPS = 2
_BUCKET_MBS = None, 1, 4
_SHARDS, _ROWS_A_SHARD = 12, 70


class Contender:
    """A trainer owns its loop, so it runs in a thread that waits between epochs."""

    def __init__(
        self,
        script: Callable[[Job], None],
        *,
        with_paceline: bool,
        steps: int,
        rounds: int,
        bucket_mb: int | None = None,
    ) -> None:
        self._steps = steps
        self._go: queue.Queue[None] = queue.Queue()
        self._paused: queue.Queue[BaseException | None] = queue.Queue()
        untimed = -(-(SETTLE_STEPS if with_paceline else _STOCK_SETTLE_STEPS) // steps)
        job = Job(with_paceline, untimed + rounds, steps, self._pause, bucket_mb)
        self._thread = threading.Thread(target=self._run, args=(script, job), daemon=True)
        self._thread.start()
        self._wait()
        for _ in range(untimed):
            self.epoch()

    def epoch(self) -> float:
        """Seconds a step, from when all ranks start until all have finished."""
        dist.barrier()
        start = time.perf_counter()
        self._go.put(None)
        self._wait()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds) / self._steps

    def finish(self) -> None:
        self._go.put(None)
        self._thread.join()

    def _run(self, script: Callable[[Job], None], job: Job) -> None:
        try:
            script(job)
        except BaseException as error:
            self._paused.put(error)

    def _pause(self) -> None:
        self._paused.put(None)
        self._go.get()

    def _wait(self) -> None:
        if error := self._paused.get():
            raise error


def best_bucket(rounds: int) -> int | None:
    """In MiB. Every library puts this model in the same DDP, so one search serves them all."""
    make = functools.partial(Contender, SCRIPTS["ddp"], with_paceline=False, steps=1, rounds=rounds)
    contenders = {mb: make(bucket_mb=mb) for mb in _BUCKET_MBS}
    best = fastest({mb: contender.epoch for mb, contender in contenders.items()}, rounds=rounds)
    for contender in contenders.values():
        contender.finish()
    return best


def against_stock(cores: float, *, steps: int, rounds: int) -> dict[str, Any]:
    limit_own_cpu(cores)
    bucket_mb = best_bucket(rounds)
    found: dict[str, Any] = {"bucket_mb": bucket_mb}
    for way in WAYS:
        make = functools.partial(Contender, SCRIPTS[way], steps=steps, rounds=rounds)
        contenders = {"stock": make(with_paceline=False), "paceline": make(with_paceline=True)}
        if bucket_mb:
            contenders["stock_best"] = make(with_paceline=False, bucket_mb=bucket_mb)
        epochs = {name: contender.epoch for name, contender in contenders.items()}
        seconds = interleave(epochs, rounds=rounds, warmup=0)
        seconds.setdefault("stock_best", seconds["stock"])
        found[way] = {**seconds, "shares": [rank.share for rank in process.current().ranks]}
        for contender in contenders.values():
            contender.finish()
    return found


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
    rank = int(os.environ["RANK"])
    os.environ["NODE_RANK"] = str(rank)
    pin(rank)
    logging.getLogger("paceline").setLevel(logging.ERROR)
    dist.init_process_group("gloo")
    calm_network_threads()  # The peers' too, as Paceline does its own.
    llama()
    gc.freeze()  # One collection of all that is imported would take seconds under a quota.
    cases: dict[str, Callable[[], Any]] = {
        "uneven": lambda: against_stock(UNEVEN_CORES[rank], steps=3, rounds=5),
        "even": lambda: against_stock(EVEN_CORES, steps=2, rounds=21),
        "stream": stream,
    }
    report(cases[sys.argv[1]]())
    limit_own_cpu(None)
    dist.barrier()
