"""What is measured on a machine, and how long each case may take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec

from bench.gpu import figures, lengths
from bench.gpu.model import Shape
from bench.gpu.settings import Samples, Settings, StepSettings, TrainerSettings
from bench.harness import Result

# As wide as Llama 3.2 1B, with 6 of its 16 layers, and GPT-2's vocabulary rounded up.
LLAMA = Shape(width=2048, heads=32, layers=6, context=1024, vocabulary=50304)


@dataclass(frozen=True)
class Case:
    name: str
    module: str
    """What each rank runs."""
    settings: Settings
    ranks: int
    figures: Callable[[str, Samples], Iterator[Result]]
    seconds: float


def for_machine(gpus: int, gibibytes: int) -> list[Case]:
    """`gibibytes` is the memory of the smallest GPU. On one GPU the cases have 450 s in all."""
    return [*_trainers(gpus, gibibytes), *_steps(gpus, gibibytes)]


def _trainers(gpus: int, gibibytes: int) -> Iterator[Case]:
    """A rank for each GPU. Two on one would spend their steps sending gradients over loopback."""
    if not all(map(find_spec, ("transformers", "accelerate"))):
        print("The Trainer is left out: it needs transformers and Accelerate.")
        return
    # The weights and their optimiser take 9 GiB, and a sequence of full length 1.5 GiB.
    share = 32 if gibibytes >= 70 else 16 if gibibytes >= 38 else 8 if gibibytes >= 26 else 4
    settling, seconds = (1, 260) if gpus == 1 else (10, 1800)
    settings = TrainerSettings(shape=LLAMA, share=share, steps=6, settling=settling, rounds=5)
    files: dict[str, str | None] = {file.stem: str(file) for file in lengths.files()}
    if not files:
        print("The Trainer's lengths are generated: PACELINE_DATA names no lengths/*.txt.")
        files = {"generated": None}
    for name, file in files.items():
        own, part = replace(settings, lengths=file), seconds / len(files)
        yield Case(f"trainer_{name}", "bench.gpu.trainer", own, gpus, figures.trainer, part)


def _steps(gpus: int, gibibytes: int) -> Iterator[Case]:
    """A single rank would exchange nothing, so on one GPU two take turns."""
    # Each rank has room for a share of twice as many.
    room = gibibytes // 2 if gpus == 1 else gibibytes
    share = 16 if room >= 30 else 8 if room >= 18 else 4
    if gpus == 1:
        eager = StepSettings(shape=Shape(layers=2), share=share, steps=3, settling=20, rounds=5)
    else:
        eager = StepSettings(shape=Shape(), share=share, steps=6, settling=10, rounds=7)
    for name, compiler, seconds in (("eager", None, 70), ("compiled", "inductor", 120)):
        even = replace(eager, compiler=compiler)
        if gpus == 1:
            yield Case(name, "bench.gpu.steps", even, 2, figures.overhead, seconds)
            continue
        yield Case(name, "bench.gpu.steps", even, gpus, figures.overhead, 5 * seconds)
        uneven = replace(even, gain=True)
        yield Case(f"{name}_gain", "bench.gpu.steps", uneven, gpus, figures.gain, 5 * seconds)
