"""Entering Lightning's `fit` again after a change of workers. Its launcher is what calls it."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from paceline.checkpoints import likeness
from paceline.checkpoints.record import Record
from paceline.compat import internals
from paceline.job import obstacles
from paceline.trainers.rejoining import Rejoining


class Relauncher:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stock"), name)

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        strategy, call = trainer.strategy, functools.partial(function, *args, **kwargs)
        stock = functools.partial(self._stock.launch, function, *args, trainer=trainer, **kwargs)
        if not strategy.cluster_environment.creates_processes_externally:
            return stock()
        # The stock launcher would only count the ranks, which may no longer be those of the script.
        has_changed = obstacles.is_newcomer() or "world_size" in vars(strategy.cluster_environment)
        if trainer.state.fn != "fit":
            return call() if has_changed else stock()
        module = strategy.lightning_module
        rejoining = Rejoining(lambda: module, lambda: likeness.of_run(module, Record(None)))
        # A module may have kept a part of an evaluation that was broken off.
        rejoining.is_in_step = lambda: bool(trainer.training)
        strategy.rejoining = rejoining
        try:
            return rejoining.run(
                lambda: call() if has_changed or rejoining.membership else stock(),
                functools.partial(_leave, trainer),
                functools.partial(_renumber, trainer),
            )
        finally:
            strategy.rejoining = None


def _leave(trainer: Any) -> None:
    trainer._teardown()
    old, steps = trainer.fit_loop, trainer.fit_loop.epoch_loop
    trainer.fit_loop = type(old)(trainer, min_epochs=old.min_epochs, max_epochs=old.max_epochs)
    trainer.fit_loop.epoch_loop = type(steps)(trainer, steps.min_steps, steps.max_steps)
    internals.forget_step_of_scaler(getattr(trainer.precision_plugin, "scaler", None))


def _renumber(trainer: Any) -> None:
    present = {"global_rank": dist.get_rank, "world_size": dist.get_world_size}
    vars(trainer.strategy.cluster_environment).update(present)
