"""Reports a Lightning Trainer's progress: `Trainer(callbacks=[PacelineCallback()])`."""

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from paceline.reporting.process import report
from paceline.reporting.progress import gradient_bytes

# Lightning has two names, and a Trainer accepts callbacks only from its own.
if TYPE_CHECKING or "pytorch_lightning" not in sys.modules or "lightning" in sys.modules:
    try:
        from lightning.pytorch import Callback
    except ModuleNotFoundError:
        from pytorch_lightning import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["PacelineCallback"]


class PacelineCallback(Callback):  # type: ignore[misc]
    """It only watches. The Trainer keeps its own shares and its own checkpoints."""

    def __init__(self) -> None:
        self._saving: int | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        resumed = (trainer.ckpt_path and trainer.global_step) or None
        total = trainer.estimated_stepping_batches
        report(
            step=trainer.global_step,
            total_steps=int(total) if 0 <= total < math.inf else None,
            saved_step=resumed,
            resumed_step=resumed,
            gradient_bytes=gradient_bytes(module),
        )

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Lightning has divided it by the number of batches in a step.
        if loss is not None and trainer.accumulate_grad_batches > 1:
            loss = loss * trainer.accumulate_grad_batches
        report(step=trainer.global_step, loss=loss)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Mapping[str, Any]) -> None:
        """Called before the write, so the save is reported only once training has gone on."""
        if "optimizer_states" in checkpoint:
            self._saving = trainer.global_step

    def on_train_batch_start(self, *_: Any) -> None:
        report(saved_step=self._saving)

    def on_fit_end(self, *_: Any) -> None:
        report(saved_step=self._saving)
