"""One rank of the balance benchmark. Every sample is in seconds for each training sample."""

import gc
import itertools
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import paceline
from bench.balance import EVEN_CORES, UNEVEN_CORES
from bench.balance.trainers import Trainer, prepared, single, stock
from bench.balance.workloads import CNN, LANGUAGE, SHORT, Workload
from bench.harness import fastest, interleave
from bench.ranks import limit_own_cpu, pin, report
from paceline.collectives.communicator import PIN
from paceline.collectives.transports.gloo import calm_network_threads

Contenders = dict[str, Callable[[], float]]


def best_bucket(
    work: Workload, steps: int, *, rounds: int, shares: tuple[int, ...] = ()
) -> float | None:
    """In MiB. None is DDP's default."""
    sizes = None, *work.bucket_mbs
    return fastest({mb: stock(work, steps, mb, shares).epoch for mb in sizes}, rounds=rounds)


def each_alone(plain: Trainer) -> Contenders:
    return {f"alone_{rank}": partial(plain.alone, rank) for rank in range(len(UNEVEN_CORES))}


def uneven() -> dict[str, Any]:
    rank = dist.get_rank()
    limit_own_cpu(UNEVEN_CORES[rank])
    ours, bucket_mb = prepared(CNN, 6), best_bucket(CNN, 2, rounds=5)
    plain = single(CNN, ours.loader.shares[rank], 2)
    contenders = {
        "ddp": stock(CNN, 2).epoch,
        "ddp_best": stock(CNN, 2, bucket_mb).epoch,
        "paceline": ours.epoch,
        "even_shares": prepared(CNN, 2, balance=False).epoch,
        "unsynchronised": plain.unsynchronised,
        **each_alone(plain),
    }
    samples = interleave(contenders, rounds=11, warmup=0)
    return {**samples, "shares": ours.loader.shares, "bucket_mb": bucket_mb}


def language() -> dict[str, Any]:
    rank = dist.get_rank()
    limit_own_cpu(UNEVEN_CORES[rank])
    ours = prepared(LANGUAGE, 3)
    plain = single(LANGUAGE, ours.loader.shares[rank], 1)
    samples = interleave({"paceline": ours.epoch, **each_alone(plain)}, rounds=7, warmup=0)
    return {**samples, "shares": ours.loader.shares}


def short() -> dict[str, Any]:
    """The shares set by hand are the best of Paceline's own, and of all that are near them."""
    limit_own_cpu(UNEVEN_CORES[dist.get_rank()])
    ours = prepared(SHORT, 10)
    _, medium, slow = ours.loader.shares
    near = itertools.product(range(medium - 1, medium + 2), range(max(1, slow - 1), slow + 2))
    splits = [(SHORT.batch - sum(others), *others) for others in near]
    shares = fastest({split: stock(SHORT, 3, None, split).epoch for split in splits}, rounds=7)
    bucket_mb = best_bucket(SHORT, 3, rounds=7, shares=shares)
    contenders = {"paceline": ours.epoch, "hand_set": stock(SHORT, 10, bucket_mb, shares).epoch}
    samples = interleave(contenders, rounds=21, warmup=0)
    return {**samples, "shares": ours.loader.shares, "hand_shares": shares, "bucket_mb": bucket_mb}


def even() -> dict[str, Any]:
    """A sample is an epoch of one step, so that a pair lies as close together in time as it can.

    That also charges Paceline's work at the start and end of an epoch to every step.
    """
    limit_own_cpu(EVEN_CORES)
    ours, bucket_mb = prepared(CNN, 1), best_bucket(CNN, 1, rounds=15)
    contenders = {
        "paceline": ours.epoch,
        "ddp_best": stock(CNN, 1, bucket_mb).epoch,
        "ddp_again": stock(CNN, 1, bucket_mb).epoch,
        "ddp": stock(CNN, 1).epoch,
    }
    samples = interleave(contenders, rounds=100, warmup=0)
    return {**samples, "shares": ours.loader.shares, "bucket_mb": bucket_mb}


def checkpoint() -> dict[str, Any]:
    """A save is written in the background, so its cost is looked for in the next three steps.

    The exchange is pinned, or the two might settle on different ones.
    """
    os.environ[PIN] = "library"
    limit_own_cpu(EVEN_CORES)
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(folder)
    ours, plain = (prepared(CNN, 30, balance=False) for _ in range(2))
    steppers = {"on": ours.stepper(folder[0]), "off": plain.stepper(None)}

    def three_steps(*, saving: bool) -> float:
        if saving:
            ours.loader.save()
        return sum(steppers["on"]() for _ in range(3))

    samples = interleave(steppers, rounds=500, warmup=5)
    saves = {"saving": partial(three_steps, saving=True), "not": partial(three_steps, saving=False)}
    samples |= interleave(saves, rounds=8, warmup=0)
    steppers.clear()  # A loop that is left saves once more.
    shutil.rmtree(folder[0], ignore_errors=True)
    return samples


def recovery() -> list[dict[str, Any]]:
    rank = dist.get_rank()
    ours = prepared(CNN, 300)
    steps = ours.steps()

    def run(count: int, cores: list[float]) -> list[dict[str, Any]]:
        limit_own_cpu(cores[rank])
        records, used = [], torch.zeros(count, dtype=torch.float64)
        for index in range(count):
            start = time.process_time()
            records.append({"seconds": next(steps), "shares": ours.loader.shares})
            used[index] = time.process_time() - start
        dist.all_reduce(used)
        return [
            {**record, "busy": cpu / (record["seconds"] * sum(cores))}
            for record, cpu in zip(records, used.tolist(), strict=True)
        ]

    trials = []
    for slowed in (0, 1, 2, 0, 1):
        halved = [cores / 2 if n == slowed else cores for n, cores in enumerate(UNEVEN_CORES)]
        before = run(20, list(UNEVEN_CORES))[-7:]
        trials.append({"rank": slowed, "before": before, "after": run(25, halved)})
    return trials


if __name__ == "__main__":
    pin(int(os.environ["RANK"]))
    logging.getLogger("paceline").setLevel(logging.WARNING)
    paceline.init()
    calm_network_threads()  # The peers' too, as Paceline does its own.
    cases = uneven, language, short, even, checkpoint, recovery
    case = {each.__name__: each for each in cases}[sys.argv[1]]
    stock(SHORT if case in (language, short) else CNN, 2)  # Loads all before the quotas fall.
    gc.freeze()  # One collection of all that is imported would take seconds under a quota.
    report(case())
    limit_own_cpu(None)
    dist.barrier()
