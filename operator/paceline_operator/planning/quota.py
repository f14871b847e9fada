"""Who gets a namespace's quota first.

Gated pods count against a ResourceQuota. So a queue of lesser gangs could keep an urgent job from
even being created, and the scheduler would never hear of it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from paceline_core import pods
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.pods import Json
from paceline_core.quantity import parse_quantity

_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")
# A pod uses these even if its template is silent: a quota on them makes defaults apply.
_USED_BY_ALL = {"pods", "count/pods", "cpu", "memory"}


@dataclass(frozen=True)
class Shortfall:
    """A quota that would hold the job, if others held less of it."""

    quota: str
    resources: frozenset[str]


@dataclass(frozen=True)
class Allowance:
    """How many of a gang's pods a quota took before it was full."""

    quota: str
    pods: int


@dataclass(frozen=True)
class Claimant:
    name: str
    priority: int
    shortfall: Shortfall


@dataclass(frozen=True)
class PriorityClass:
    name: str
    value: int
    default: bool


def read_class(body: Json) -> PriorityClass:
    return PriorityClass(body["metadata"]["name"], body["value"], body.get("globalDefault", False))


def priority(spec: TrainingJobSpec, classes: Iterable[PriorityClass]) -> int:
    """What admission will give the job's pods."""
    name = (spec.template.spec.model_extra or {}).get("priorityClassName")
    return min((c.value for c in classes if (c.name == name if name else c.default)), default=0)


def read_exceeded(refusal: str) -> str | None:
    """The quota that has no room for a pod, if that is why it was refused."""
    found = _EXCEEDED.search(refusal)
    return found[1] if found and refusal.startswith("pods ") else None


def read_shortfall(refusal: str, workers: int) -> Shortfall | None:
    if not (found := _EXCEEDED.search(refusal)):
        return None
    each, limits = (dict(pair.split("=") for pair in found[i].split(",")) for i in (2, 3))
    if any(workers * parse_quantity(each[key]) > parse_quantity(limits[key]) for key in each):
        return None
    return Shortfall(found[1], frozenset(re.sub(r"^(requests|limits)\.", "", key) for key in each))


def is_shared(quota: Json) -> bool:
    """A quota with scopes may not count the other jobs at all."""
    return not (quota["spec"].get("scopes") or quota["spec"].get("scopeSelector"))


def give_way_to(spec: TrainingJobSpec, priority: int, claimants: Iterable[Claimant]) -> str | None:
    """Why a job that does not run yet should hold no pods."""
    for other in claimants:
        if other.priority > priority and any(_uses(spec, r) for r in other.shortfall.resources):
            quota = other.shortfall.quota
            return f"the job {other.name} has a higher priority, and needs the quota {quota} first"
    return None


def _uses(spec: TrainingJobSpec, resource: str) -> bool:
    containers = spec.template.spec.containers
    return resource in _USED_BY_ALL or any(pods.amount(c.to_json(), resource) for c in containers)
