"""Taking over a loop that a script runs itself, on what Accelerate has prepared.

Nothing says which loader is the one for training, so that is seen when it is looped over. Only a
script that takes its epochs from `epochs` can be told where to resume, so no other is saved.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.accelerator import Accelerator
from accelerate.utils import send_to_device
from torch import nn
from torch.optim import Optimizer

from paceline.checkpoints.record import settings_of
from paceline.common import shutdown
from paceline.common.attributes import replaced
from paceline.compat import fsdp2
from paceline.gradients import ddp
from paceline.job.updates import Updates
from paceline.reporting import verdict
from paceline.sampling.divider import Sharing
from paceline.sampling.source import length
from paceline.trainers import prepared_loaders
from paceline.trainers.adapter import RunState
from paceline.trainers.run import STATE_FILE, Run, leave_alone
from paceline.trainers.stand_in import Attributes, iterating_as

NAME = "Accelerate"


class ScriptLoop:
    """Accelerate's adapter. Constructing it is collective."""

    def __init__(
        self,
        accelerator: Any,
        models: list[nn.Module],
        rules: Sharing,
        data: Any,
        optimisers: Iterable[Optimizer],
    ) -> None:
        """The accelerator adds to `models` as it prepares them. `data` is the first loader."""
        self._accelerator, self._models, self._rules = accelerator, models, rules
        self.run = run = Run(NAME, "accelerate")
        self._settings = settings_of(optimisers)
        run.find(accelerator.project_dir, data, self._settings)
        self._processes = run.peers.size
        """That the run began with."""
        if run.checkpoint:
            run.take_up_from(run.checkpoint)
        self.last_epoch: int | None = None
        """From the first call of `epochs`."""
        self.in_epochs = False
        self._loaders: list[Any] = []
        self._training: Any = None
        """The loader that is taken over. Until it has trained, another may take its place."""
        self._iteration = 0
        """By which the loader is shuffled in this pass."""
        self._left_alone = False
        self._epoch = self._position = 0
        shutdown.at_exit(run.leave)

    def epochs(self, count: int) -> Iterator[int]:
        run, is_first = self.run, self.last_epoch is None
        self.last_epoch, self.in_epochs = count, True
        try:
            if is_first and run.folder and not self._settings:
                run.folder.confirm(settings_of(self._optimisers()))
            if is_first:
                run.remove_stale_files()  # Accelerate refuses to write a numbered state again.
            if is_first and run.checkpoint:
                self._resume()
            while self._epoch < count:
                yield (epoch := self._epoch)
                self._epoch, self._position = epoch + 1, 0
            if run.running:
                run.loop.next_epoch()
                self._iteration = self._training.iteration
                run.end()
            run.restore_random()
        finally:
            self.in_epochs = False
            run.leave()

    def stepped(self) -> Mapping[str, Any]:
        accelerator = self._accelerator
        own = [*self._optimisers(), *accelerator._schedulers, *accelerator._custom_objects]
        items = {f"{type(item).__name__} {n}": item for n, item in enumerate(own)}
        items |= {"accelerator": Attributes(accelerator, "step"), "scaler": accelerator.scaler}
        return {name: item for name, item in items.items() if item is not None}

    def best(self) -> list[str]:
        return []

    def write(self, folder: Path, state: RunState, *, alone: bool) -> Path:
        accelerator, path = self._accelerator, folder / "state"
        project = accelerator.project_configuration
        state["notes"] |= {
            "loader": self._loaders.index(self._training),
            "iteration": self._iteration,
            "saves": project.iteration,
            "processes": self._processes,
            "accumulated": accelerator.gradient_accumulation_steps,
        }
        with (
            prepared_loaders.as_only_process(accelerator) if alone else contextlib.nullcontext(),
            replaced(project, automatic_checkpoint_naming=False, iteration=project.iteration),
        ):
            Accelerator.save_state(accelerator, str(path))
        if alone or self.run.peers.rank == 0:
            torch.save(state, path / STATE_FILE)
        return path

    def wrap(self, loader: Any) -> Any:
        saved = self.run.saved
        if saved and saved["notes"]["loader"] == len(self._loaders):
            self._keep_global_batch(loader)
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
        self._left_alone = True
        self.run.leave()

    def retire(self) -> None:
        """Its loaders are stock ones from now on."""
        self._left_alone = True

    def _resume(self) -> None:
        run, saved = self.run, self.run.saved
        assert saved is not None
        run.resume()
        Accelerator.load_state(self._accelerator, str(run.checkpoint))
        notes = saved["notes"]
        self._accelerator.project_configuration.iteration = notes["saves"]
        self._loaders[notes["loader"]].iteration = notes["iteration"]
        self._epoch, self._position = saved["place"]["epoch"], run.saved_position()
        self._processes, accelerator = notes.get("processes", saved["ranks"]), self._accelerator
        if run.ranks != run.peers.size and "accumulated" in notes:
            accelerator.gradient_accumulation_steps = notes["accumulated"]
        if self._processes != run.peers.size and not accelerator.split_batches:
            for wrapper in accelerator._schedulers:
                wrapper.split_batches = True
                wrapper.step = functools.partial(_step_for_ranks, wrapper, self._processes)

    def _iterate(self, loader: Any, stock: Any, skip: int) -> Iterator[Any]:
        # A model from a hub starts in evaluation mode, and some scripts leave it so.
        first = loader is self._loaders[0]
        trains = torch.is_grad_enabled() and any(m.training or first for m in self._trained())
        if trains and self._take_over(loader):
            yield from self._pass(loader, stock, self._position or skip)
            return
        for batch in stock:
            if trains and self.run.parts and self.run.loop.in_step:
                self.run.parts.rebalancing.disable("the script trains on several loaders at once")
            yield batch

    def _keep_global_batch(self, loader: Any) -> None:
        prepared_loaders.keep_global_batch(
            self.run, loader, self._accelerator, is_declared=self._rules.is_declared
        )

    def _trained(self) -> list[nn.Module]:
        models = [m for m in self._models if any(p.requires_grad for p in m.parameters())]
        alone = self.run.peers.size == 1
        return [model for model in models if alone or ddp.within(model) or fsdp2.shards(model)]

    def _take_over(self, loader: Any) -> bool:
        run = self.run
        if self._left_alone or loader is self._training:
            return not self._left_alone
        if self.last_epoch is None:
            run.saved = run.checkpoint = None
        busy = run.parts and (run.loop.in_step or run.loop.step)
        if busy or (run.saved and loader is not self._loaders[run.saved["notes"]["loader"]]):
            return False
        if reason := prepared_loaders.obstacle(run, self._trained(), loader):
            self.leave_alone(reason)
            return False
        if run.ranks == run.peers.size and not run.saved:
            self._keep_global_batch(loader)
        run.take_over(self._trained(), *prepared_loaders.reading_of(run, loader), self._rules)
        self._training = loader
        return True

    def _pass(self, loader: Any, stock: Any, skip: int) -> Iterator[Any]:
        run = self.run
        if not run.running:
            step = run.saved["place"]["step"] if run.saved else run.loop.step
            run.begin(step, self if self._can_save() else None)
        if self.in_epochs and self.last_epoch and (batches := length(loader)):
            left = (self.last_epoch - self._epoch) * batches - skip
            run.session.progress.total_steps = run.loop.step + left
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
            if updates.count != before and self.in_epochs:
                self._position = 0
            elif updates.count != before:
                self._epoch, self._position = self._epoch + 1, 0

    def _handing_out(self, loader: Any, batches: Any) -> Iterator[Any]:
        device = getattr(loader, "device", self._accelerator.device)
        loader.begin()
        try:
            for batch in batches:
                loader.end_of_dataloader = self.run.loop.is_at_last_batch()
                # Resumed after its last batch, an epoch would leave the script with no loss.
                self.run.loop.epoch_trained |= loader.end_of_dataloader
                yield (
                    batch if device is None else send_to_device(batch, device, loader._non_blocking)
                )
        finally:
            batches.close()
            loader.end()

    def _optimisers(self) -> list[Optimizer]:
        return [wrapper.optimizer for wrapper in self._accelerator._optimizers]

    def _can_save(self) -> bool:
        accelerator, optimisers = self._accelerator, self._optimisers()
        scheduled = sum("initial_lr" in optimiser.param_groups[0] for optimiser in optimisers)
        known = [*accelerator._schedulers, *accelerator._custom_objects]
        if not self.in_epochs:
            reason = "the script does not loop over accelerator.epochs(count)"
        elif not optimisers or len(known) < scheduled:
            reason = "an optimiser or its schedule was not given to accelerator.prepare"
        elif not self.run.folder:
            reason = "it has no checkpoint folder"
        else:
            return True
        verdict.will_not_resume(self.run.session.progress, reason)
        return False


def _step_for_ranks(wrapper: Any, ranks: int, *args: Any, **kwargs: Any) -> None:
    """Accelerate steps a schedule once for each process. A resized run keeps its first count."""
    schedule = wrapper.scheduler
    for _ in range(
        ranks if wrapper.step_with_optimizer and wrapper.gradient_state.sync_gradients else 1
    ):
        count = getattr(schedule, "_step_count", 0)  # Accelerate's own check, for OneCycleLR.
        if count <= getattr(schedule, "total_steps", count):
            type(wrapper).step(wrapper, *args, **kwargs)
