"""Decides when one worker is given up, and whether the others can go on without it."""

from collections.abc import Container, Mapping

from paceline_core.api.status import Attempt, Departure, TrainingJobStatus, Verdict, Worker
from paceline_core.contract.worker import Outcome
from paceline_core.times import parse_time
from paceline_operator.model import departures, reasons, roster
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod
from paceline_operator.verdicts import bad_nodes, blame, judge
from paceline_operator.verdicts.blame import Cause, Failure
from paceline_operator.verdicts.judge import Judgement

SILENT_SECONDS = 60
"""How long the others must train on while a member does not answer, before it is given up."""
# A bug that follows the samples brings the survivors down one by one, within this time.
_AFTERMATH_SECONDS = 60
# Survivors that cannot regroup may wait and save for this long before they exit.
_ECHO_SECONDS = 900


def judge_newcomer(
    index: int,
    worker: Worker,
    pods: Mapping[int, Pod],
    lost_nodes: Container[str],
    job: Job,
    now: float,
) -> Judgement:
    """For a pod that was released to join. Nobody depends on it, so no failure has to settle."""
    pod, gang = pods.get(index), list(pods.values())
    if why := judge.disruption(index, worker, pod, lost_nodes):
        return Judgement(Cause("Disrupted", *why, pod).verdict(now))
    assert pod and worker.release_time
    if pod.exit:
        failed = [Failure(pod, pod.exit, now)]
        cause = bad_nodes.behind_exit(failed, gang, job.status, now)
        return Judgement((cause or blame.find_cause(failed, [pod], job.policy)).verdict(now))
    if pod.started:
        return Judgement()
    if worker.trouble_time:
        deadline = parse_time(worker.trouble_time) + judge.STUCK_SECONDS
        cause = judge.cannot_start(pod, gang, job)
    else:
        deadline = parse_time(worker.release_time) + judge.START_SECONDS
        cause = judge.too_late(pod)
    return Judgement(cause.verdict(now)) if now >= deadline else Judgement(look_again_at=deadline)


def judge_silence(attempt: Attempt, pods: Mapping[int, Pod], now: float) -> Judgement:
    """A pod that the others have dropped, or never took in, may run on and hold its devices."""
    if not attempt.regroups or not attempt.step_time:
        return Judgement()
    stepped = parse_time(attempt.step_time)
    for index, worker in enumerate(attempt.workers or ()):
        if not (pod := pods.get(index)) or not pod.started or pod.exit:
            continue
        since = worker.release_time if worker.presence else worker.trouble_time
        limit = judge.START_SECONDS if worker.presence else SILENT_SECONDS
        if since and stepped >= parse_time(since) + limit:
            what = "did not join" if worker.presence else "did not answer"
            message = f"{pod.title} {what} for {limit} s, while the others trained"
            hung = Cause("Failed", reasons.WORKER_HUNG, message, pod)
            return Judgement(hung.verdict(now), worker=index)
    return Judgement()


def others_go_on(
    attempt: Attempt, index: int, pods: Mapping[int, Pod], lost_nodes: Container[str]
) -> bool:
    members = roster.members(attempt.workers)
    if not attempt.regroups or index not in members or any(w.finished for w in members.values()):
        return False
    if any(pod.with_gang or pod.outcome == Outcome.INTERRUPTED for pod in pods.values()):
        return False
    # Kueue counts a pod until it has stopped, and would delete its replacement as one too many.
    if (pod := pods.get(index)) and pod.in_kueue and pod.node in lost_nodes:
        return False
    return any(
        other != index
        and not judge.disruption(other, worker, pods.get(other), lost_nodes)
        and not pods[other].exit
        for other, worker in members.items()
    )


def is_affordable(verdict: Verdict, status: TrainingJobStatus, job: Job) -> bool:
    """Otherwise the failure ends the job."""
    retried = (status.failures or 0) < job.policy.backoff_limit
    return verdict.outcome != "Failed" or (retried and verdict.reason != reasons.FINAL_EXIT_CODE)


def origin(found: Judgement, status: TrainingJobStatus, now: float) -> Departure | None:
    """The departure from which a failure follows, so that one cause spends at most one retry."""
    if not found.verdict or found.verdict.outcome != "Failed":
        return None
    if found.verdict.reason == reasons.FINAL_EXIT_CODE:
        return None
    since = now - (_ECHO_SECONDS if found.echo else _AFTERMATH_SECONDS)
    recent = (each for each in departures.unreplaced(status) if parse_time(each.time) >= since)
    others = [each for each in recent if each.worker != found.worker]
    return max(reversed(others), key=lambda each: each.outcome == "Failed", default=None)
