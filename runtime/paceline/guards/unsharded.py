"""Refusing to train, beside a sharded model, a parameter whose gradient nobody exchanges."""

from torch import nn
from torch.optim import Optimizer

from paceline.compat import shards
from paceline.gradients.replica import exchanged_in
from paceline.job.seams import DrawnBatch, StepParticipant
from paceline.job.session import Session


class UnshardedGuard(StepParticipant):
    def __init__(self, session: Session, batch: DrawnBatch) -> None:
        self._session, self._batch = session, batch

    def before_update(self, optimiser: Optimizer) -> None:
        if not self._batch.is_active:
            return
        stepped = (p for group in optimiser.param_groups for p in group["params"])
        plain = [p for p in stepped if not shards.is_divided(p) and p.grad is not None]
        exchanged = exchanged_in(self._session) if plain else ()
        for parameter in plain:
            if isinstance(parameter, nn.Parameter) and parameter not in exchanged:
                raise RuntimeError(
                    f"{type(optimiser).__name__} is about to step a parameter of shape "
                    f"{[*parameter.shape]} that is not sharded, and whose gradient is this rank's "
                    "alone. Make the optimiser after fully_shard, and pass prepare every model "
                    "that trains, in a list."
                )
