"""Reports a Hugging Face Trainer's progress: `Trainer(..., callbacks=[PacelineCallback()])`."""

from typing import Any

from transformers import TrainerCallback

from paceline.reporting.process import report
from paceline.reporting.progress import gradient_bytes

__all__ = ["PacelineCallback"]


class PacelineCallback(TrainerCallback):  # type: ignore[misc]
    """It only watches. The Trainer keeps its own shares and its own checkpoints."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        resumed = state.global_step or None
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
        if not args.save_only_model:
            report(saved_step=state.global_step)
