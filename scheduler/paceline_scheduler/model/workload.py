"""What is known of a kind of work: first its hints, then what its runs showed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from paceline_scheduler.model.accelerators import ratings

CPU = "cpu"
"""Stands for the device model of work that asks for no GPU."""

# With no hints, assume a mid-sized model for which both compute and links matter.
_STEP_SECONDS = 1.0
_GRADIENT_BYTES = 100 << 20
# A smaller model is taken to compute less in proportion, down to this.
_SHORTEST_STEP_SECONDS = 0.25
# Until a run shows otherwise, a quarter of the memory is left for activations.
_FILL = 0.75
# After a run has run out of memory, the next fills at most this part of what that one did.
_BACK_OFF = 0.9


class RouteKind(NamedTuple):
    """Equal for placements on which an exchange takes about as long."""

    spans_nodes: bool
    slowness: int
    models: frozenset[str] = frozenset()
    """Empty for any."""


@dataclass(frozen=True, slots=True)
class Workload:
    """What the cost model knows of one script and model, across its runs."""

    seconds: Mapping[str, float] = field(default_factory=dict)
    """Compute for one global batch on one healthy device, by model. For `cpu`, on one core."""
    gradient_bytes: float | None = None
    gathered_bytes: float = 0
    """The parameters that a sharded job gathers in a step."""
    sharded_bytes: float = 0
    """The state that its workers divide between them."""
    unit_bytes: float | None = None
    """The working room that each rank needs. None unless the state is divided by memory."""
    trained_fill: float = 0
    """The greatest part of its memory that state and working room took in a run that trained."""
    failed_fill: float | None = None
    """The least part that they took in a run that ran out of memory."""
    exchange_factor: float = 1.0
    """How much of the predicted exchange really shows: overlap hides some, overheads add."""
    exchanges: Mapping[RouteKind, float] = field(default_factory=dict)
    """The seconds that a step really took beyond its compute. They replace that guess."""
    balanced: bool = False
    total_steps: int | None = None
    resumes: bool = False
    too_small: frozenset[str] = frozenset()
    """GPU models on which it ran out of memory."""
    hinted_seconds: float | None = None
    said_to_balance: bool = False
    borrowed: bool = False
    """Its figures are a first guess, from the same script with other arguments or code."""
    slowed_on: Mapping[str, float] = field(default_factory=dict)
    """By node, the part of the predicted speed that a run got there just now."""

    @property
    def exchanged_bytes(self) -> float:
        """What an allreduce with a step's traffic would sum.

        A gather is half an allreduce, and so is the scattering of a sharded job's gradients.
        """
        if self.gathered_bytes:
            return ((self.gradient_bytes or 0) + self.gathered_bytes) / 2
        return _GRADIENT_BYTES if self.gradient_bytes is None else self.gradient_bytes

    def sending(self, part: float) -> Self:
        """The workload, if it has only this part of that traffic."""
        gradients = (self.gradient_bytes or 0) if self.gathered_bytes else self.exchanged_bytes
        return replace(
            self, gradient_bytes=gradients * part, gathered_bytes=self.gathered_bytes * part
        )

    @property
    def divided_bytes(self) -> float:
        """The state that is divided by each rank's memory. 0 for equal shards."""
        return 0 if self.unit_bytes is None else self.sharded_bytes

    @property
    def fill(self) -> float:
        """The part of a rank's memory that its state and working room may take."""
        return min(max(_FILL, self.trained_fill), _BACK_OFF * (self.failed_fill or math.inf))

    @property
    def least_memory(self) -> float:
        """That of a rank that holds no state at all."""
        return self.unit_bytes / self.fill if self.unit_bytes else 0

    def room_in(self, memory: float) -> int:
        """The state that a rank with this memory can hold. Whole, so that sums in any order agree.

        Negative if even the working room does not fit, and 0 if the memory is unknown.
        """
        return math.floor(self.fill * memory - (self.unit_bytes or 0)) if memory else 0

    @property
    def compute_is_known(self) -> bool:
        return bool(self.seconds or self.hinted_seconds)

    def seconds_on(
        self, model: str, typical: float, rating: Callable[[str], float] = ratings.rating
    ) -> float:
        """`typical` is the rating of the device that a hint speaks of, in GPUs or in cores."""
        if model in self.seconds:
            return self.seconds[model]
        known = (s * rating(m) for m, s in self.seconds.items() if CPU not in (m, model))
        if logs := list(map(math.log, known)):
            return math.exp(math.fsum(logs) / len(logs)) / rating(model)
        guess = _STEP_SECONDS * min(1, self.exchanged_bytes / _GRADIENT_BYTES)
        hint = self.hinted_seconds or max(guess, _SHORTEST_STEP_SECONDS)
        return hint * typical / rating(model)
