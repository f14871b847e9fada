"""`checkpoint`: take up the newest checkpoint, and arrange for new ones."""

import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from paceline.checkpoints import format
from paceline.checkpoints.checkpointer import Checkpointer
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.shard_writer import check_shared
from paceline.checkpoints.state import State
from paceline.checkpoints.store import Store
from paceline.checkpoints.writer import Writer
from paceline.common.arguments import check_whole
from paceline.common.log import logger
from paceline.training.loader import Loader, loop_of
from paceline.training.loop import Loop
from paceline_core.contract import env

T = TypeVar("T")


def checkpoint(
    loader: Loader,
    state: Mapping[str, Any],
    *,
    directory: str | os.PathLike[str] | None = None,
    every_seconds: float = 300.0,
    every_steps: int | None = None,
    keep: int = 3,
    save_frozen: bool = True,
) -> None:
    """Resume from the newest checkpoint, then save periodically, on SIGTERM and at the end.

    Call it on every rank, just before the loop over `loader.epochs` or `loader.steps`. The prepared
    model, the random state and the place in the data are always saved.

    Args:
        state: What else to save, by name: objects with `state_dict` and `load_state_dict`, such as
            the optimiser, and plain dicts, which a resume updates in place.
        directory: A folder that all ranks share. The default is `PACELINE_CHECKPOINT_DIR`. With
            neither, nothing is saved.
        every_seconds: The time between saves.
        every_steps: Also save whenever the step passes a multiple of this.
        keep: How many checkpoints stay on disk.
        save_frozen: False leaves out the model's frozen parameters, such as an adapter's base. A
            resume then checks that the script has loaded the same ones.
    """
    loop = loop_of(loader)
    items = _with_model(loop, state)
    for name, value in (("every_seconds", every_seconds), ("every_steps", every_steps)):
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")
    check_whole("keep", keep, 1)
    if loop.checkpointed or loop.in_run:
        raise RuntimeError("call paceline.checkpoint once, before the loop over loader.epochs")
    folder = directory or os.environ.get(env.CHECKPOINT_DIR)
    if not folder:
        return
    everything = State(items, loop.peers, save_frozen=save_frozen)
    for table in everything.tables.values():
        table.kept = True
    store, newest = _together(loop, lambda: _open(loop, Path(folder).absolute(), everything))
    if everything.has_shards:
        check_shared(store, loop.peers)
    if (newest := loop.peers.from_first(newest)) is not None:
        _resume(loop, newest, everything)
    elif store:
        logger.info("no checkpoint in %s yet: training from the start", store.root)
    writer = Writer(store, loop.session.progress, keep=keep) if store else None
    shared = loop.peers.from_first(store)
    assert shared is not None
    loop.checkpointed = True
    # Any other folder may go with the pod.
    if (jobs := os.environ.get(env.CHECKPOINT_DIR)) and _is_inside(folder, jobs):
        loop.session.progress.resumable = True
    loop.participants.append(
        Checkpointer(
            loop, everything, shared, writer, every_seconds=every_seconds, every_steps=every_steps
        )
    )


def _is_inside(folder: str | os.PathLike[str], root: str) -> bool:
    return Path(folder).resolve().is_relative_to(Path(root).resolve())


def _with_model(loop: Loop, state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError('state must be a dict of names to objects, as in {"optimizer": optimizer}')
    if state.get("model", loop.model) is not loop.model:
        raise ValueError('the name "model" is kept for the prepared model, which is always saved')
    for name, item in state.items():
        stateful = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
        if not stateful and not isinstance(item, dict):
            raise TypeError(
                f"state[{name!r}] is a {type(item).__name__}, which a resume could not update. "
                "Pass an object with state_dict and load_state_dict, or put the value in a dict."
            )
    return {"model": loop.model, **state}


def _open(loop: Loop, root: Path, state: State) -> tuple[Store | None, Path | None]:
    if loop.peers.rank:
        return None, None
    state.check()
    attempt = os.environ.get(env.ATTEMPT, "").strip() or "0"
    if not attempt.isdecimal():
        raise ValueError(f"{env.ATTEMPT} must be a whole number, not {attempt!r}")
    try:
        store = Store(root, job=os.environ.get(env.JOB_UID, ""), attempt=int(attempt))
        return store, store.newest_sound()
    except OSError as error:
        raise CheckpointError(f"cannot keep checkpoints in {root}: {error}") from error


def _resume(loop: Loop, folder: Path, state: State) -> None:
    ranks_before = _together(loop, lambda: _load(loop, folder, state))
    progress = loop.session.progress
    progress.step = progress.saved_step = progress.resumed_step = loop.step
    if loop.peers.rank == 0:
        logger.info(
            "resuming from %s: step %d, batch %d of epoch %d, world size %d (was %d)",
            *(folder, loop.step, loop.position, loop.epoch, loop.peers.size, ranks_before),
        )
        if loop.converted and ranks_before != loop.peers.size:
            logger.warning(
                "the batch size is each rank's, so from the next epoch the global batch changes "
                "with the world size, from %d ranks' batches to %d",
                *(ranks_before, loop.peers.size),
            )


def _load(loop: Loop, folder: Path, state: State) -> int:
    if not folder.exists():
        raise CheckpointError(
            f"rank {loop.peers.rank} cannot see {folder}. All ranks must share the folder."
        )
    try:
        loop.restore(place := state.load(folder))
    except pickle.UnpicklingError:
        raise format.could_run_code(folder) from None
    except (KeyError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{folder} does not fit this script: {error}. To train from the start, use another "
            "folder."
        ) from error
    return len(place["random"])


def _together(loop: Loop, action: Callable[[], T]) -> T:
    """Run `action` on every rank. If it fails on one, all fail with its message."""
    try:
        result = action()
    except Exception as error:
        loop.peers.gather(str(error))
        raise
    for problem in loop.peers.gather(None):
        if problem is not None:
            raise CheckpointError(problem)
    return result
