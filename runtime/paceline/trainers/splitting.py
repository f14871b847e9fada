"""Whether a Trainer's micro-batches may be taken apart into rows, as comparisons show."""

import itertools
from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from typing import Any

from torch import Tensor

from paceline.common.log import logger
from paceline.hardware.devices import Device
from paceline.job.peers import Peers
from paceline.lending.calls import Call, UnfitError
from paceline.lending.comparison import Proof
from paceline.lending.joining import Averaged, Rule
from paceline.lending.padding import Padding, seems_padded
from paceline.lending.sites import NotFiniteError, Site, is_due
from paceline.trainers.units import Rows


class Objection(IntEnum):
    """A rank's, to dealing a step's rows. The gravest of all ranks' holds."""

    NONE = 0
    THIS_STEP = auto()
    NEEDS_COMPARISON = auto()
    FOR_GOOD = auto()


class _Loss(Site):
    """The Trainer's own loss is compared, so the model's other outputs do not matter."""

    def __init__(self, trainer: Any, device: Device) -> None:
        super().__init__("", trainer.model, trainer.model, device)
        self._trainer, self.call = trainer, self._loss
        self.tokens: Tensor | None = None

    def _usable(self, proof: Proof) -> Proof:
        return proof

    def _loss(self, **batch: Any) -> Any:
        trainer, batch = self._trainer, self._trainer._prepare_inputs(batch)
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model, batch, num_items_in_batch=self.tokens)


class Splitter:
    def __init__(self, trainer: Any, peers: Peers, device: Device) -> None:
        self._peers, self._site = peers, _Loss(trainer, device)
        self.difference = 0.0

    def rows(self, batches: Sequence[Any], tokens: Tensor | None) -> Rows | Objection:
        """`tokens` is what the Trainer has counted in the step's batches."""
        site, self._site.tokens = self._site, tokens
        if not all(isinstance(batch, Mapping) for batch in batches):
            return Objection.FOR_GOOD
        if not site.has_proof:
            padded = (batch for batch in batches if seems_padded((), dict(batch)))
            site.look((), dict(next(itertools.chain(padded, batches), {})))
            return Objection.FOR_GOOD if site.fault else Objection.NEEDS_COMPARISON
        settings = site.settings()
        found = [site.look((), dict(batch), settings) for batch in batches]
        if site.probe:
            return Objection.NEEDS_COMPARISON
        proven = [each for each in found if each and each.proof.rules]
        if len(proven) < max(len(found), 1) or any(p.proof != proven[0].proof for p in proven):
            return Objection.THIS_STEP
        calls, proof = [each.call for each in proven], proven[0].proof
        padding, (rules,) = proof.padding or Padding(()), proof.rules
        # A rule that counts the padding too weighs all rows of a piece alike, whatever their call.
        wide = [padding.fitted(call, [2 * axis.widest for axis in padding.axes]) for call in calls]
        counts = [{_counts(rule, call) for call in wide} for rule in rules]
        is_even = [all(len(set(each)) <= 1 for each in of_rule) for of_rule in counts]
        if proof.normalises or proof.least > 1 or not any(is_even):
            return Objection.FOR_GOOD
        if not all(is_even) or len({isinstance(rule, Averaged) for rule in rules}) > 1:
            site.doubt(next((c for c in calls if any(_is_ragged(r, c) for r in rules)), calls[0]))
            return Objection.NEEDS_COMPARISON
        if any(len(each) > 1 for each in counts) or len({*map(padding.shape, calls)}) > 1:
            return Objection.THIS_STEP
        divisors = [each.pop() for each in counts]
        mean_of = (calls[0].rows, *map(sum, divisors)) if divisors[0] else ()
        return Rows(calls, padding, mean_of) if all(mean_of) else Objection.THIS_STEP

    def begin_step(self, step: int) -> None:
        self._site.is_due |= is_due(step)

    def compare(self, step: int, prover: int) -> bool:
        """Collective. False if rows can never be dealt."""
        site = self._site
        probes, had_proof, kinds = self._peers.gather(bool(site.probe)), site.has_proof, site.kinds
        if not any(probes) or site.has_too_many_kinds(step):
            return False
        try:
            proof = site.compare(self._peers, probes.index(True), prover, step, lambda: None)
        except NotFiniteError:
            return True
        except UnfitError as error:
            logger.debug("the Trainer's loss %s", error)
            return had_proof and kinds < site.kinds  # A new kind may be a rare one.
        self.difference = max(self.difference, proof.difference)
        return had_proof or bool(proof.rules)


def _counts(rule: Rule, call: Call) -> tuple[int, ...]:
    """What each row adds to a mean's divisor. A sum has none."""
    return rule.counts(call) if isinstance(rule, Averaged) else ()


def _is_ragged(rule: Rule, call: Call) -> bool:
    return len(set(_counts(rule, call))) > 1
