"""Prints the requirements that hold pip to the flavour of torch that was asked for.

An extra index alone does not: where it lacks the version, pip takes PyPI's build and says nothing.
"""

import os
import re
import sys
from pathlib import Path

FLAVOUR = re.compile(r"cpu|xpu|cu\d+|rocm\d+(\.\d+)+")
PYTORCH_INDEX = "https://download.pytorch.org/whl"


def pin(requirement: str, flavour: str, indexes: list[str]) -> list[str]:
    """An index asks for a flavour too, if its URL ends in one as PyTorch's do."""
    if flavour and not FLAVOUR.fullmatch(flavour):
        sys.exit(f"TORCH_FLAVOUR is {flavour!r}; it must be like cpu, cu126 or cu130")
    names = [flavour, *(url.rstrip("/").rpartition("/")[2] for url in indexes)]
    asked = sorted({name for name in names if FLAVOUR.fullmatch(name)})
    if not asked:
        return [requirement]
    if len(asked) > 1:
        sys.exit(f"TORCH_FLAVOUR and PIP_EXTRA_INDEX_URL ask for {' and '.join(asked)}; choose one")
    source = [] if indexes else [f"--extra-index-url {PYTORCH_INDEX}/{flavour}"]
    return [*source, f"{requirement}+{asked[0]}"]


def main() -> None:
    lines = Path(__file__).with_name("train.txt").read_text().splitlines()
    (requirement,) = (line for line in lines if line.startswith("torch=="))
    flavour = os.environ.get("TORCH_FLAVOUR", "")
    indexes = os.environ.get("PIP_EXTRA_INDEX_URL", "").split()
    print(*pin(requirement, flavour, indexes), sep="\n")


if __name__ == "__main__":
    main()
