"""Taking over one call of a Hugging Face Trainer's `train`.

The Trainer keeps its loop and its loader, but never reads that loader: where it collects a step's
batches, it gets this rank's share of them all.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from paceline.common.attributes import replaced
from paceline.compat import internals, libraries
from paceline.sampling.divider import Sharing
from paceline.sampling.source import length
from paceline.trainers import prepared_loaders
from paceline.trainers.rejoining import Rejoining
from paceline.trainers.run import STATE_FILE, Run, leave_alone
from paceline.trainers.trainer_saves import TrainerSaves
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
    # A search suggests other settings after a restart.
    searching = (args[0] if args else kwargs.get("trial")) is not None
    if reason := "it is in a search" if searching else _obstacle(trainer):
        _leave_alone(trainer, reason, reporter)
        trainer.add_callback(lender := _Lender(trainer))
        try:
            return stock(resume, *args, **kwargs)
        finally:
            trainer.pop_callback(lender)
    rejoining = Rejoining(lambda: trainer.model, TrainerSaves(trainer).likeness)

    def enter() -> Any:
        with contextlib.ExitStack() as changes:
            takeover = _Takeover(trainer, reporter, rejoining, changes)
            return takeover.output(stock(takeover.checkpoint(resume), *args, **kwargs))

    return rejoining.run(enter, lambda: None, functools.partial(_renumber, trainer))


def _renumber(trainer: Any) -> None:
    """The next `train` finds the present ranks, and nothing of a loop that was broken off."""
    accelerator, was_first = trainer.accelerator, trainer.args.process_index == 0
    for state in (trainer.args.distributed_state, accelerator.state):
        vars(state).update(process_index=dist.get_rank(), num_processes=dist.get_world_size())
    trainer.model_wrapped = accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    internals.forget_step_of_scaler(accelerator.scaler)
    vars(trainer).get("_eval_dataloaders", {}).clear()
    if noise := vars(trainer).pop("neftune_hook_handle", None):
        noise.remove()
    for callback in () if was_first else trainer.callback_handler.callbacks:
        if getattr(callback, "_initialized", False):  # A tracker opens its run only on rank 0.
            callback._initialized = False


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
    def __init__(
        self, trainer: Any, reporter: type, rejoining: Rejoining, changes: contextlib.ExitStack
    ) -> None:
        """What it changes of the trainer is undone by `changes`."""
        self._trainer, self._reporter, self._changes = trainer, reporter, changes
        self._run = Run(_NAME, "transformers", rejoining)
        if trainer.accelerator.distributed_type == DistributedType.NO:
            self._run.session.obstacles.add("the Trainer was set up for one process")
        self._saves = TrainerSaves(trainer)
        self._accumulated: int = trainer.args.gradient_accumulation_steps
        self._get_loader, self._save = trainer.get_train_dataloader, trainer._save_checkpoint
        self._loader: Any = None
        self._stepper: Stepper | None = None
        self._resumed_ranks = self._epoch = self._position = 0
        self._batches: Iterator[Any] = iter(())
        self._begun = False
        self._keeps_batches = not trainer.accelerator.split_batches
        trainer.add_callback(self)
        changes.callback(trainer.pop_callback, self)
        changes.callback(self._run.leave)
        self._replace(trainer, get_train_dataloader=self._get_train_dataloader)

    def checkpoint(self, named: Any) -> Any:
        """What the Trainer is to resume from."""
        trainer, run, folder = self._trainer, self._run, self._trainer.args.output_dir
        if named is True and Path(folder).is_dir():
            named = get_last_checkpoint(folder) or True
        start = None if named is True else named
        run.find(folder, self._saves.data(), self._saves.settings(), start)
        named = str(run.checkpoint) if run.checkpoint else named
        if named and named is not True:
            run.take_up_from(Path(named))
            self._resumed_ranks = len([*Path(named).glob("rng_state*.pth")])
        if run.checkpoint:
            run.resume()
            again = "eval_on_start", "ignore_data_skip", "restore_callback_states_from_checkpoint"
            self._replace(trainer.args, **dict.fromkeys(again, False))
        if run.checkpoint and not run.is_handed_on:
            # The script may have computed these from the number of processes.
            state = TrainerState.load_from_json(run.checkpoint / "trainer_state.json")
            self._keeps_batches &= state.train_batch_size == trainer.args.train_batch_size
            if trainer.args.max_steps > 0:
                self._replace(trainer.args, max_steps=state.max_steps)
        if run.has_finished:
            values = trainer.set_initial_training_values
            self._replace(
                trainer,
                set_initial_training_values=lambda *a, **k: (0, *values(*a, **k)[1:]),  # No epoch.
                log=lambda *_, **__: None,
            )
        return named

    def output(self, stock: Any) -> Any:
        """What `train` is to return."""
        if not self._run.has_finished:
            return stock
        self._run.restore_random()
        last = self._trainer.state.log_history[-1:]
        metrics = stock.metrics | {k: v for line in last for k, v in line.items() if k != "step"}
        return TrainOutput(stock.global_step, metrics["train_loss"], metrics)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, run, models = self._trainer, self._run, [self._trainer.model_wrapped]
        if run.checkpoint:
            self._saves.restore_callbacks()
        if run.has_finished:
            return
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
        assert run.same_loss is not None
        run.same_loss.keeps_batches = self._keeps_batches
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
        callbacks = [c for c in trainer.callback_handler.callbacks if type(c) is not self._reporter]
        trainer.callback_handler.callbacks = callbacks
        run.begin(state.global_step, self._saves)
        run.session.progress.total_steps = state.max_steps

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.running and self._stepper:
            self._stepper.end_step()
            if not (control.should_evaluate or control.should_save):
                self._note_whole_step()
            self._run.loop.end_step()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._run.running:
            self._run.loop.end_pass()
            self._epoch, self._position, self._begun = self._epoch + 1, 0, False

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._run.end()

    def _replace(self, owner: object, **attributes: Any) -> None:
        self._changes.enter_context(replaced(owner, **attributes))

    def _get_train_dataloader(self) -> Any:
        run, self._loader = self._run, self._get_loader()
        accelerator = self._trainer.accelerator
        prepared_loaders.keep_global_batch(run, self._loader, accelerator, self._accumulated)
        if not run.saved and self._resumed_ranks not in (0, run.peers.size):
            run.say_resized(self._resumed_ranks)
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
        trainer, run = self._trainer, self._run
        if not run.running:
            self._save(*args, **kwargs)
            return
        step = trainer.state.global_step
        folder = Path(trainer._get_output_dir(trial=None), f"checkpoint-{step}")
        run.note_writing(folder)
        self._save(*args, **kwargs)
        self._note_whole_step()
        if not trainer.args.save_only_model:
            state = run.state()
            if run.peers.rank == 0:
                torch.save(state, folder / STATE_FILE)
        run.note_saved()

    def _note_whole_step(self) -> None:
        """A resume runs nothing that was due after its step, such as the end of an epoch."""
        trainer = self._trainer
        ends_epoch = self._begun and trainer.state.epoch % 1 == 0
        if not (ends_epoch or trainer.control.should_training_stop):
            self._run.loop.between_steps()

    def _ending_first(self, load: Callable[[], None]) -> Callable[[], None]:
        """The last save must hold the weights that belong to the optimiser's state."""

        def end_and_load() -> None:
            self.on_train_end()
            load()

        return end_and_load
