"""For Lightning: `Trainer(strategy=PacelineStrategy())`."""

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from paceline.common import volumes
from paceline.reporting.process import report
from paceline.reporting.progress import gradient_bytes
from paceline.sampling.divider import Weight
from paceline.trainers.strategy import Balancing

# Lightning has two names, and a Trainer accepts classes only from its own.
if TYPE_CHECKING or "pytorch_lightning" not in sys.modules or "lightning" in sys.modules:
    try:
        from lightning.pytorch import Callback, strategies
    except ModuleNotFoundError:
        from pytorch_lightning import Callback, strategies
else:
    from pytorch_lightning import Callback, strategies

__all__ = ["PacelineCallback", "PacelineModelParallelStrategy", "PacelineStrategy"]


class PacelineCallback(Callback):  # type: ignore[misc]
    """It only watches. The Trainer keeps its own shares and its own checkpoints."""

    def __init__(self) -> None:
        self._saving: int | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        resumed = (trainer.ckpt_path and _saves_last(trainer) and trainer.global_step) or None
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
        if "optimizer_states" in checkpoint and _saves_last(trainer):
            self._saving = trainer.global_step

    def on_train_batch_start(self, *_: Any) -> None:
        report(saved_step=self._saving)

    def on_fit_end(self, *_: Any) -> None:
        report(saved_step=self._saving)


class _WithOptions(Balancing):
    _reporter = PacelineCallback

    def __init__(
        self, *args: Any, weight: Weight | None = None, balance: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._weight, self._balance = weight, balance


class PacelineStrategy(_WithOptions, strategies.DDPStrategy):  # type: ignore[misc]
    """Lightning's `DDPStrategy`, but each rank takes a share of every batch that fits its speed.

    A step trains on the samples that it would have without Paceline. SIGTERM saves, and the next
    `fit` resumes. Other arguments are `DDPStrategy`'s.

    Args:
        weight: For a loss that is a mean over something other than samples, such as tokens. It
            gets this rank's part of a batch, and returns what the loss divides by.
        balance: False keeps the shares even.
    """


class PacelineModelParallelStrategy(_WithOptions, strategies.ModelParallelStrategy):  # type: ignore[misc]
    """The same for `ModelParallelStrategy`, with a module that applies `fully_shard`."""


def _saves_last(trainer: Any) -> bool:
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    return volumes.lasts(folder or trainer.default_root_dir)
