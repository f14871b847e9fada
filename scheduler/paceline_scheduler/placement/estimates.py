"""What has been worked out for one gang, and holds however far it gets and whatever else runs.

A cycle asks for these figures many times, and a forecast plays many cycles on one survey.
"""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline_scheduler.model.records import Gang
from paceline_scheduler.placement.profiles import Survey


class Prediction(NamedTuple):
    """The seconds of one training step, and what limits it."""

    compute: float
    exchange: float
    slowest: str
    """The node whose workers compute slowest."""
    narrowest: str
    """The link that bounds the exchange, in words."""

    @property
    def step(self) -> float:
        return self.compute + self.exchange


@dataclass(slots=True)
class Estimates:
    """One gang's, under one survey. Each is filled in when it is first asked for."""

    survey: weakref.ref[Survey]
    """Weak, or each gang of a long queue might keep another old survey in memory."""
    seconds: dict[str, float] = field(default_factory=dict)
    """By model, the compute of a global batch on one device."""
    work: dict[str, float] = field(default_factory=dict)
    """By model, the same if the device were rated 1."""
    packed_steps: dict[str, tuple[float, bool]] = field(default_factory=dict)
    """By model, the step on the fewest nodes, and whether the cluster has such nodes."""
    present: Prediction | None = None
    """The step on the GPUs that it has."""
    held: dict[str, int] | None = None
    """By model, the GPUs that it has."""


def estimates_of(gang: Gang, survey: Survey) -> Estimates:
    found: Estimates | None = gang.cache.get(Estimates)
    if found is None or found.survey() is not survey:
        found = gang.cache[Estimates] = Estimates(weakref.ref(survey))
    return found
