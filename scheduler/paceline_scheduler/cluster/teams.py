"""Reads TeamQuotas, and says in their status how each team stands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from paceline_core.api import team_quota
from paceline_core.api.status import Condition
from paceline_core.api.team_quota import DeviceCount, ModelUse, TeamQuotaSpec, TeamQuotaStatus
from paceline_core.pods import Json
from paceline_core.times import format_time
from paceline_scheduler.model.records import Gang
from paceline_scheduler.model.teams import Allotment, Team
from paceline_scheduler.queue.quotas import Quotas

_MAX_MESSAGE = 2000
# The average changes all the time. It is stored again once it is off by this part.
_DRIFT = 0.05


@dataclass(frozen=True)
class TeamQuota:
    team: Team
    created: str
    generation: int
    status: TeamQuotaStatus


def read_team_quota(body: Json) -> TeamQuota:
    metadata, spec = body["metadata"], TeamQuotaSpec.model_validate(body["spec"])
    guaranteed, limit = _allotments(spec.guaranteed), _allotments(spec.limit)
    return TeamQuota(
        Team(
            metadata["name"],
            tuple(spec.namespaces),
            guaranteed,
            limit,
            spec.weight,
            bool(spec.exempt_pods),
        ),
        metadata["creationTimestamp"],
        metadata["generation"],
        TeamQuotaStatus.model_validate(body.get("status") or {}),
    )


def status_of(
    stored: TeamQuota, quotas: Quotas, waiting: Sequence[Gang], recently: float, now: float
) -> TeamQuotaStatus:
    """`waiting` are the team's own. Equal to the stored one unless a write is due."""
    team, before = stored.team, stored.status.recently_borrowed or 0
    used, borrowed = +quotas.used[team.name], quotas.borrowed(team)
    return TeamQuotaStatus(
        observed_generation=stored.generation,
        used=used.total(),
        borrowed=borrowed.total(),
        waiting=sum(gang.gpus(gang.size) for gang in waiting),
        waiting_gangs=len(waiting),
        models=[ModelUse(model=m, used=used[m], borrowed=borrowed[m]) for m in sorted(used)],
        recently_borrowed=before
        if abs(recently - before) < _DRIFT * max(1, before)
        else round(recently, 2),
        conditions=[_validity(stored, quotas, now)],
    )


def _allotments(entries: Sequence[DeviceCount] | None) -> tuple[Allotment, ...]:
    return tuple(Allotment(each.count, each.model or "") for each in entries or ())


def _validity(stored: TeamQuota, quotas: Quotas, now: float) -> Condition:
    problems = list(dict.fromkeys(_problems(stored.team, quotas)))
    before = next(iter(stored.status.conditions or ()), None)
    same = before and (before.status == "False") == bool(problems)
    message = "; ".join(text for _, text in problems) or "the cluster can meet its guarantee"
    return Condition(
        type=team_quota.VALID,
        status="False" if problems else "True",
        reason=problems[0][0] if problems else team_quota.VALID,
        message=message[:_MAX_MESSAGE],
        last_transition_time=before.last_transition_time if before and same else format_time(now),
    )


def _problems(team: Team, quotas: Quotas) -> Iterator[tuple[str, str]]:
    """Each with its reason."""
    for other in quotas.teams:
        shared = sorted(set(team.namespaces) & set(other.namespaces)) if other is not team else ()
        for namespace in shared:
            yield (
                "NamespaceInTwoTeams",
                f"the team {other.name} also names the namespace {namespace},"
                f" which counts for {quotas.team(namespace).name}",
            )
    for each in (*team.guaranteed, *team.limit):
        if each.model and not quotas.models(each):
            yield "UnknownModel", f"no node has the model {each.model}"
    for each in team.guaranteed:
        pool = quotas.models(each)
        if each.count and not quotas.capacity and not each.model:
            yield "BeyondCluster", "no node has a GPU"
        for wider, surplus in quotas.unpromised.items():
            if each.count and pool and pool <= wider and surplus < 0:
                yield "BeyondCluster", _overpromised(quotas, wider)


def _overpromised(quotas: Quotas, pool: frozenset[str]) -> str:
    there = quotas.count(pool)
    teams = [
        team.name
        for team in quotas.teams
        if any(each.count and frozenset() < quotas.models(each) <= pool for each in team.guaranteed)
    ]
    return (
        f"{there - quotas.unpromised[pool]} devices are guaranteed to {', '.join(teams)},"
        f" but the cluster has {there} of {', '.join(sorted(pool))}"
    )
