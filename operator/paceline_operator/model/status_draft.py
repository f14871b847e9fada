"""Builds the next status from the stored one."""

from typing import Any

from paceline_core.api.status import Attempt, Condition, TrainingJobStatus
from paceline_core.api.status import ConditionType as Type
from paceline_core.times import format_time

_MAX_MESSAGE = 4096


class StatusDraft:
    """Starts as the stored status. Saying again what it already says changes nothing."""

    def __init__(self, stored: TrainingJobStatus, now: float) -> None:
        self.status = stored
        self.now = format_time(now)

    @property
    def attempt(self) -> Attempt:
        """For those who know that the job has one."""
        assert self.status.attempt
        return self.status.attempt

    def update(self, **fields: Any) -> None:
        self.status = self.status.model_copy(update=fields)

    def update_attempt(self, attempt: Attempt, **fields: Any) -> Attempt:
        attempt = attempt.model_copy(update=fields)
        self.update(attempt=attempt)
        return attempt

    def get(self, kind: Type) -> Condition | None:
        return next((c for c in self.status.conditions or () if c.type == kind), None)

    def holds(self, kind: Type) -> bool:
        condition = self.get(kind)
        return condition is not None and condition.status == "True"

    def set(self, kind: Type, holds: bool, reason: str, message: str) -> None:
        old = self.get(kind)
        new = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message[:_MAX_MESSAGE],
            last_transition_time=(
                old.last_transition_time if old and self.holds(kind) == holds else self.now
            ),
        )
        by_type = {c.type: c for c in self.status.conditions or ()} | {kind: new}
        self.update(conditions=[by_type[kind] for kind in Type if kind in by_type])

    def clear(self, *kinds: Type, reason: str, message: str) -> None:
        """Turn false those that are present. A condition that never applied stays absent."""
        for kind in kinds:
            if self.get(kind):
                self.set(kind, False, reason, message)
