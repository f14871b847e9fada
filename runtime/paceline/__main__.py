"""`torchrun -m paceline train.py ARGS`: an unedited script, with its work divided by speed."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.common.log import logger
from paceline.reporting import process, verdict
from paceline.trainers import run, unedited
from paceline_core.contract import env

_UPDATES_TO_CHECK = 30


def main() -> None:
    parser = argparse.ArgumentParser("torchrun -m paceline", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="run a few steps, say whether and how its work can move, and exit with 0 if it can",
    )
    parser.add_argument("script", type=Path, help="one that trains on several ranks")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    own = next((n for n, word in enumerate(sys.argv) if n and not word.startswith("-")), None)
    options = parser.parse_args(sys.argv[1 : own and own + 1])
    if not options.script.is_file():
        parser.error(f"there is no file {options.script}")
    sys.argv, sys.path[0] = sys.argv[own:], str(options.script.resolve().parent)
    unedited.watch_imports()
    # By the first update it is clear, and a long job should not learn of it only at its end.
    register_optimizer_step_post_hook(_on_update)
    if options.check:
        _check()
    else:
        _run()


def _run() -> None:
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        _say_if_nothing_is_taken_over()
        process.current().has_failed |= bool(end.code)  # With no summary, the log shows why.
        raise
    _say_if_nothing_is_taken_over()
    if process.current().has_failed:
        sys.exit(1)


def _check() -> None:
    """The script is left at the first update after the verdict, which all ranks have by then."""
    os.environ.pop(env.CHECKPOINT_DIR, None)
    found: list[bool] = []
    updates = iter(range(_UPDATES_TO_CHECK))

    def end_once_known(*_: object) -> None:
        if found or next(updates, None) is None:
            raise SystemExit

    verdict.listeners.append(found.append)
    register_optimizer_step_post_hook(end_once_known)
    try:
        _run()
    except SystemExit as end:
        if end.code:
            raise
    will = bool(found and found[-1])
    if process.current().rank == 0:
        doubt = "" if found else ": no way to move its work was found in its first steps"
        print(f"paceline: {sys.argv[0]} will {'' if will else 'not '}balance{doubt}", flush=True)
    process.current().ranks = ()  # A few steps have no shares to sum up.
    sys.exit(int(not will))


def _on_update(*_: object) -> None:
    _say_if_nothing_is_taken_over()
    if (progress := process.current()).resumable is None:
        verdict.will_not_resume(progress, "Paceline does not run the script's loop")


def _say_if_nothing_is_taken_over() -> None:
    if run.outcomes.told:
        return
    run.outcomes.told += 1
    progress = process.current()
    if progress.rank == 0 and progress.global_batch is None:  # Or the script has called `prepare`.
        logger.warning(
            "took over nothing, so the shares are even: the script has no model under DDP or "
            "FSDP2 on several ranks. For a script of one process, add paceline.prepare."
        )


if __name__ == "__main__":
    main()
