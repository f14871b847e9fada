"""Keeps in the status what an attempt's workers said as they exited."""

from paceline_core.api.status import Attempt, Verdict
from paceline_core.api.status import ConditionType as Type
from paceline_core.contract.worker import Outcome
from paceline_core.times import parse_time
from paceline_operator.model import history, reasons, roster
from paceline_operator.model.pod import Pod
from paceline_operator.model.status_draft import StatusDraft
from paceline_operator.planning import progress
from paceline_operator.planning.records import Observed
from paceline_operator.verdicts import blame

_AND = "; "


def record(draft: StatusDraft, seen: Observed) -> None:
    """Workers that are stopped after the verdict may still save, or name a rank that hangs."""
    if (attempt := draft.status.attempt) is None:
        return
    pods = _pods_of(attempt, seen)
    progress.record_summaries(draft, pods)
    if (verdict := attempt.verdict) is None:
        return
    if verdict.reason == reasons.STALLED and (hang := blame.find_hang(pods)):
        verdict = _name_hang(draft, attempt, verdict, hang)
    history.record(draft, attempt, verdict, progress.furthest_summary(pods))


def _name_hang(
    draft: StatusDraft, attempt: Attempt, verdict: Verdict, hang: blame.Cause
) -> Verdict:
    # Not once the worker with the stack has gone, and the others only know the rank.
    message = f"{verdict.message.partition(_AND)[0]}{_AND}{hang.message}"
    if len(message) <= len(verdict.message):
        return verdict
    named = hang.verdict(parse_time(verdict.time))
    verdict = named.model_copy(update={"reason": verdict.reason, "message": message})
    draft.update_attempt(attempt, verdict=verdict)
    for kind in (Type.RESTARTING, Type.FAILED):
        if (said := draft.get(kind)) and said.status == "True" and said.reason == verdict.reason:
            draft.set(kind, True, verdict.reason, message)
    return verdict


def _pods_of(attempt: Attempt, seen: Observed) -> list[Pod]:
    """Without those that the others have outlived, whose steps are old."""
    pods = roster.current(attempt, (*seen.departed, *seen.pods)).values()
    return [pod for pod in pods if pod.outcome != Outcome.LEFT]
