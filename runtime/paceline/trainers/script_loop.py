"""Taking over a loop that a script runs itself, on what Accelerate has prepared.

Nothing says which loader is the one for training, so that is seen when it is looped over. Nor can
the script be told where to resume, so its finished epochs are passed over as it comes to them.
"""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.accelerator import Accelerator
from accelerate.utils import send_to_device
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline.checkpoints.format import CheckpointError
from paceline.common.attributes import replaced
from paceline.compat import fsdp2
from paceline.gradients import ddp
from paceline.job.updates import Updates
from paceline.reporting import process
from paceline.sampling.divider import Sharing
from paceline.trainers import prepared_loaders
from paceline.trainers.run import Alone, Run, leave_alone
from paceline.trainers.stand_in import Attributes, iterating_as
from paceline_core.contract import env

NAME = "Accelerate"


class ScriptLoop:
    """The driver of an Accelerate script's own loop. Constructing it is collective."""

    def __init__(self, accelerator: Any, models: list[nn.Module], rules: Sharing) -> None:
        """The accelerator adds to `models` as it prepares them."""
        self._accelerator, self._models, self._rules = accelerator, models, rules
        self.run = run = Run(NAME, accelerator.project_dir)
        self._has_folder = bool(accelerator.project_dir or os.environ.get(env.CHECKPOINT_DIR))
        self._checkpoint = run.journal.choose(None) if self._has_folder else None
        """Until the script's loop has come to its place."""
        if self._checkpoint:
            run.take_up_from(self._checkpoint)
        self.loaded_by_script: Path | None = None
        self.passing_over = False
        self._loaders: list[Any] = []
        self._training: Any = None
        """The loader that is taken over. Until it has trained, another may take its place."""
        self._iteration = 0
        """By which the loader is shuffled in this pass."""
        self._left_alone = False
        self._epoch = self._position = 0
        atexit.register(self.end)

    def wrap(self, loader: Any) -> Any:
        saved = self.run.saved
        if saved and saved["notes"]["loader"] == len(self._loaders):
            prepared_loaders.keep_global_batch(self.run, loader, self._accelerator)
        self._loaders.append(loader)
        return iterating_as(loader, functools.partial(self._iterate, loader, loader, 0))

    def wrap_rest(self, wrapped: Any, rest: Any, skip: int) -> Any:
        """`rest` is a loader of Accelerate's that leaves out the first batches of `wrapped`."""
        for loader in self._loaders:
            if vars(loader) is vars(wrapped):
                return iterating_as(rest, functools.partial(self._iterate, loader, rest, skip))
        return rest

    def leave_alone(self, reason: str) -> None:
        if not self._left_alone:
            leave_alone(NAME, reason, [] if self.run.parts else self._trained())
        self._left_alone, self._checkpoint = True, None
        self.run.leave()

    def end(self) -> None:
        """The script has ended its training, or its process is ending."""
        atexit.unregister(self.end)
        self.run.leave()
        if self.passing_over:
            process.fail_at_exit(CheckpointError(f"never came to the place of {self._checkpoint}"))
        elif not (process.current().interrupted or hasattr(sys, "last_value")):
            self.run.journal.finish()

    def _iterate(self, loader: Any, stock: Any, skip: int) -> Iterator[Any]:
        # A model from a hub starts in evaluation mode, and some scripts leave it so.
        first = loader is self._loaders[0]
        trains = torch.is_grad_enabled() and any(m.training or first for m in self._trained())
        if trains and self._take_over(loader):
            if self._checkpoint:
                yield from self._go_to_place(loader)
            if not self.passing_over:
                yield from self._pass(loader, stock, self._position or skip)
            return
        for batch in stock:
            if trains and self.run.parts and self.run.loop.in_step:
                self.run.parts.rebalancing.disable("the script trains on several loaders at once")
            yield batch

    def _trained(self) -> list[nn.Module]:
        models = [m for m in self._models if any(p.requires_grad for p in m.parameters())]
        alone = self.run.peers.size == 1
        return [model for model in models if alone or ddp.within(model) or fsdp2.shards(model)]

    def _take_over(self, loader: Any) -> bool:
        run = self.run
        if self._left_alone or loader is self._training:
            return not self._left_alone
        if run.parts is None:
            self._settle_start()
        busy = run.parts and (run.loop.in_step or self._epoch)
        if busy or (run.saved and loader is not self._loaders[run.saved["notes"]["loader"]]):
            return False
        if reason := prepared_loaders.obstacle(run, self._trained(), loader):
            self.leave_alone(reason)
            return False
        if run.ranks == run.peers.size and not run.saved:
            prepared_loaders.keep_global_batch(run, loader, self._accelerator)
        run.take_over(self._trained(), *prepared_loaders.reading_of(run, loader), self._rules)
        self._training = loader
        return True

    def _settle_start(self) -> None:
        """Epochs are counted from where the script starts, so a save suits only the same start."""
        own = self.loaded_by_script
        changed = own and max(file.stat().st_mtime_ns for file in own.iterdir())
        start = self.run.peers.from_first(f"{own.resolve()} at {changed}" if own else None)
        if not self.run.journal.began_from(start):
            self._checkpoint = self.run.saved = None

    def _pass(self, loader: Any, stock: Any, skip: int) -> Iterator[Any]:
        run = self.run
        if not run.running:
            step = run.saved["place"]["step"] if run.saved else 0
            write = self._write if self._can_save() else None
            run.begin(step, self._optimisers(), write, self._alone())
        self._iteration = stock.iteration
        updates = run.session.part(Updates)
        before, own = updates.count, {"iteration": loader.iteration}
        with contextlib.nullcontext() if stock is loader else replaced(loader, **own):
            prepared_loaders.begin_epoch(loader, stock.iteration)
        try:
            yield from self._handing_out(loader, run.batches(self._epoch, skip))
            stock.iteration += 1
        finally:
            # A look at a batch is no epoch, and nor is an evaluation that came first.
            if updates.count != before:
                self._epoch, self._position = self._epoch + 1, 0

    def _handing_out(self, loader: Any, batches: Any) -> Iterator[Any]:
        device = getattr(loader, "device", self._accelerator.device)
        loader.begin()
        try:
            for batch in batches:
                loader.end_of_dataloader = self.passing_over or self.run.loop.is_at_last_batch()
                yield (
                    batch if device is None else send_to_device(batch, device, loader._non_blocking)
                )
                if self.passing_over:
                    self.run.loop.end_pass()
                    return
        finally:
            batches.close()
            loader.end()

    def _go_to_place(self, loader: Any) -> Iterator[Any]:
        """A finished epoch has one batch, since scripts use its results, and no update."""
        run, saved = self.run, self.run.saved
        assert saved is not None
        arrived = self._epoch == saved["place"]["epoch"]
        if not self.passing_over:
            run.journal.announce(
                "Finished epochs are passed over with one batch and no update. A count that the "
                "script keeps is restored only if it is given to register_for_checkpointing."
            )
        if arrived or not self.passing_over:
            Accelerator.load_state(self._accelerator, str(self._checkpoint))
        self.passing_over = not arrived
        if arrived:
            self._accelerator.project_configuration.iteration = saved["notes"]["saves"]
            loader.iteration, self._position = saved["notes"]["iteration"], run.saved_position()
            self._checkpoint = None
            self._drop_gradients()
            return
        with register_optimizer_step_pre_hook(self._drop_gradients):
            yield from self._handing_out(loader, run.loop.batches())
        self._epoch += 1

    def _drop_gradients(self, *_: object) -> None:
        for optimiser in self._optimisers():
            optimiser.zero_grad(set_to_none=True)

    def _optimisers(self) -> list[Optimizer]:
        return [wrapper.optimizer for wrapper in self._accelerator._optimizers]

    def _can_save(self) -> bool:
        accelerator, optimisers = self._accelerator, self._optimisers()
        scheduled = sum("initial_lr" in optimiser.param_groups[0] for optimiser in optimisers)
        known = [*accelerator._schedulers, *accelerator._custom_objects]
        whole = optimisers and len(known) >= scheduled
        if self._has_folder and not whole:
            self.run.say(
                "an optimiser or its schedule was not given to accelerator.prepare, so a "
                "checkpoint would lack it. Paceline saves none, not even on SIGTERM."
            )
        return self._has_folder and bool(whole)

    def _alone(self) -> Alone:
        accelerator = self._accelerator
        others = [*accelerator._schedulers, *accelerator._custom_objects, accelerator.scaler]
        state = {
            f"{type(item).__name__} {n}": item for n, item in enumerate(others) if item is not None
        }
        state |= {
            "accelerator": Attributes(accelerator, "step"),
            "pass": Attributes(self, "_iteration"),
        }

        def write(folder: Path) -> Path:
            with prepared_loaders.as_only_process(accelerator):
                return self._write(folder, stopping=False)

        return Alone(state, write)

    def _write(self, folder: Path, stopping: bool) -> Path:
        path, project = folder / self.run.name_of_save(), self._accelerator.project_configuration
        notes = {
            "loader": self._loaders.index(self._training),
            "iteration": self._iteration,
            "saves": project.iteration,
        }
        with replaced(project, automatic_checkpoint_naming=False, iteration=project.iteration):
            Accelerator.save_state(self._accelerator, str(path))
        self.run.save_state_in(path, notes)
        return path
