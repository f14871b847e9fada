"""What `PacelineStrategy` adds to Lightning's own strategy, under either of Lightning's names."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.data import DataLoader

from paceline.checkpoints.record import settings_of
from paceline.compat import libraries
from paceline.job import obstacles
from paceline.job import session as sessions
from paceline.reporting.process import report
from paceline.sampling import resizing
from paceline.sampling.divider import Sharing, Weight
from paceline.sampling.reading import Reading
from paceline.sampling.source import draw_seed
from paceline.trainers.lightning_saves import KEY, LightningSaves
from paceline.trainers.rejoining import Rejoining
from paceline.trainers.relauncher import Relauncher
from paceline.trainers.run import Run, leave_alone
from paceline.trainers.stand_in import iterating_as

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_NAME = "Lightning"
_NEEDS = """_accelerator_connector _checkpoint_connector._restore_modules_and_callbacks
    fit_loop._combined_loader fit_loop._data_fetcher fit_loop._data_source
    fit_loop._restarting fit_loop.epoch_loop._results strategy._checkpoint_io _teardown"""


class Balancing(_Base):  # type: ignore[misc]
    """It needs no `__init__`, so that it can be added to a strategy that is already made."""

    _weight: Weight | None = None
    _balance = True
    _reporter: type
    """The callback that tells of a run that is left alone."""
    rejoining: Rejoining | None = None
    _run: Run | None = None
    _saves: LightningSaves
    _pass: Generator[Any, None, None] | None = None
    _left_alone = False

    @property
    def launcher(self) -> Any:
        stock = super().launcher
        return Relauncher(stock) if stock and obstacles.are_sought() else stock

    @property
    def distributed_sampler_kwargs(self) -> Any:
        kwargs, session = super().distributed_sampler_kwargs, sessions.opened()
        has_regrouped = session and session.peers.generation
        return kwargs | {"num_replicas": self.world_size} if has_regrouped else kwargs

    def connect(self, model: Any) -> None:
        super().connect(model)
        self._run, self._pass, self._left_alone = None, None, False
        if model.trainer.state.fn != "fit":
            return
        if reason := library_obstacle(model.trainer):
            self._leave_alone(reason)
            return
        connector = model.trainer._checkpoint_connector
        stock = functools.partial(type(connector)._restore_modules_and_callbacks, connector)
        connector._restore_modules_and_callbacks = functools.partial(self._restore, stock)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if run := self._run:
            run.take_up(checkpoint.get(KEY))
            if run.checkpoint:
                run.resume()
                self._saves.take_up(checkpoint)
        return checkpoint

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        if self._run and self._run.folder:
            self._run.folder.confirm(settings_of(self.optimizers))

    def process_dataloader(self, dataloader: Any) -> Any:
        run, loader = self._run, super().process_dataloader(dataloader)
        if run is None or self._left_alone or not self._trainer.training:
            return loader
        if reason := self._obstacle() or run.obstacle([self.model], loader):
            self._leave_alone(reason)
            return loader
        can_resize = resizing.has_plain_distributed_sampler(loader)
        batch = getattr(loader.batch_sampler, "batch_size", None)
        run.keep_global_batch(batch, can_resize=can_resize, is_declared=bool(self._weight))
        if can_resize and run.ranks != self.world_size:
            joined = resizing.of_distributed_sampler(loader.batch_sampler, run.ranks)
            loader = resizing.with_batch_sampler(loader, joined)
        return iterating_as(loader, functools.partial(self._iterate, run, loader))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        if self._run and self._run.running:
            report(loss=output.get("loss") if isinstance(output, Mapping) else output)
            self._saves.restore_sums()
        return output

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(*args, **kwargs)
        self._end_step()
        return output

    def on_validation_start(self) -> None:
        self._end_step()
        super().on_validation_start()

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """What a training step logs is a mean over its rank's share."""
        parts = self._run and self._run.parts
        averages = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        logged = isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.ndim
        if parts and parts.current.is_active and averages and logged:
            tensor = tensor * (parts.current.weight() * self.world_size)
        return super().reduce(tensor, group, reduce_op)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        run = self._run
        if not (run and run.running and self._trainer.state.status == "running"):
            super().save_checkpoint(checkpoint, filepath, *args, **kwargs)
            return
        if "optimizer_states" in checkpoint and not run.loop.in_step:
            checkpoint = checkpoint | {KEY: run.state()}
        run.note_writing(Path(filepath))
        super().save_checkpoint(checkpoint, filepath, *args, **kwargs)
        run.note_saved()

    def on_train_end(self) -> None:
        if self._run:
            self._run.end()
        super().on_train_end()

    def teardown(self) -> None:
        if self._run:
            self._run.leave()
            self._saves.changes.close()
            if self._run.has_finished:
                self._saves.end_restart()
                self._trainer.fit_loop.on_iteration_done()
                self._run.restore_random()
            if self._run.parts:  # Lightning would ask DDP's reducer for advice.
                self.model = self.lightning_module
            vars(self._trainer._checkpoint_connector).pop("_restore_modules_and_callbacks", None)
        self._run = None
        super().teardown()

    @property
    def _trainer(self) -> Any:
        return self.lightning_module.trainer

    def _restore(
        self, stock: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Lightning calls this once the ranks have met, with the checkpoint given to `fit`."""
        root = self._trainer.default_root_dir
        run = Run(_NAME, "lightning", self.rejoining)
        self._saves = saves = LightningSaves(self._trainer, run, super().save_checkpoint)
        run.find("." if "://" in root else root, saves.data(), saves.settings(), path)
        self._run = run
        stock(run.checkpoint or path, *args, **kwargs)
        saves.overwrite(run.stale_files())

    def _obstacle(self) -> str | None:
        module = self.lightning_module
        reasons = {
            "the module steps its optimisers itself": not module.automatic_optimization,
            "training_step draws its own batches": (
                "dataloader_iter" in inspect.signature(module.training_step).parameters
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _leave_alone(self, reason: str) -> None:
        self._left_alone = True
        leave_alone(_NAME, reason, [self.model] if self._run and self._balance else [])
        if self._run:
            self._run.leave()
        callbacks = self._trainer.callbacks
        if not any(isinstance(callback, self._reporter) for callback in callbacks):
            callbacks.append(self._reporter())

    def _iterate(self, run: Run, loader: DataLoader[Any]) -> Iterator[Any]:
        """Only now does Lightning show whether this is its only loader."""
        fit = self._trainer.fit_loop
        if len(fit._combined_loader.flattened) > 1 and not self._left_alone:
            self._leave_alone("it trains on several loaders")
        if self._left_alone:
            return iter(loader)
        if run.parts is None or run.loop.loader is not loader:
            resized = isinstance(loader.batch_sampler, resizing.EarlierRanks)
            rules = Sharing(self._weight, self._balance, converted=True)
            run.take_over([self.model], loader, Reading(per_rank=not resized), rules)
            callbacks = self._trainer.callbacks
            callbacks[:] = [each for each in callbacks if not isinstance(each, self._reporter)]
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
        # It would draw a batch ahead from a stream, to learn which is the last.
        fit._data_fetcher.prefetch_batches = 0
        if self._pass and inspect.getgeneratorstate(self._pass) == inspect.GEN_CREATED:
            draw_seed(loader.generator)  # Lightning has dropped a pass, which would have drawn one.
        self._pass = self._batches(run)
        return self._pass

    def _batches(self, run: Run) -> Generator[Any, None, None]:
        trainer = self._trainer
        fetcher, progress = (
            trainer.fit_loop._data_fetcher,
            trainer.fit_loop.epoch_loop.batch_progress,
        )
        if not run.running:
            run.begin(progress.total.ready, self._saves)
            report(total_steps=_total_batches(trainer))
        run.loop.between_steps()
        for batch in run.batches(trainer.current_epoch, progress.current.ready):
            if fetcher.length is None:
                fetcher.done = run.loop.is_at_last_batch()
            yield batch
            self._saves.note_sums()

    def _end_step(self) -> None:
        if self._run and self._run.running:
            self._run.loop.end_step()
            if self._trainer.is_last_batch:
                self._run.loop.end_pass()


def library_obstacle(trainer: Any) -> str | None:
    return libraries.obstacle(type(trainer.state).__module__.partition(".")[0], trainer, _NEEDS)


def _total_batches(trainer: Any) -> int | None:
    each, limits = trainer.num_training_batches, []
    accumulated = trainer.accumulate_grad_batches
    if trainer.max_epochs not in (None, -1) and each < math.inf:
        limits.append(trainer.max_epochs * each)
    if trainer.max_steps >= 0 and each < math.inf:
        epochs, steps = divmod(trainer.max_steps, math.ceil(each / accumulated))
        limits.append(epochs * each + steps * accumulated)
    elif trainer.max_steps >= 0:
        limits.append(trainer.max_steps * accumulated)
    return min(limits, default=None)
