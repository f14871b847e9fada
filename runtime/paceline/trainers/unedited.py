"""Finding the models and the trainers of an unedited script, as it imports and makes them."""

import functools
import sys
import weakref
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

from paceline.common.imports import after_import
from paceline.trainers.run import leave_alone, lone_process, outcomes
from paceline.trainers.stand_in import twin
from paceline.training import stock_loop


def watch_imports() -> None:
    after_import("accelerate", _accelerate)
    after_import("lightning.pytorch", _lightning)
    after_import("pytorch_lightning", _lightning)
    after_import("transformers.trainer", _trainer)
    _watch_ddp()
    _watch_fsdp()


def _watch_ddp() -> None:
    make = DistributedDataParallel.__init__

    @functools.wraps(make)
    def make_and_follow(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        make(model, *args, **kwargs)  # type: ignore[arg-type]
        _follow(model)

    DistributedDataParallel.__init__ = make_and_follow  # type: ignore[method-assign,assignment]


def _follow(model: nn.Module) -> None:
    outcomes.told += stock_loop.follow(model)


def _watch_fsdp() -> None:
    """Only its first call shows which unit is the outermost. All ranks make that call together."""
    fully_shard = fsdp.fully_shard
    waiting: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def on_first_call(root: nn.Module, _: object) -> None:
        for unit in root.modules():
            if unit in waiting:
                waiting.pop(unit).remove()
        _follow(root)

    @functools.wraps(fully_shard)
    def shard_and_watch(unit: Any, *args: Any, **kwargs: Any) -> Any:
        sharded = fully_shard(unit, *args, **kwargs)
        if isinstance(unit, nn.Module):
            waiting[unit] = unit.register_forward_pre_hook(on_first_call, prepend=True)
        return sharded

    fsdp.fully_shard = shard_and_watch  # type: ignore[assignment]


def _accelerate(module: Any) -> None:
    from paceline.accelerate import Accelerator

    module.Accelerator = Accelerator


def _trainer(module: Any) -> None:
    from paceline.huggingface import _taken_over

    if "accelerate" in sys.modules:  # The Trainer is taken over whole, and not by its accelerator.
        module.Accelerator = sys.modules["accelerate.accelerator"].Accelerator
    module.Trainer.train = _taken_over(module.Trainer.train)


def _lightning(module: Any) -> None:
    from paceline.lightning import PacelineCallback
    from paceline.trainers.strategy import Balancing, library_obstacle

    fit, members = module.Trainer.fit, {"_reporter": PacelineCallback}
    stocks = module.strategies.DDPStrategy, module.strategies.ModelParallelStrategy
    ours = {stock: type("PacelineStrategy", (Balancing, stock), members) for stock in stocks}

    @functools.wraps(fit)
    def with_paceline(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        own = trainer.strategy
        if isinstance(own, Balancing):
            pass
        elif unfit := library_obstacle(trainer):
            leave_alone("Lightning", unfit)
        elif type(own) not in ours:
            reason = f"its strategy is {type(own).__name__}, and not ddp"
            leave_alone("Lightning", lone_process(trainer.world_size) or reason)
        elif own.num_processes > 1 and not own.cluster_environment.creates_processes_externally:
            leave_alone("Lightning", "it starts its own processes. Start them with torchrun.")
        else:
            trainer._accelerator_connector.strategy = twin(own, ours[type(own)])
        return fit(trainer, *args, **kwargs)

    module.Trainer.fit = with_paceline
