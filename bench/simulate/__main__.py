"""Replays one of Gavel's traces on simulated GPUs, and prints the completion times."""

import argparse
import json
import re
from pathlib import Path

from bench.simulate.gavel import InputError
from bench.simulate.run import POLICIES, simulate


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,4}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1 to 99999")
    return int(text)


def _gpus(text: str) -> dict[str, int]:
    pairs = (part.partition("=") for part in text.split(","))
    return {kind.strip().lower(): _count(count) for kind, _, count in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.simulate", description=__doc__)
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--throughputs", type=Path, required=True)
    parser.add_argument("--gpus", type=_gpus, default="v100=36,p100=36,k80=36")
    parser.add_argument("--gpus-per-node", type=_count, default=4)
    parser.add_argument("--policy", choices=POLICIES, default="paceline")
    parser.add_argument("--spread-is-free", action="store_true", help="as in Gavel's simulator")
    parser.add_argument("--json", action="store_true")
    asked = parser.parse_args()
    try:
        figures = simulate(
            asked.trace,
            asked.throughputs,
            asked.gpus,
            asked.gpus_per_node,
            asked.policy,
            spread_is_free=asked.spread_is_free,
        )
    except InputError as error:
        parser.exit(2, f"error: {error}\n")
    lines = (f"{key:18}{value:.4g}" for key, value in figures.items())
    print(json.dumps(figures) if asked.json else "\n".join(lines))


if __name__ == "__main__":
    main()
