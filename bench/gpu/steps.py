"""One rank of a case that times a plain loop's steps against DDP's."""

import gc
import logging
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median

import torch

import paceline
from bench.gpu.loops import Times, Trainer, Workload, longest, prepared, stock
from bench.gpu.settings import Samples, StepSettings
from bench.harness import interleave
from bench.ranks import report


def measure(settings: StepSettings) -> Samples:
    workload = Workload(settings.shape, settings.share, settings.steps, settings.compiler)
    eager = replace(workload, compiler=None)
    pilot = {size: try_buckets(eager, size) for size in settings.bucket_mbs}
    bucket_mb = min(pilot, key=lambda size: median(pilot[size]))
    gc.collect()
    torch.cuda.empty_cache()
    ddp = stock(workload, bucket_mb)
    ddp.epoch()  # It compiles, and rebuilds its buckets.
    found = (balanced if settings.gain else even)(settings, workload, ddp)
    return {"ranks": paceline.init().size, "pilot": pilot, "bucket_mb": bucket_mb, **found}


def try_buckets(workload: Workload, bucket_mb: int) -> list[float]:
    """DDP's bucket size is chosen on samples of its own, which no result reuses."""
    gc.collect()
    trainer = stock(workload, bucket_mb)
    trainer.epoch()
    return [trainer.epoch().step for _ in range(3)]


def even(settings: StepSettings, workload: Workload, ddp: Trainer) -> Samples:
    ours = prepared(workload, balance=False)
    # DDP's replicas drift apart without the exchange, which changes no time.
    no_exchange = partial(ddp.epoch, exchanging=False)
    others: dict[str, Callable[[], Times]] = {"ddp": ddp.epoch, "no_exchange": no_exchange}
    with ExitStack() as stack:
        if not workload.compiler:  # Another compilation would take minutes, and show no more.
            others["checkpointed"] = stack.enter_context(_checkpointed(workload, settings.settling))
        return {"even": _race(settings, ours, others)}


@contextmanager
def _checkpointed(workload: Workload, settling: int) -> Iterator[Callable[[], Times]]:
    """No save falls due, but the host waits for each sum of gradients, so that it could save."""
    trainer = prepared(workload, balance=False)
    with tempfile.TemporaryDirectory() as folder:
        state = {"optimizer": trainer.optimizer}
        paceline.checkpoint(trainer.loader, state, directory=folder, every_seconds=math.inf)
        with closing(trainer.loader.epochs(sys.maxsize)) as epochs:

            def epoch() -> Times:
                next(epochs)
                return trainer.epoch()

            for _ in range(settling):
                epoch()
            yield epoch


def balanced(settings: StepSettings, workload: Workload, ddp: Trainer) -> Samples:
    """With the devices as they are, and then with the last one delayed by its even step's time."""
    world, ours = paceline.init(), prepared(workload, balance=True)
    alone = median(ddp.epoch(exchanging=False).step for _ in range(3))
    samples = {}
    for case, seconds in (("balanced", 0.0), ("slowed", alone / workload.share)):
        ours.delay_per_sample = ddp.delay_per_sample = seconds * (world.rank == world.size - 1)
        samples[case] = _race(settings, ours, {"ddp": ddp.epoch})
    return samples


def _race(
    settings: StepSettings, ours: Trainer, others: Mapping[str, Callable[[], Times]]
) -> Samples:
    for _ in range(settings.settling):
        ours.epoch()
    times = interleave({**others, "paceline": ours.epoch}, rounds=settings.rounds)
    ours.check_replicas()
    return {
        "step": {name: [t.step for t in found] for name, found in times.items()},
        "host": {name: [t.host for t in found] for name, found in times.items()},
        "shares": ours.loader.shares,
    }


if __name__ == "__main__":
    logging.getLogger("paceline").setLevel(logging.WARNING)
    paceline.init()
    report(measure(StepSettings.from_json(sys.argv[1])))
    longest(0.0)  # No rank leaves while another still needs it.
