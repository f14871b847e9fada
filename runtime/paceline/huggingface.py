"""For a Hugging Face Trainer: `trainer = prepare_trainer(trainer)`."""

import functools
from typing import Any, TypeVar

from transformers import TrainerCallback

from paceline.common import volumes
from paceline.reporting.process import report
from paceline.reporting.progress import gradient_bytes

__all__ = ["PacelineCallback", "prepare_trainer"]

T = TypeVar("T")


def prepare_trainer(trainer: T) -> T:
    """Give each rank a share of every step that fits its speed. The trainer is changed in place.

    A step trains on the samples that it would have without Paceline. SIGTERM saves, and the next
    call of `train` resumes. A trainer that cannot be taken over says why, and runs as it is.
    """
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise TypeError(f"pass a transformers.Trainer, not a {type(trainer).__name__}")
    trainer.train = functools.partial(_taken_over(type(trainer).train), trainer)
    return trainer


def _taken_over(train: Any) -> Any:
    from paceline.trainers import trainer as trainers

    @functools.wraps(train)
    def with_paceline(
        self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        stock = functools.partial(train, self)
        return trainers.train(
            self, stock, PacelineCallback, resume_from_checkpoint, *args, **kwargs
        )

    return with_paceline


class PacelineCallback(TrainerCallback):  # type: ignore[misc]
    """It only watches. The Trainer keeps its own shares and its own checkpoints."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        resumed = (volumes.lasts(args.output_dir) and state.global_step) or None
        report(
            step=state.global_step,
            total_steps=state.max_steps,
            saved_step=resumed,
            resumed_step=resumed,
            gradient_bytes=gradient_bytes(kwargs["model"]),
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        report(step=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        report(loss=(kwargs.get("logs") or {}).get("loss"))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Training cannot resume from the weights alone.
        if volumes.lasts(args.output_dir) and not args.save_only_model:
            report(saved_step=state.global_step)
