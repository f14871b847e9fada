"""Looks at each optimiser's gradients just before it steps.

Usually a backward pass has just exchanged them all, which two counters show. Only otherwise do the
ranks compare them.
"""

import weakref
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.common.log import logger
from paceline.gradients import checksums
from paceline.gradients.replica import Replica, exchanged_in
from paceline.guards.drift import DriftCheck
from paceline.guards.rebalancing import Rebalancing
from paceline.job.seams import DrawnBatch, StepParticipant
from paceline.job.session import Session

# The ranks have just ended a backward pass together, so those that are coming come at once.
_SECONDS_TO_MEET = 20.0
_MOVE_IT = "Make it, or its module, an attribute of the model."


@dataclass
class _Known:
    """What one optimiser holds."""

    layout: tuple[int, ...] = ()
    own: dict[str, Tensor] = field(default_factory=dict)
    unmanaged: dict[str, Tensor] = field(default_factory=dict)
    """Parameters that no prepared model exchanges, and that nothing has been decided about."""
    decided: set[Tensor] = field(default_factory=set)
    never_had_gradient: set[Tensor] = field(default_factory=set)
    """Unmanaged parameters that have had no gradient on any rank."""
    exchanges: int = 0
    """The model's count when this optimiser last stepped."""


class UpdateGuard(StepParticipant):
    def __init__(
        self,
        session: Session,
        replica: Replica,
        batch: DrawnBatch,
        drift: DriftCheck,
        rebalancing: Rebalancing | None,
    ) -> None:
        """Only a converted script has `rebalancing`."""
        self._session, self._replica, self._batch, self._drift = session, replica, batch, drift
        self._peers, self._rebalancing = session.peers, rebalancing
        self._optimisers: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()
        self._step = 0

    def after_step(self, step: int) -> None:
        self._step = step

    def after_regroup(self) -> None:
        self._step = 0
        self._optimisers.clear()

    def before_update(self, optimiser: Optimizer) -> None:
        replica, is_active = self._replica, self._batch.is_active
        if not (replica.active and (is_active or replica.holds_unexchanged)):
            return
        known = self._known(optimiser)
        if known.own and (replica.holds_unexchanged or known.exchanges == replica.exchanges):
            self._check_own(known.own)
        known.exchanges = replica.exchanges
        if is_active and (unmanaged := self._in_training(known)):
            self._settle(known, unmanaged)

    def _known(self, optimiser: Optimizer) -> _Known:
        known = self._optimisers.setdefault(optimiser, _Known())
        groups = [group["params"] for group in optimiser.param_groups]
        if known.layout != (layout := (self._replica.generation, *map(len, groups))):
            names = {parameter: name for name, parameter in self._replica.trained.items()}
            settled = exchanged_in(self._session) | known.decided
            known.layout = layout
            known.own = {names[p]: p for group in groups for p in group if p in names}
            known.unmanaged = {
                f"number {n} of group {g} in {type(optimiser).__name__}, of shape {[*p.shape]}": p
                for g, group in enumerate(groups)
                for n, p in enumerate(group)
                if p not in settled and type(p) in (Tensor, nn.Parameter)
            }
        return known

    def _check_own(self, parameters: dict[str, Tensor]) -> None:
        gradients = {name: parameter.grad for name, parameter in parameters.items()}
        if odd := checksums.differing(gradients, self._peers):
            raise RuntimeError(
                f"the optimiser is about to step on a gradient of {odd[0]!r} that was not "
                "exchanged. Run a step's last forward and backward pass outside no_sync, use "
                "backward and not torch.autograd.grad, and step only after backward has returned."
            )

    def _in_training(self, known: _Known) -> dict[str, Tensor]:
        share = max(self._batch.shares[self._peers.rank], 1) if known.unmanaged else 0
        return {
            name: p
            for name, p in known.unmanaged.items()
            if p.requires_grad
            and not (p.grad is None and p in known.never_had_gradient)
            # A plain tensor with a row for each sample, like an adversarial step, is the rank's.
            and (isinstance(p, nn.Parameter) or p.shape[:1] != (share,) or p.numel() == 1)
        }

    def _settle(self, known: _Known, unmanaged: dict[str, Tensor]) -> None:
        """Exchange these parameters' gradients from now on, unless the script sees to them."""
        first = next(iter(unmanaged))
        if not self._peers.all_come(f"{self._step} {[*unmanaged]}", _SECONDS_TO_MEET):
            if known.own:
                raise RuntimeError(f"parameter {first} is trained on some ranks only. {_MOVE_IT}")
            logger.warning(
                "rank %d trains parameter %s, which not all others do, on its own data alone",
                *(self._peers.rank, first),
            )
            self._decide(known, unmanaged)
            return
        gradients = {name: parameter.grad for name, parameter in unmanaged.items()}
        if checksums.differing(gradients, self._peers):
            self._adopt(unmanaged)
            return
        # Gradients that are equal and not zero have been exchanged, as by the script's own DDP.
        alike = {n: unmanaged[n] for n, g in gradients.items() if g is not None and g.any()}
        if not all(self._batch.shares):  # Or the ranks have all run a batch's only sample.
            alike = {}
        if alike and self._rebalancing:
            self._rebalancing.disable(
                f"parameter {next(iter(alike))} is averaged evenly by a DDP of the script's own",
                "Prepare all the models that train on this loader together.",
            )
        self._drift.follow(alike)
        self._decide(known, alike)
        known.never_had_gradient.update(unmanaged.values())

    def _decide(self, known: _Known, parameters: dict[str, Tensor]) -> None:
        if parameters:
            self._session.obstacles.add("the script trains a parameter outside the model")
        known.decided.update(parameters.values())
        known.layout = ()

    def _adopt(self, unmanaged: dict[str, Tensor]) -> None:
        if odd := checksums.differing(unmanaged, self._peers):
            raise RuntimeError(
                f"parameter {odd[0]} is not part of the prepared model, and has other values on "
                f"each rank. {_MOVE_IT}"
            )
        spoilt = [name for name, p in unmanaged.items() if not self._replica.can_adopt(p)]
        if name := next(filter(None, self._peers.gather(spoilt[:1])), None):
            raise RuntimeError(
                f"parameter {name[0]} is not part of the prepared model, and its gradient was "
                f"clipped, scaled or accumulated before it could be exchanged. {_MOVE_IT}"
            )
        self._replica.adopt(unmanaged)
        self._drift.follow(unmanaged)
