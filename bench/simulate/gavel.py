"""Reads the throughput and trace files of Gavel (Narayanan et al., OSDI 2020)."""

import ast
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

_SPREAD = "_unconsolidated"
Throughputs = dict[str, dict[tuple[str, int], float]]


class InputError(Exception):
    """A file cannot be used, and the message says where."""


@dataclass(frozen=True)
class TraceJob:
    arrival: float
    steps: float
    gpus: int
    together: Mapping[str, float]
    """Steps a second with all its GPUs in one server, for each type on which it runs."""
    spread: Mapping[str, float]
    team: str = ""


def read_throughputs(path: Path) -> Throughputs:
    try:
        return {
            kind: {ast.literal_eval(key): float(entry["null"]) for key, entry in table.items()}
            for kind, table in json.loads(path.read_bytes()).items()
        }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, SyntaxError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a table of throughputs: {error!r}") from None


def read_trace(
    path: Path, throughputs: Throughputs, kinds: Collection[str]
) -> tuple[list[TraceJob], int]:
    """The jobs in order of arrival, and how many were left out for lack of a throughput."""
    if unknown := [kind for kind in kinds if kind not in throughputs]:
        raise InputError(f"the throughputs have no GPU type {', '.join(unknown)}")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    jobs, left_out = [], 0
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            model, _, _, _, steps, arrival, count = (
                cell.strip() for cell in line.strip().split("\t")
            )
            key, figures = (model, int(count)), (float(arrival), float(steps))
            if not all(0 <= figure < math.inf for figure in figures):
                raise ValueError
        except ValueError:
            expected = "model, three unused columns, steps, arrival second and GPU count"
            raise InputError(f"{path}, line {number}: expected {expected}, between tabs") from None
        together = {kind: speed for kind in kinds if (speed := throughputs[kind].get(key))}
        spread = {k: throughputs.get(k + _SPREAD, {}).get(key) or s for k, s in together.items()}
        if together:
            jobs.append(TraceJob(*figures, key[1], together, spread))
        else:
            left_out += 1
    return sorted(jobs, key=lambda job: job.arrival), left_out
