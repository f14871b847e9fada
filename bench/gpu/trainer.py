"""One rank of a case that times a Hugging Face Trainer with Paceline against the stock one."""

import itertools
import logging
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from statistics import median
from typing import TypeVar

import torch

from bench.gpu import finetune, lengths
from bench.gpu.finetune import Batching, Options, Rows, Timing
from bench.gpu.settings import Samples, TrainerSettings
from bench.harness import interleave
from bench.ranks import report

Name = TypeVar("Name")


class Contest:
    def __init__(self, settings: TrainerSettings, ranks: int, device: torch.device) -> None:
        self._settings, self._ranks = settings, ranks
        self._model = finetune.llama(settings.shape, device)
        self._lengths = lengths.read(settings.lengths)
        self._seeds = 0
        self.pilot: list[Samples] = []

    def best(self, batchings: Sequence[Batching], *, with_paceline: bool = False) -> Options:
        """Try every setting once, and then the fastest with each size of DDP's buckets."""
        settings = self._settings
        every = [
            Options(batching, passes, None, with_paceline)
            for batching in batchings
            for passes in settings.passes
            if settings.share % passes == 0
        ]
        best = self._ranked(every, rounds=1)[0]
        if self._ranks == 1 or with_paceline:
            return best
        return self._ranked([replace(best, bucket_mb=mb) for mb in settings.bucket_mbs], 2)[0]

    def race(self, contenders: Mapping[Name, Options], rounds: int) -> dict[Name, list[Timing]]:
        """In each round all train on the same samples, which are drawn afresh."""
        first, self._seeds = self._seeds, self._seeds + rounds
        runs = {name: self._runs(each, itertools.count(first)) for name, each in contenders.items()}
        return interleave(runs, rounds=rounds, warmup=0)  # Each run has untimed epochs of its own.

    def _ranked(self, candidates: list[Options], rounds: int) -> list[Options]:
        timings = self.race({each: each for each in candidates}, rounds)
        seconds = {each: [timing.step for timing in timings[each]] for each in candidates}
        self.pilot += [asdict(each) | {"step": seconds[each]} for each in candidates]
        return sorted(candidates, key=lambda each: median(seconds[each]))

    def _runs(self, options: Options, seeds: Iterator[int]) -> Callable[[], Timing]:
        share, untimed = (
            self._settings.share,
            self._settings.settling if options.with_paceline else 1,
        )
        return lambda: finetune.train(
            self._model, self._rows(next(seeds)), options, share=share, untimed=untimed
        )

    def _rows(self, seed: int) -> Rows:
        shape, count = (
            self._settings.shape,
            self._settings.steps * self._settings.share * self._ranks,
        )
        drawn, dice = random.Random(seed).choices(self._lengths, k=count), torch.Generator()
        sizes = [(min(length, shape.context),) for length in drawn]
        return [{"input_ids": torch.randint(1, shape.vocabulary, n, generator=dice)} for n in sizes]


def measure(settings: TrainerSettings, ranks: int, device: torch.device) -> Samples:
    contest = Contest(settings, ranks, device)
    contenders: dict[str, Options] = {each: contest.best([each]) for each in finetune.batchings()}
    contenders["paceline"] = contest.best(["padded", "flattened"], with_paceline=True)
    timings = contest.race(contenders, settings.rounds)
    return {
        "ranks": ranks,
        "pilot": contest.pilot,
        "options": {name: asdict(options) for name, options in contenders.items()},
        "step": {name: [t.step for t in found] for name, found in timings.items()},
        "padding": {name: [t.padding for t in found] for name, found in timings.items()},
    }


def main() -> None:
    logging.getLogger("paceline").setLevel(logging.WARNING)
    ranks, index = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    if ranks == 1:
        # As under plain `python`. With these the stock Trainer would pay for a DDP of one rank.
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    # cuDNN plans its attention anew for each shape, which a short run would time above all else.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = torch.device("cuda", index) if torch.cuda.is_available() else torch.device("cpu")
    report(measure(TrainerSettings.from_json(sys.argv[1]), ranks, device))


if __name__ == "__main__":
    main()
