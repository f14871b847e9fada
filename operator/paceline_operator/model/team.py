"""What a TeamQuota asks of the operator."""

from collections.abc import Iterable
from dataclasses import dataclass

from paceline_core.api.team_quota import TeamQuotaSpec
from paceline_core.pods import Json


@dataclass(frozen=True)
class Team:
    name: str = ""
    created: str = ""
    namespaces: frozenset[str] = frozenset()
    max_seconds: int | None = None
    idle_seconds: int | None = None
    """After which a job with idle GPUs is suspended."""


def read_team(body: Json) -> Team:
    metadata, spec = body["metadata"], TeamQuotaSpec.model_validate(body["spec"])
    return Team(
        metadata["name"],
        metadata["creationTimestamp"],
        frozenset(spec.namespaces),
        spec.max_time_seconds,
        spec.suspend_idle_after_seconds,
    )


def team_of(namespace: str, teams: Iterable[Team]) -> Team:
    """The oldest that names it, as for the scheduler."""
    own = (team for team in teams if namespace in team.namespaces)
    return min(own, key=lambda team: (team.created, team.name), default=Team())
