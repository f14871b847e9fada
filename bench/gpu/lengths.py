"""The lengths of the samples on which a Trainer fine-tunes, in tokens."""

import os
import random
from pathlib import Path


def files() -> list[Path]:
    """Those in the folder `lengths` of the public data, each with one length a line."""
    folder = os.environ.get("PACELINE_DATA")
    return sorted(Path(folder, "lengths").resolve().glob("*.txt")) if folder else []


def read(file: str | None) -> list[int]:
    """Without a file they are generated, with a long tail as dialogues have."""
    if file is None:
        dice = random.Random(0)
        return [2 + round(dice.lognormvariate(4.85, 0.75)) for _ in range(4096)]
    words = Path(file).read_text().split()
    if not words or not all(word.isdecimal() and int(word) >= 2 for word in words):
        raise ValueError(f"{file} must hold one length a line, each of two tokens or more")
    return list(map(int, words))
