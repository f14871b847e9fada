"""One rank of the GPU benchmark."""

import gc
import json
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import median
from typing import Any

import torch

import paceline
from bench.gpu.model import Shape
from bench.gpu.trainers import Times, Trainer, Workload, longest, prepared, stock
from bench.harness import interleave
from bench.ranks import report

Samples = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """All that decides how much is measured. Nothing is repeated for the sake of its result."""

    gain: bool
    """Whether each rank has a device of its own, so that moving work between them can gain."""
    share: int
    shape: Shape = field(default_factory=Shape)
    compiler: str = "inductor"
    bucket_mbs: tuple[int, ...] = (25, 100, 400)
    settling: int = 10
    """Untimed epochs in which Paceline finds its shares and tunes its exchange."""
    rounds: int = 7
    steps: int = 6
    """In an epoch, which gives one sample."""

    def workload(self, *, compiled: bool) -> Workload:
        return Workload(self.shape, self.share, self.steps, self.compiler if compiled else None)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        fields = json.loads(text)
        parsed = {"shape": Shape(**fields["shape"]), "bucket_mbs": tuple(fields["bucket_mbs"])}
        return cls(**fields | parsed)


def measure(settings: Settings) -> Samples:
    pilot = try_buckets(settings)
    bucket_mb = min(pilot, key=lambda size: median(pilot[size]))
    samples: Samples = {"ranks": paceline.init().size, "pilot": pilot, "bucket_mb": bucket_mb}
    for mode in ("eager", "compiled"):
        workload = settings.workload(compiled=mode == "compiled")
        _begin(f"Timing the {mode} overhead")
        ddp = stock(workload, bucket_mb)
        ddp.epoch()  # It compiles, and rebuilds its buckets.
        samples[mode] = {"even": even(settings, workload, ddp)}
        if settings.gain:
            _begin(f"Timing the {mode} gain")
            alone = median(samples[mode]["even"]["step"]["no_exchange"])
            samples[mode] |= balanced(settings, workload, ddp, alone)
        del ddp
    return samples


def try_buckets(settings: Settings) -> dict[int, list[float]]:
    """DDP's bucket size is chosen on samples of its own, which no result reuses."""
    found = {}
    for size in settings.bucket_mbs:
        _begin(f"Trying DDP with buckets of {size} MiB")
        trainer = stock(settings.workload(compiled=False), size)
        trainer.epoch()
        found[size] = [trainer.epoch().step for _ in range(3)]
        del trainer
    return found


def even(settings: Settings, workload: Workload, ddp: Trainer) -> Samples:
    ours = prepared(workload, balance=False)
    # DDP's replicas drift apart without the exchange, which changes no time.
    no_exchange = partial(ddp.epoch, exchanging=False)
    return _race(settings, ours, {"ddp": ddp.epoch, "no_exchange": no_exchange})


def balanced(settings: Settings, workload: Workload, ddp: Trainer, alone: float) -> Samples:
    """With the devices as they are, and then with the last one delayed by its even step's time."""
    world, ours = paceline.init(), prepared(workload, balance=True)
    samples = {}
    for case, seconds in (("balanced", 0.0), ("slowed", alone / workload.share)):
        ours.delay_per_sample = ddp.delay_per_sample = seconds * (world.rank == world.size - 1)
        samples[case] = _race(settings, ours, {"ddp": ddp.epoch})
    return samples


def _race(settings: Settings, ours: Trainer, others: Mapping[str, Callable[[], Times]]) -> Samples:
    for _ in range(settings.settling):
        ours.epoch()
    times = interleave({**others, "paceline": ours.epoch}, rounds=settings.rounds)
    ours.check_replicas()
    return {
        "step": {name: [t.step for t in found] for name, found in times.items()},
        "host": {name: [t.host for t in found] for name, found in times.items()},
        "shares": ours.loader.shares,
    }


def _begin(what: str) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if paceline.init().rank == 0:
        print(what, flush=True)


if __name__ == "__main__":
    logging.getLogger("paceline").setLevel(logging.WARNING)
    paceline.init()
    report(measure(Settings.from_json(sys.argv[1])))
    longest(0.0)  # No rank leaves while another still needs it.
