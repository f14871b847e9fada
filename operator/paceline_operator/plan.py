"""What a job needs next: records in, decisions out, the clock passed in.

The status must be stored before anything else in a plan is carried out. An operator that dies in
between then decides the same again, and no verdict is lost with the pods that showed it.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from paceline_core.api.spec import TrainingJobSpec
from paceline_core.api.status import Attempt, TrainingJobStatus, Verdict, Worker
from paceline_core.api.status import ConditionType as Type
from paceline_core.measurements import WorkerMeasurement
from paceline_core.times import parse_time
from paceline_operator import blame, history, judge, progress, reasons, steps
from paceline_operator.job import Job
from paceline_operator.pod import Pod
from paceline_operator.quota import Shortfall
from paceline_operator.report import Report

# How long past its grace period a pod may linger before the next gang starts without waiting.
_LINGER_SECONDS = 30
# Once a peer is dead or hung, the others may hang in a collective, holding their GPUs.
_HOPELESS_GRACE_SECONDS = 15
# The runtime's survivors save by themselves once a peer's connections have closed.
_SAVING_GRACE_SECONDS = 60
_PEER_IS_GONE = (
    reasons.FREE_EXIT_CODE,
    reasons.NODE_FAILED,
    reasons.NODE_LOST,
    reasons.POD_REJECTED,
)
_PEER_EXITED = (
    reasons.FREE_EXIT_CODE,
    reasons.NODE_FAILED,
    reasons.OUT_OF_MEMORY,
    reasons.WORKER_FAILED,
)
_AND = "; "


@dataclass(frozen=True)
class Refusal:
    """The job's objects could not be created."""

    message: str
    final: bool
    """The manifest itself is wrong, so asking again cannot help."""
    retry_at: float
    reason: str = reasons.CREATE_REFUSED
    shortfall: Shortfall | None = None


@dataclass(frozen=True)
class Observed:
    pods: Sequence[Pod] = ()
    lost_nodes: Container[str] = ()
    refusal: Refusal | None = None
    live: Mapping[str, WorkerMeasurement] = field(default_factory=dict)
    """By pod name."""
    give_way: str | None = None
    """Why a gang that waits should leave its quota to another."""
    rival: str | None = None
    """Why the job may not write to its checkpoint folder."""
    departed: Sequence[Pod] = ()
    """Pods that had exited, and have gone since the last plan."""


@dataclass(frozen=True)
class Plan:
    status: TrainingJobStatus
    create: Sequence[int] = ()
    """Indices of the current attempt's pods."""
    delete: Sequence[Pod] = ()
    grace_seconds: int | None = None
    """For the pods to delete, in place of their own."""
    delete_job: bool = False
    look_again_at: float | None = None


def plan(job: Job, seen: Observed, now: float) -> Plan:
    report = Report(job.status, now)
    report.update(observed_generation=job.generation)
    _record_last_words(report, seen)
    if job.status.completion_time:
        decided = _clean_up(job, report, seen, now)
    else:
        decided = _suspend(report, seen) if job.policy.suspend else _run(job, report, seen, now)
    doomed = [pod for pod in decided.delete if not pod.gone_by]
    return replace(decided, delete=doomed, grace_seconds=_grace(job, decided.status))


def _record_last_words(report: Report, seen: Observed) -> None:
    """Workers that are stopped after the verdict may still save, or name a rank that hangs."""
    if (attempt := report.status.attempt) is None:
        return
    pods = _pods_of(attempt, seen)
    steps.record_summaries(report, pods)
    if (verdict := attempt.verdict) is None:
        return
    if verdict.reason == reasons.STALLED and (hang := blame.find_hang(pods)):
        verdict = _name_hang(report, attempt, verdict, hang)
    history.record(report, attempt, verdict, summarised=steps.has_steps(pods))


def _name_hang(report: Report, attempt: Attempt, verdict: Verdict, hang: blame.Cause) -> Verdict:
    # Not once the worker with the stack has gone, and the others only know the rank.
    message = f"{verdict.message.partition(_AND)[0]}{_AND}{hang.message}"
    if len(message) <= len(verdict.message):
        return verdict
    named = hang.verdict(parse_time(verdict.time))
    verdict = named.model_copy(update={"reason": verdict.reason, "message": message})
    report.update_attempt(attempt, verdict=verdict)
    for kind in (Type.RESTARTING, Type.FAILED):
        if (said := report.get(kind)) and said.status == "True" and said.reason == verdict.reason:
            report.set(kind, True, verdict.reason, message)
    return verdict


def _pods_of(attempt: Attempt, seen: Observed) -> list[Pod]:
    return [pod for pod in (*seen.pods, *seen.departed) if pod.attempt == attempt.number]


def _grace(job: Job, status: TrainingJobStatus) -> int | None:
    verdict = status.attempt.verdict if status.attempt else None
    if verdict is None or not (verdict.outcome == "Failed" or verdict.reason in _PEER_IS_GONE):
        return None
    saves = job.spec and job.spec.checkpoint and status.progress and verdict.reason in _PEER_EXITED
    grace = _SAVING_GRACE_SECONDS if saves else _HOPELESS_GRACE_SECONDS
    own = job.spec.template.spec.termination_grace_period_seconds if job.spec else None
    return grace if own is None or own > grace else None


def _run(job: Job, report: Report, seen: Observed, now: float) -> Plan:
    report.clear(Type.SUSPENDED, reason=reasons.RESUMED, message="the job was resumed")
    start = report.status.start_time or report.now
    report.update(start_time=start)
    if job.spec is None:
        return _fail(job, report, seen, now, reasons.INVALID_SPEC, job.mistake)
    if seen.rival:
        return _fail(job, report, seen, now, reasons.CHECKPOINT_IN_USE, seen.rival)
    decided = _advance(job, job.spec, report, seen, now)
    if (limit := job.policy.active_deadline_seconds) is None or decided.status.completion_time:
        return decided
    deadline = parse_time(start) + limit
    if now >= deadline:
        message = f"the job was active for longer than activeDeadlineSeconds ({limit})"
        return _fail(job, report, seen, now, reasons.DEADLINE_EXCEEDED, message)
    return replace(decided, look_again_at=min(deadline, decided.look_again_at or deadline))


def _advance(job: Job, spec: TrainingJobSpec, report: Report, seen: Observed, now: float) -> Plan:
    attempt = report.status.attempt
    last = attempt.verdict if attempt else None
    if last and (wait := _wait_to_restart(report, last, seen, now)):
        return Plan(report.status, delete=seen.pods, look_again_at=wait)
    if attempt is None or attempt.verdict:
        attempt = Attempt(number=attempt.number + 1 if attempt else 0, spec_digest=job.digest)
        report.update(attempt=attempt, state="Pending", active=0)
    pods = {pod.index: pod for pod in seen.pods if pod.attempt == attempt.number}
    if attempt.spec_digest != job.digest:
        changed = _disrupted(report, reasons.SPEC_CHANGED, "the spec was changed")
        return _conclude(job, report, attempt, changed, seen, now)
    if attempt.workers is None:
        if any(index not in pods or pods[index].gone_by for index in range(spec.workers)):
            return _create(job, spec, report, attempt, pods, seen, now)
        workers = [Worker(pod=pods[i].name, uid=pods[i].uid) for i in range(spec.workers)]
        attempt = report.update_attempt(attempt, workers=workers)
        report.set(Type.CREATED, True, reasons.PODS_CREATED, f"created {spec.workers} pods")
    if seen.give_way and not attempt.release_time and not any(p.world_size for p in pods.values()):
        withdrawn = _disrupted(report, reasons.WITHDRAWN, seen.give_way)
        return _conclude(job, report, attempt, withdrawn, seen, now)
    attempt = progress.describe(report, attempt, pods, spec)
    found = judge.judge(attempt, pods, seen.lost_nodes, job, now)
    trouble_time = (attempt.trouble_time or report.now) if found.troubled else None
    attempt = report.update_attempt(attempt, trouble_time=trouble_time)
    if not (found.verdict or found.troubled):
        limit = job.policy.progress_deadline_seconds
        stalled = steps.watch(report, attempt, pods, seen.live, limit, now)
        looks = filter(None, (found.look_again_at, stalled.look_again_at))
        found = replace(stalled, look_again_at=min(looks, default=None))
    if found.verdict:
        return _conclude(job, report, report.status.attempt or attempt, found.verdict, seen, now)
    stale = [pod for pod in seen.pods if pod.attempt < attempt.number]
    return Plan(report.status, delete=stale, look_again_at=found.look_again_at)


def _create(
    job: Job,
    spec: TrainingJobSpec,
    report: Report,
    attempt: Attempt,
    pods: Mapping[int, Pod],
    seen: Observed,
    now: float,
) -> Plan:
    """All of the gang's pods, or none: a part would hold quota that another job could use."""
    if any(pod.world_size for pod in pods.values()):
        # The scheduler releases only whole gangs, so the missing pod did exist.
        verdict = _disrupted(report, reasons.DISRUPTED, "a worker was deleted as the gang started")
        return _conclude(job, report, attempt, verdict, seen, now)
    if seen.give_way:
        report.set(Type.CREATED, False, reasons.WITHDRAWN, seen.give_way)
        return Plan(report.status, delete=seen.pods)
    if refusal := seen.refusal:
        if refusal.final:
            return _fail(job, report, seen, now, reasons.INVALID_SPEC, refusal.message)
        report.set(Type.CREATED, False, refusal.reason, refusal.message)
        if now < refusal.retry_at:
            return Plan(report.status, delete=seen.pods, look_again_at=refusal.retry_at)
    return Plan(report.status, create=[i for i in range(spec.workers) if i not in pods])


def _wait_to_restart(report: Report, verdict: Verdict, seen: Observed, now: float) -> float | None:
    """Until the back-off has passed, and the old workers have saved and gone."""
    until = parse_time(verdict.time) + history.backoff_seconds(report.status)
    for pod in seen.pods:
        # A pod that has stopped holds nothing, however long its kubelet takes to remove it.
        if not (pod.stopped and pod.gone_by) and pod.node not in seen.lost_nodes:
            until = max(until, (pod.gone_by or now) + _LINGER_SECONDS)
    return until if until > now else None


def _conclude(
    job: Job, report: Report, attempt: Attempt, verdict: Verdict, seen: Observed, now: float
) -> Plan:
    _close(report, attempt, verdict, seen)
    if verdict.outcome == "Succeeded":
        return _finish(job, report, seen, now, Type.SUCCEEDED, verdict.reason, verdict.message)
    if verdict.outcome == "Failed":
        failures = (report.status.failures or 0) + 1
        report.update(failures=failures)
        if failures > job.policy.backoff_limit or verdict.reason == reasons.FINAL_EXIT_CODE:
            return _fail(job, report, seen, now, verdict.reason, verdict.message)
    report.update(state="Restarting", active=0)
    report.set(Type.RESTARTING, True, verdict.reason, verdict.message)
    ended = f"attempt {attempt.number} has ended"
    report.clear(Type.SCHEDULED, Type.RUNNING, reason=verdict.reason, message=ended)
    wait = _wait_to_restart(report, verdict, seen, now)
    return Plan(report.status, delete=seen.pods, look_again_at=wait or now)


def _close(report: Report, attempt: Attempt, verdict: Verdict, seen: Observed) -> None:
    report.update_attempt(attempt, verdict=verdict, trouble_time=None)
    _record_last_words(report, seen)
    if attempt.release_time:
        ran = int(parse_time(verdict.time) - parse_time(attempt.release_time))
        report.update(service_seconds=(report.status.service_seconds or 0) + max(0, ran))


def _suspend(report: Report, seen: Observed) -> Plan:
    message = "runPolicy.suspend is true"
    attempt = report.status.attempt
    if attempt and not attempt.verdict:
        _close(report, attempt, _disrupted(report, reasons.SUSPENDED, message), seen)
    report.update(state="Suspended", active=0, start_time=None)
    report.set(Type.SUSPENDED, True, reasons.SUSPENDED, message)
    busy = (Type.CREATED, Type.SCHEDULED, Type.RUNNING, Type.RESTARTING)
    report.clear(*busy, reason=reasons.SUSPENDED, message=message)
    return Plan(report.status, delete=seen.pods)


def _fail(job: Job, report: Report, seen: Observed, now: float, reason: str, message: str) -> Plan:
    if (attempt := report.status.attempt) and not attempt.verdict:
        _close(report, attempt, _disrupted(report, reason, message), seen)
    return _finish(job, report, seen, now, Type.FAILED, reason, message)


def _finish(
    job: Job, report: Report, seen: Observed, now: float, end: Type, reason: str, message: str
) -> Plan:
    report.update(state=str(end), active=0, completion_time=report.now)
    report.set(end, True, reason, message)
    report.clear(Type.RUNNING, Type.RESTARTING, reason=reason, message="the job has ended")
    return _clean_up(job, report, seen, now)


def _clean_up(job: Job, report: Report, seen: Observed, now: float) -> Plan:
    policy, attempt = job.policy.clean_pod_policy, report.status.attempt
    ended = parse_time(report.status.completion_time or report.now)
    settled = ended + judge.SETTLE_SECONDS
    doomed = [
        pod
        for pod in seen.pods
        if policy == "All"
        or pod.node is None  # it has no logs to keep, and might yet be scheduled
        or (attempt and pod.attempt < attempt.number)
        or (policy == "Running" and _runs_on(pod, now >= settled))
    ]
    times = [settled] if any(pod.has_sidecar for pod in seen.pods) else []
    ttl, expired = job.policy.ttl_seconds_after_finished, False
    if ttl is not None:
        times.append(ended + ttl)
        expired = now >= times[-1]
    later = min((time for time in times if time > now), default=None)
    return Plan(report.status, delete=doomed, delete_job=expired, look_again_at=later)


def _runs_on(pod: Pod, settled: bool) -> bool:
    """On a busy node, a pod's phase can follow its last container's exit by many seconds."""
    return not pod.stopped and (pod.exit is None or (pod.has_sidecar and settled))


def _disrupted(report: Report, reason: str, message: str) -> Verdict:
    return Verdict(outcome="Disrupted", reason=reason, message=message, time=report.now)
