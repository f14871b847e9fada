"""`load_weights`: a checkpoint's model as a plain state dict."""

import os
import pickle
from pathlib import Path
from typing import Any

from paceline.checkpoints import divided, format
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.run_folder import runs_in
from paceline.checkpoints.store import steps_in


def load_weights(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The model's `state_dict`, whole and on the CPU, however it was sharded.

    `folder` is one checkpoint, or a job's folder, of whose last run the newest is taken. It needs
    no other rank. Parameters that `save_frozen=False` left out are missing.
    """
    path = Path(folder)
    if not (path / format.MANIFEST).exists():
        runs = {f: run.started for f, run in runs_in(path).items() if run.format == format.OWN}
        if not (steps := steps_in(max(runs, key=runs.__getitem__, default=path))):
            raise CheckpointError(f"there is no checkpoint in {path}")
        path = steps[0][1]
    try:
        format.verify(path)
        weights: dict[str, Any] = divided.whole(
            format.read(path, mapped=True)["state"]["model"], path
        )
    except format.DamagedError as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    except pickle.UnpicklingError:
        raise format.could_run_code(path) from None
    return weights
