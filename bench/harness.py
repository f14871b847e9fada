"""What all benchmarks share: interleaved samples, ratios, the table and the JSON record."""

import argparse
import json
import os
import platform
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import TypeVar

OUTPUT = Path(__file__).resolve().parents[1] / "build" / "bench"
FORMAT_VERSION = 1

Sample = TypeVar("Sample")
Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Result:
    key: str
    value: float
    case: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def verdict(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g} {'met' if self.value >= self.at_least else 'MISSED'}"
        if self.at_most is not None:
            return f"≤ {self.at_most:g} {'met' if self.value <= self.at_most else 'MISSED'}"
        return ""


def interleave(
    contenders: Mapping[Setting, Callable[[], Sample]], *, rounds: int, warmup: int = 1
) -> dict[Setting, list[Sample]]:
    """Sample each contender once a round; each returns its own measurement.

    Every other round runs backwards, so that neither drift nor position favours one.
    """
    samples: dict[Setting, list[Sample]] = {name: [] for name in contenders}
    for index in range(warmup + rounds):
        for name in reversed(samples) if index % 2 else samples:
            samples[name].append(contenders[name]())
    return {name: found[warmup:] for name, found in samples.items()}


def fastest(contenders: Mapping[Setting, Callable[[], float]], *, rounds: int) -> Setting:
    """A peer's best setting, from samples that no result uses again."""
    samples = interleave(contenders, rounds=rounds, warmup=0)
    return min(samples, key=lambda setting: median(samples[setting]))


def speedup(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """The ratio of the median times."""
    return median(theirs) / median(ours)


def paired(first: Sequence[float], second: Sequence[float]) -> float:
    """The median ratio within a round, which drift between rounds does not touch."""
    return median(a / b for a, b in zip(first, second, strict=True))


def chosen_cases(about: str | None, known: Collection[str]) -> list[str]:
    """Those that the command line names, or else all."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(known))
    cases: list[str] = parser.parse_args().cases
    if unknown := [case for case in cases if case not in known]:
        parser.error(f"no case is called {unknown[0]}; choose from {', '.join(known)}")
    return cases or list(known)


def hardware() -> dict[str, object]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(":")[2].strip()
    packages = {}
    for name in ("paceline", "torch", "numpy", "mpi4py", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "processor": processor,
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": packages,
    }


def _ticks() -> tuple[int, int]:
    """Processor time that this machine has used, and that its hypervisor has withheld."""
    with suppress(OSError):
        row = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
        return sum(row[:3]) + sum(row[5:7]), row[7]
    return 0, 0


_AT_START = _ticks()


def stolen_fraction() -> float:
    used, stolen = (now - then for now, then in zip(_ticks(), _AT_START, strict=True))
    return stolen / max(1, used + stolen)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def publish(name: str, results: Sequence[Result], samples: Mapping[str, object]) -> Path:
    """Print the table and write `build/bench/NAME.json`."""
    rows = [(r.key, f"{r.value:.3g}", r.verdict, r.case) for r in results]
    print(name, _table([("key", "value", "target", "case"), *rows]), sep="\n")
    if (stolen := stolen_fraction()) > 0.05:
        print(f"The hypervisor withheld {stolen:.0%} of the processor time: expect noise.")
    path = record(name, results, samples)
    print(f"Every sample is in {path}")
    return path


def record(name: str, results: Sequence[Result], samples: Mapping[str, object]) -> Path:
    """Write `build/bench/NAME.json`. A run that is killed meanwhile leaves the last one whole."""
    contents = {
        "version": FORMAT_VERSION,
        "name": name,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": hardware() | {"stolen_fraction": stolen_fraction()},
        "results": {result.key: result.value for result in results},
        "samples": samples,
    }
    OUTPUT.mkdir(parents=True, exist_ok=True)
    draft = OUTPUT / f"{name}.json.partial"
    draft.write_text(json.dumps(contents, indent=1) + "\n")
    return draft.replace(OUTPUT / f"{name}.json")
