"""`torchrun -m paceline train.py ARGS`: an unedited script's trainer, with shares by speed."""

import argparse
import runpy
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.common.log import logger
from paceline.reporting import process
from paceline.trainers import run, unedited


def main() -> None:
    parser = argparse.ArgumentParser("torchrun -m paceline", description=__doc__)
    parser.add_argument(
        "script", type=Path, help="one that uses a Trainer, Lightning or Accelerate"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    script = parser.parse_args(sys.argv[1:2]).script
    if not script.is_file():
        parser.error(f"there is no file {script}")
    sys.argv, sys.path[0] = sys.argv[1:], str(script.resolve().parent)
    unedited.watch_imports()
    # By the first update it is clear, and a long job should not learn of it only at its end.
    register_optimizer_step_post_hook(_say_if_nothing_is_taken_over)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit:
        _say_if_nothing_is_taken_over()
        raise
    _say_if_nothing_is_taken_over()


def _say_if_nothing_is_taken_over(*_: object) -> None:
    if run.outcomes.told:
        return
    run.outcomes.told += 1
    progress = process.current()
    if progress.rank == 0 and progress.global_batch is None:  # Or the script has called `prepare`.
        logger.warning(
            "took over nothing, so the shares are even: the script trains with no Hugging Face "
            "Trainer, Lightning Trainer or Accelerator. For a DDP script, add paceline.prepare."
        )


if __name__ == "__main__":
    main()
