"""Lightning's adapter: its checkpoints, and the state that its own resume loses."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from paceline.checkpoints.record import Settings
from paceline.common.attributes import replaced
from paceline.sampling import randomness
from paceline.trainers.adapter import RunState
from paceline.trainers.run import Run
from paceline.trainers.stand_in import Attributes

KEY = "paceline"

_Sums = dict[str, tuple[Tensor, Tensor]]


class LightningSaves:
    def __init__(self, trainer: Any, run: Run, save: Callable[[Any, Path], None]) -> None:
        """`save` is the stock strategy's."""
        self._trainer, self._run, self._save = trainer, run, save
        self._metrics: dict[str, Tensor] = {}
        self._sums: list[dict[str, Any]] = []
        """Each rank's, for the part of the epoch that came before the resume."""
        self._whole_sums: dict[tuple[int, int], _Sums] = {}
        """This rank's at the last update, by its step and epoch."""
        self.changes = contextlib.ExitStack()

    def settings(self) -> Settings:
        trainer = self._trainer
        given = {**getattr(trainer.datamodule, "hparams", {}), **trainer.lightning_module.hparams}
        given |= {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
        return {str(name): repr(v) for name, v in given.items() if type(v) in (int, float, bool)}

    def data(self) -> DataLoader[Any] | None:
        if self._trainer.reload_dataloaders_every_n_epochs:
            return None
        with randomness.kept(()):
            loader = self._trainer.fit_loop._data_source.dataloader()
        return loader if isinstance(loader, DataLoader) else None

    def stepped(self) -> Mapping[str, Any]:
        trainer = self._trainer
        items = {f"optimiser {n}": each for n, each in enumerate(trainer.optimizers)}
        items |= {f"schedule {n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)}
        return items | {"loops": trainer.fit_loop, "precision": trainer.precision_plugin}

    def best(self) -> list[str]:
        paths = (
            getattr(each, "best_model_path", "") for each in self._trainer.checkpoint_callbacks
        )
        return [path for path in paths if path and "://" not in path]

    def write(self, folder: Path, state: RunState, *, alone: bool) -> Path:
        trainer, strategy, path = self._trainer, self._trainer.strategy, folder / "last.ckpt"
        sums, place = self._running_sums(), state["place"]
        if alone:  # The batch in which the peer was lost has been logged, and will be again.
            sums = self._whole_sums.get((place["step"], place["epoch"]), {})
        own = {name: [t.cpu() for t in pair] for name, pair in sums.items()}
        state["notes"] |= {
            "sums": [own] if alone else self._run.peers.gather(own),
            "metrics": {n: v.cpu() for n, v in trainer.callback_metrics.items()},
            "attributes": [each.state_dict() for each in self._attributes()],
        }
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        # A plugin that writes in the background would return before the file is whole.
        plain = getattr(strategy.checkpoint_io, "checkpoint_io", strategy.checkpoint_io)
        with replaced(strategy, _checkpoint_io=plain):
            (plain.save_checkpoint if alone else self._save)(checkpoint | {KEY: state}, path)
        return path

    def take_up(self, checkpoint: dict[str, Any]) -> None:
        """Before Lightning restores a checkpoint of Paceline's."""
        trainer, run, notes = self._trainer, self._run, checkpoint[KEY]["notes"]
        self._sums, self._metrics = notes.get("sums", []), notes.get("metrics", {})
        if notes:  # Version 1 also resumed from Lightning's own, taken at other moments.
            loop = trainer.fit_loop.epoch_loop
            self._replace(loop, on_run_start=functools.partial(self._go_on, loop.on_run_start))
        if run.is_handed_on:
            return
        for each, state in zip(self._attributes(), notes.get("attributes", ()), strict=False):
            each.load_state_dict(state)
        for callback in trainer.checkpoint_callbacks:
            # A logger's folder is new in each process, and the best would be forgotten with it.
            if folder := checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("dirpath"):
                callback.dirpath = folder

    def overwrite(self, stale: set[Path]) -> None:
        """Files from after the checkpoint are written again, and not beside it as `-v1`."""

        def exists(stock: Callable[..., bool], path: str, trainer: Any) -> bool:
            return stock(path, trainer) and Path(path).resolve() not in stale

        for callback in self._trainer.checkpoint_callbacks if stale else ():
            if hasattr(callback, "file_exists"):
                self._replace(callback, file_exists=functools.partial(exists, callback.file_exists))

    def end_restart(self) -> None:
        """While it counts as restarting, Lightning leaves out a plateau's step, or adds one."""
        metrics, self._metrics = self._metrics, {}
        self._trainer.callback_metrics.update(metrics)
        fit = self._trainer.fit_loop
        for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
            loop._restarting = False  # With max_steps, the public setter makes it true.

    def restore_sums(self) -> None:
        """After a training step, since a metric exists only once it has been logged."""
        peers, ranks = self._run.peers, self._sums
        results = self._trainer.fit_loop.epoch_loop._results
        ranks = [ranks[peers.rank]] if len(ranks) == peers.size else ranks
        for name in [name for name in (ranks[0] if ranks else ()) if name in results]:
            pairs = [each.pop(name) for each in ranks if name in each]
            value, count = (torch.stack(part).double().mean(0) for part in zip(*pairs, strict=True))
            metric = results[name]
            value = value.to(metric.value)
            if metric.meta.is_mean_reduction:
                metric.cumulated_batch_size = metric.cumulated_batch_size + float(count)
            if metric.meta.is_max_reduction or metric.meta.is_min_reduction:
                metric.value = metric.meta.reduce_fx(metric.value, value)
            else:
                metric.value = metric.value + value

    def note_sums(self) -> None:
        """After a batch. Lightning replaces these tensors, so they need no copy."""
        if not (loop := self._run.loop).current_step.is_accumulating:
            self._whole_sums = {(loop.step, loop.epoch): self._running_sums()}

    def _running_sums(self) -> _Sums:
        return {
            name: (metric.value.detach(), getattr(metric, "cumulated_batch_size", torch.zeros(())))
            for name, metric in self._trainer.fit_loop.epoch_loop._results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }

    def _attributes(self) -> list[Attributes]:
        saved = "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation"
        return [
            Attributes(self._trainer, "accumulate_grad_batches", "should_stop"),
            Attributes(self._trainer.fit_loop.epoch_loop, "max_steps"),
            *(Attributes(callback, *saved) for callback in self._trainer.checkpoint_callbacks),
        ]

    def _go_on(self, start: Callable[..., None], *args: Any) -> None:
        start(*args)
        self.end_restart()

    def _replace(self, owner: object, **attributes: Any) -> None:
        self.changes.enter_context(replaced(owner, **attributes))
