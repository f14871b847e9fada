"""Taking over one call of a Hugging Face Trainer's `train`.

The Trainer keeps its loop and its loader, but never reads that loader: where it collects a step's
batches, it gets this rank's share of them all.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from paceline.checkpoints.format import CheckpointError
from paceline.common.attributes import replaced
from paceline.compat import libraries
from paceline.sampling.divider import Sharing
from paceline.sampling.source import length
from paceline.trainers import prepared_loaders
from paceline.trainers.run import Alone, Run, leave_alone
from paceline.trainers.stand_in import Attributes
from paceline.trainers.trainer_step import Stepper
from paceline.training import stock_loop

_NAME = "the Trainer"
_NEEDS = """_get_num_items_in_batch _get_output_dir _load_best_model _load_rng_state _prepare_inputs
    _save_checkpoint"""


def train(
    trainer: Any, stock: Callable[..., Any], reporter: type, resume: Any, *args: Any, **kwargs: Any
) -> Any:
    """Run `stock`, its own `train`. If it is left alone, a `reporter` tells of its progress."""
    if any(isinstance(callback, _Takeover) for callback in trainer.callback_handler.callbacks):
        return stock(resume, *args, **kwargs)
    # A search's trials share one folder, and would resume from each other.
    searching = (args[0] if args else kwargs.get("trial")) is not None
    if reason := "it is in a search" if searching else _obstacle(trainer):
        _leave_alone(trainer, reason, reporter)
        trainer.add_callback(lender := _Lender(trainer))
        try:
            return stock(resume, *args, **kwargs)
        finally:
            trainer.pop_callback(lender)
    with contextlib.ExitStack() as changes:
        takeover = _Takeover(trainer, reporter, changes)
        return stock(takeover.checkpoint(resume), *args, **kwargs)


def _obstacle(trainer: Any) -> str | None:
    if unfit := libraries.obstacle("transformers", trainer, _NEEDS):
        return unfit
    arguments = trainer.args
    own = [name for name in ("get_train_dataloader", "get_batch_samples") if _own(trainer, name)]
    reasons = {
        f"{type(trainer).__name__} samples for itself, in {' and '.join(own)}": own,
        "it samples for itself, with batch_rebalance": (
            getattr(arguments, "train_sampling_strategy", None) == "batch_rebalance"
        ),
        "one process drives several GPUs. Start one for each, with torchrun.": arguments.n_gpu > 1,
        "auto_find_batch_size is set": arguments.auto_find_batch_size,
        "transformers has sharded the model": getattr(
            trainer, "is_distributed_loading_by_transformers", False
        ),
    }
    found = prepared_loaders.accelerator_obstacle(trainer.accelerator)
    return found or next((reason for reason, holds in reasons.items() if holds), None)


def _own(trainer: Any, method: str) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(Trainer, method)


def _leave_alone(trainer: Any, reason: str, reporter: type) -> None:
    leave_alone(_NAME, reason)
    if not any(isinstance(callback, reporter) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(reporter)


class _Lender(TrainerCallback):  # type: ignore[misc]
    """Whatever the loader, rows can be lent once the Trainer has wrapped its model."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        stock_loop.follow(self._trainer.model_wrapped)


class _Takeover(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, reporter: type, changes: contextlib.ExitStack) -> None:
        """What it changes of the trainer is undone by `changes`."""
        self._trainer, self._reporter, self._changes = trainer, reporter, changes
        self._run = Run(_NAME, trainer.args.output_dir)
        self._accumulated: int = trainer.args.gradient_accumulation_steps
        self._get_loader, self._save = trainer.get_train_dataloader, trainer._save_checkpoint
        self._loader: Any = None
        self._stepper: Stepper | None = None
        self._resumed_ranks = self._epoch = self._position = 0
        self._batches: Iterator[Any] = iter(())
        self._begun = False
        trainer.add_callback(self)
        changes.callback(trainer.pop_callback, self)
        changes.callback(self._run.leave)
        self._replace(trainer, get_train_dataloader=self._get_train_dataloader)

    def checkpoint(self, named: Any) -> Any:
        """What the Trainer is to resume from."""
        folder = self._trainer.args.output_dir
        if named is True and Path(folder).is_dir():
            named = get_last_checkpoint(folder) or True
        if later := self._run.journal.choose(None if named is True else named):
            named = str(later)
            self._run.journal.announce()
            self._replace(self._trainer.args, restore_callback_states_from_checkpoint=True)
        if named and named is not True:
            self._run.take_up_from(Path(named))
            self._resumed_ranks = len([*Path(named).glob("rng_state*.pth")])
        return named

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, run, models = self._trainer, self._run, [self._trainer.model_wrapped]
        if reason := prepared_loaders.obstacle(run, models, self._loader):
            _leave_alone(trainer, reason, self._reporter)
            stock_loop.follow(trainer.model_wrapped)
            return
        loader, reading = prepared_loaders.reading_of(run, self._loader, self._accumulated)
        piece = args.per_device_train_batch_size
        piece //= run.peers.size if trainer.accelerator.split_batches else 1
        run.take_over(
            models, loader, reading, Sharing(converted=True, piece=piece, whole_pieces=True)
        )
        own = _own(trainer, "training_step") or _own(trainer, "compute_loss")
        self._stepper = Stepper(trainer, run, piece, has_own_step=own or trainer.compute_loss_func)
        self._replace(trainer, training_step=self._stepper.training_step)
        self._find_place(state.global_step)
        self._replace(
            trainer,
            get_batch_samples=self._get_batch_samples,
            _save_checkpoint=self._save_checkpoint,
            _load_best_model=self._ending_first(trainer._load_best_model),
        )
        if run.saved:  # The Trainer would load it too late, and draw the same numbers twice.
            self._replace(trainer, _load_rng_state=lambda _: None)
        optimiser = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        run.begin(state.global_step, [optimiser], self._write, self._alone())
        run.session.progress.total_steps = state.max_steps

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._run.running and self._stepper:
            self._stepper.end_step()
            self._run.loop.between_steps()
            self._run.loop.end_step()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._run.running:
            self._run.loop.end_pass()
            self._epoch, self._position, self._begun = self._epoch + 1, 0, False

    def on_train_end(self, *_: Any, **__: Any) -> None:
        state = self._trainer.state
        self._run.end(completed=state.global_step >= state.max_steps)

    def _replace(self, owner: object, **attributes: Any) -> None:
        self._changes.enter_context(replaced(owner, **attributes))

    def _get_train_dataloader(self) -> Any:
        run, self._loader = self._run, self._get_loader()
        accelerator = self._trainer.accelerator
        prepared_loaders.keep_global_batch(run, self._loader, accelerator, self._accumulated)
        if not run.saved and self._resumed_ranks not in (0, run.peers.size):
            run.say_resized(self._resumed_ranks, None)
        return self._loader

    def _find_place(self, step: int) -> None:
        batches, saved = length(self._loader), self._run.saved
        if batches:
            self._epoch, self._position = divmod(step, -(-batches // self._accumulated))
        elif saved:
            self._epoch, self._position = saved["place"]["epoch"], saved["place"]["position"]
        else:
            self._position = step
        if self._trainer.args.ignore_data_skip:
            self._position = 0

    def _get_batch_samples(self, _: object, passes: int, device: Any) -> tuple[list[Any], Any]:
        trainer = self._trainer
        if trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True  # It would train one step too many.
            return [], None
        if not self._begun:
            prepared_loaders.begin_epoch(self._loader, self._epoch)
            self._batches = self._run.batches(self._epoch, self._position)
            self._begun = True
        if (pieces := next(self._batches, None)) is None:
            return [], None
        if batches := length(self._loader):  # transformers 4 miscounts them after a resume.
            done = (self._run.loop.position - 1) * self._accumulated
            passes = min(self._accumulated, batches - done)
        assert self._stepper is not None
        return self._stepper.batch_samples(pieces, passes, device)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._save(*args, **kwargs)
        if self._run.running and not self._trainer.args.save_only_model:
            folder = self._folder()
            self._run.save_state_in(folder)
            self._run.note_saved(folder)

    def _write(self, own_folder: Path, stopping: bool) -> Path:
        """A script that looks for its last checkpoint should find the one at which it stopped."""
        trainer = self._trainer
        usual = stopping and self._run.journal.holds(Path(trainer.args.output_dir))
        parent = trainer.args.output_dir if usual else str(own_folder)
        limit = trainer.args.save_total_limit if usual else None
        with (
            replaced(trainer, _get_output_dir=lambda trial: parent),
            replaced(
                trainer.args, save_only_model=False, push_to_hub=False, save_total_limit=limit
            ),
            replaced(trainer.state, best_model_checkpoint=trainer.state.best_model_checkpoint),
        ):
            self._save_checkpoint(trainer.model_wrapped, None)
            return self._folder()

    def _alone(self) -> Alone:
        trainer = self._trainer
        counts = Attributes(trainer.state, "global_step", "epoch", "num_input_tokens_seen")
        state = {"counts": counts, "schedule": trainer.lr_scheduler}
        if scaler := trainer.accelerator.scaler:
            state["scaler"] = scaler

        def write(folder: Path) -> Path:
            with prepared_loaders.as_only_process(trainer.accelerator):
                path = self._write(folder, stopping=False)
            if not any(path.glob("*model*")):
                raise CheckpointError("the Trainer writes its weights only on rank 0")
            return path

        return Alone(state, write)

    def _folder(self) -> Path:
        trainer = self._trainer
        return Path(trainer._get_output_dir(trial=None), f"checkpoint-{trainer.state.global_step}")

    def _ending_first(self, load: Callable[[], None]) -> Callable[[], None]:
        """The last save must hold the weights that belong to the optimiser's state."""

        def end_and_load() -> None:
            self.on_train_end()
            load()

        return end_and_load
