"""`checkpoint`: take up the newest checkpoint, and arrange for new ones."""

import functools
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from paceline.checkpoints import format, global_batch
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.global_batch import GlobalBatch, SameAccumulation
from paceline.checkpoints.in_place import InPlace
from paceline.checkpoints.plain_loop import LoopCheckpointer
from paceline.checkpoints.record import Record, settings_of
from paceline.checkpoints.run_folder import RunFolder
from paceline.checkpoints.shard_writer import check_shared
from paceline.checkpoints.state import State
from paceline.common import volumes
from paceline.common.arguments import check_whole
from paceline.common.log import logger
from paceline.job.seams import DataPlace, Sizing
from paceline.sampling import resizing
from paceline.training.fingerprint import fingerprint
from paceline.training.loader import Loader, loop_of, parts_of
from paceline.training.loop import Loop
from paceline_core.contract import env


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
    """Resume from this run's newest checkpoint, then save periodically, on SIGTERM and at the end.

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
    root = directory or os.environ.get(env.CHECKPOINT_DIR)
    if not root:
        return
    peers, progress = loop.peers, loop.session.progress
    everything = State(items, loop.session, save_frozen=save_frozen)
    for table in everything.tables.values():
        table.kept = True
    own = peers.together(lambda: _describe(loop, everything), CheckpointError)
    folder = RunFolder(peers, Path(root), own)
    obstacles = loop.session.obstacles
    if everything.has_shards or not loop.team:
        obstacles.add("each rank holds a part of the state, or a graph's cache")
    # A newcomer takes its state from the others.
    saved = None if peers.is_outside else _take_up(loop, folder, everything)
    loop.checkpointed = True
    folder.begin(progress, lasts=volumes.lasts(root))
    keeps_batch = not loop.converted or _keep_global_batch(loader, saved, folder)
    # One rank may have met an obstacle that the others have not.
    in_place = obstacles.are_sought and not any(peers.gather(obstacles.reason))
    kind = InPlace if in_place else LoopCheckpointer
    checkpointer = kind(
        *(loop, everything, folder),
        every_seconds=every_seconds,
        every_steps=every_steps,
        keep=keep,
        keeps_batch=keeps_batch,
    )
    loop.participants.append(checkpointer)


def _take_up(loop: Loop, folder: RunFolder, state: State) -> DataPlace | None:
    store = folder.open()
    if state.has_shards:
        check_shared(store, loop.peers)
    if folder.checkpoint:
        return _resume(loop, folder.checkpoint, state)
    if loop.peers.rank == 0:
        logger.info("no checkpoint in %s yet: training from the start", store.root)
    return None


def _keep_global_batch(loader: Loader, saved: DataPlace | None, folder: RunFolder) -> bool:
    """Collective, for a script whose batch size is each rank's. False if the batch changes."""
    loop = loop_of(loader)
    session, is_own = loop.session, not folder.is_handed_on
    each = getattr(loop.loader.batch_sampler, "batch_size", None)
    now = GlobalBatch(loop.peers.size, loop.peers.from_first(each))
    loop.sizing = Sizing(ranks=now.ranks, batch=now.each)
    obstacle = None
    if not resizing.has_plain_distributed_sampler(loop.loader):
        global_batch.note_fixed_size(session, obstacle := global_batch.OWN_BATCHES)
    parts, sizing = parts_of(loader), saved.get("sizing", Sizing()) if saved else Sizing()
    before = now
    # Earlier formats do not hold the batch.
    if saved and (sizing or len(saved["random"]) != now.ranks):
        before = GlobalBatch(sizing.get("ranks", len(saved["random"])), sizing.get("batch"))
    obstacle = obstacle or (None if parts.is_declared else sizing.get("fixed_by"))
    goes_on = bool(saved and is_own and folder.record.finished != saved["step"])
    ranks = global_batch.ranks_for(before, now, session, obstacle, is_own=goes_on)
    resized_from = before.ranks if ranks and before.ranks != now.ranks else None
    keep_size = functools.partial(global_batch.keep_size, loop, resized_from)
    parts.watch_loss(keep_size, may_resize=global_batch.may_resize(session, resized_from))
    if saved and ranks and ranks != now.ranks:
        parts.read_as(ranks)
        loop.participants.append(SameAccumulation(loop, saved, ranks))
        loop.sizing["ranks"] = ranks
        if is_own and "last_step" in sizing:
            loop.sizing["last_step"] = sizing["last_step"]
    return bool(ranks)


def _describe(loop: Loop, state: State) -> Record:
    own = Record(format.OWN, ranks=loop.peers.size)
    if loop.peers.rank == 0:
        state.check()
        own.settings = settings_of(i for i in state.items.values() if isinstance(i, Optimizer))
        own.data = fingerprint(loop.loader)
    return own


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


def _resume(loop: Loop, folder: Path, state: State) -> DataPlace:
    place = loop.peers.together(lambda: _load(loop, folder, state), CheckpointError)
    progress = loop.session.progress
    progress.step = progress.saved_step = progress.resumed_step = loop.step
    if loop.peers.rank == 0:
        logger.info(
            "resuming from %s: step %d, batch %d of epoch %d, world size %d (was %d)",
            *(folder, loop.step, loop.position, loop.epoch, loop.peers.size, len(place["random"])),
        )
    return place


def _load(loop: Loop, folder: Path, state: State) -> DataPlace:
    try:
        loop.restore(place := state.load(folder))
    except pickle.UnpicklingError:
        raise format.could_run_code(folder) from None
    except (KeyError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{folder} does not fit this script: {error}. To train from the start, use another "
            "folder."
        ) from error
    return place
