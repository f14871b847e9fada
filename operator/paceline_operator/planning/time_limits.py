"""When a job's time is up, and when it has held idle GPUs for too long."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from paceline_core import pods
from paceline_core.api.spec import RunPolicy, TrainingJobSpec
from paceline_core.api.status import Attempt, TrainingJobStatus, Verdict
from paceline_core.times import parse_time
from paceline_operator.model import reasons
from paceline_operator.model.pod import Pod
from paceline_operator.model.status_draft import StatusDraft
from paceline_operator.model.team import Team
from paceline_operator.verdicts.blame import Cause


class Deadline(NamedTuple):
    """The job fails at this time, if nothing changes."""

    at: float
    reason: str
    message: str


def deadlines(
    policy: RunPolicy, team: Team, status: TrainingJobStatus, now: float
) -> Iterator[Deadline]:
    if (limit := policy.active_deadline_seconds) and status.start_time:
        message = f"the job was active for longer than activeDeadlineSeconds ({limit})"
        yield Deadline(parse_time(status.start_time) + limit, reasons.DEADLINE_EXCEEDED, message)
    attempt = status.attempt
    since = attempt.release_time if attempt and not attempt.verdict else None
    for limit, name in (
        (policy.time_limit_seconds, "timeLimitSeconds"),
        (team.max_seconds, f"the maxTimeSeconds of the team {team.name}"),
    ):
        if limit and ((left := limit - (status.service_seconds or 0)) <= 0 or since):
            at = (parse_time(since) if since else now) + left
            message = f"the job has held its nodes for as long as {name} allows ({limit} s)"
            yield Deadline(at, reasons.TIME_LIMIT_EXCEEDED, message)


def watch_idle(
    draft: StatusDraft,
    attempt: Attempt,
    spec: TrainingJobSpec,
    workers: Sequence[Pod],
    idle_nodes: Container[str],
    team: Team,
    now: float,
) -> Verdict | None:
    """An agent cannot tell whose GPU works, so a job is idle only if all of its nodes are."""
    watched = team.idle_seconds and pods.gpus_of(spec.template.spec.trainer.to_json())
    placed = [pod for pod in workers if pod.node]
    idle = watched and placed and all(pod.started and pod.node in idle_nodes for pod in placed)
    since = (attempt.idle_time or draft.now) if idle else None
    if since != attempt.idle_time:
        draft.update_attempt(attempt, idle_time=since)
    if since is None or now < parse_time(since) + (team.idle_seconds or 0):
        return None  # each reading brings a look
    message = (
        f"its GPUs were idle for the {team.idle_seconds} s after which the team {team.name}"
        " has jobs suspended"
    )
    return Cause("Disrupted", reasons.IDLE, message).verdict(now)
