"""The Hugging Face Trainer's adapter: its checkpoints, and the state that its own resume loses."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers.trainer_callback import ExportableState

from paceline.checkpoints import likeness
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.record import Record, Settings
from paceline.common.attributes import replaced
from paceline.trainers import prepared_loaders
from paceline.trainers.adapter import RunState
from paceline.trainers.run import STATE_FILE
from paceline.trainers.stand_in import Attributes
from paceline.training.fingerprint import fingerprint

_SETTINGS = """learning_rate weight_decay max_steps num_train_epochs lr_scheduler_type warmup_steps
    max_grad_norm adam_beta1 adam_beta2 label_smoothing_factor seed"""


class TrainerSaves:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._save = trainer, trainer._save_checkpoint

    def settings(self) -> Settings:
        args = self._trainer.args
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps
        return {name: str(getattr(args, name)) for name in _SETTINGS.split()} | {"batch": batch}

    def data(self) -> DataLoader[Any] | None:
        data, workers = self._trainer.train_dataset, self._trainer.args.dataloader_num_workers
        return None if data is None else DataLoader(data, num_workers=min(workers, 1))

    def likeness(self) -> dict[str, Any]:
        data = self.data()
        own = Record(None, settings=self.settings(), data=[] if data is None else fingerprint(data))
        return likeness.of_trainer(self._trainer.model, own)

    def stepped(self) -> Mapping[str, Any]:
        trainer = self._trainer
        items = {
            "optimiser": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "schedule": trainer.lr_scheduler,
            "counts": Attributes(trainer.state, "global_step", "epoch", "num_input_tokens_seen"),
            "scaler": trainer.accelerator.scaler,
        }
        return {name: item for name, item in items.items() if item is not None}

    def best(self) -> list[str]:
        return [*filter(None, [self._trainer.state.best_model_checkpoint])]

    def write(self, folder: Path, state: RunState, *, alone: bool) -> Path:
        """The script's own checkpoints, their rotation and its best one stay as they are."""
        trainer = self._trainer
        path = folder / f"checkpoint-{trainer.state.global_step}"
        only = prepared_loaders.as_only_process(trainer.accelerator)
        with only if alone else contextlib.nullcontext():
            with (
                replaced(trainer, _get_output_dir=lambda trial: str(folder)),
                replaced(
                    trainer.args, save_only_model=False, push_to_hub=False, save_total_limit=None
                ),
                replaced(trainer.state, best_global_step=None),
            ):
                self._save(trainer.model_wrapped, None)
            if alone and not any(path.glob("*model*")):
                raise CheckpointError("the Trainer writes its weights only on rank 0")
            if trainer.args.process_index == 0:
                trainer.state.save_to_json(str(path / "trainer_state.json"))
                torch.save(state, path / STATE_FILE)
        return path

    def restore_callbacks(self) -> None:
        """In place. The Trainer would make new ones, which the script does not hold."""
        callbacks = self._trainer.callback_handler.callbacks
        for name, states in self._trainer.state.stateful_callbacks.items():
            alike = [c for c in callbacks if type(c).__name__ == name]
            # For several of one class, each save adds to a list.
            last = states[-len(alike) :] if isinstance(states, list) else [states]
            for callback, state in zip(alike, last, strict=False):
                if isinstance(callback, ExportableState):
                    vars(callback).update(state.get("attributes", {}))
