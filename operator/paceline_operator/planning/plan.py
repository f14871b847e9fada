"""What a job needs next: records in, decisions out, the clock passed in.

The status must be stored before anything else in a plan is carried out. An operator that dies in
between then decides the same again, and no verdict is lost with the pods that showed it.
"""

from collections.abc import Mapping
from dataclasses import replace

from paceline_core.api.spec import TrainingJobSpec
from paceline_core.api.status import Attempt, TrainingJobStatus, Verdict
from paceline_core.api.status import ConditionType as Type
from paceline_core.times import parse_time
from paceline_operator.model import history, reasons, roster
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod
from paceline_operator.model.status_draft import StatusDraft
from paceline_operator.planning import (
    attempt_state,
    membership,
    progress,
    sizing,
    succession,
    summaries,
    time_limits,
)
from paceline_operator.planning.records import Observed, Plan
from paceline_operator.verdicts import judge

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
_SUSPENDING = reasons.IDLE, reasons.DEACTIVATED
_AWAITED_SECONDS = 5


def plan(job: Job, seen: Observed, now: float) -> Plan:
    draft = StatusDraft(job.status, now)
    if job.status.observed_generation is None:
        draft.update(folder=job.own_folder)
    draft.update(observed_generation=job.generation)
    summaries.record(draft, seen)
    if job.status.completion_time:
        decided = _clean_up(job, draft, seen, now)
    elif job.policy.cancel:
        decided = _fail(job, draft, seen, now, reasons.CANCELLED, "the job was cancelled")
    else:
        decided = _suspend(draft, seen) if job.policy.suspend else _run(job, draft, seen, now)
    doomed = [pod for pod in decided.delete if not pod.gone_by]
    return replace(
        decided,
        delete=doomed,
        grace_seconds=_grace(job, decided.status),
        abandoned_groups=_abandoned_groups(job, seen),
    )


def _abandoned_groups(job: Job, seen: Observed) -> list[str]:
    """Once the workers that can save have ended: until then, they use the quota."""
    grouped = [pod for pod in seen.pods if pod.in_kueue and not pod.stopped]
    stuck = {pod.attempt for pod in grouped if pod.gone_by and pod.node in seen.lost_nodes}
    alive = {pod.attempt for pod in grouped if pod.node and pod.node not in seen.lost_nodes}
    return [job.gang_name(attempt) for attempt in sorted(stuck - alive)]


def _grace(job: Job, status: TrainingJobStatus) -> int | None:
    verdict = status.attempt.verdict if status.attempt else None
    if verdict is None or not (verdict.outcome == "Failed" or verdict.reason in _PEER_IS_GONE):
        return None
    saves = job.place and status.progress and verdict.reason in _PEER_EXITED
    grace = _SAVING_GRACE_SECONDS if saves else _HOPELESS_GRACE_SECONDS
    own = job.spec.template.spec.termination_grace_period_seconds if job.spec else None
    return grace if own is None or own > grace else None


def _run(job: Job, draft: StatusDraft, seen: Observed, now: float) -> Plan:
    draft.clear(Type.SUSPENDED, reason=reasons.RESUMED, message="the job was resumed")
    if obstacle := succession.obstacle(job, seen.predecessor):
        if obstacle.final:
            return _fail(job, draft, seen, now, reasons.PREDECESSOR_FAILED, obstacle.message)
        draft.update(state="Pending", active=0)
        draft.set(Type.CREATED, False, reasons.AWAITING_JOB, obstacle.message)
        return Plan(draft.status)
    draft.update(start_time=draft.status.start_time or draft.now)
    if job.spec is None:
        return _fail(job, draft, seen, now, reasons.INVALID_SPEC, job.mistake)
    if seen.rival:
        return _fail(job, draft, seen, now, reasons.CHECKPOINT_IN_USE, seen.rival)
    decided = _advance(job, job.spec, draft, seen, now)
    deadline = min(time_limits.deadlines(job.policy, seen.team, decided.status, now), default=None)
    if deadline is None or decided.status.completion_time:
        return decided
    if now >= deadline.at:
        return _fail(job, draft, seen, now, deadline.reason, deadline.message)
    return replace(decided, look_again_at=min(deadline.at, decided.look_again_at or deadline.at))


def _advance(
    job: Job, spec: TrainingJobSpec, draft: StatusDraft, seen: Observed, now: float
) -> Plan:
    attempt = draft.status.attempt
    last = attempt.verdict if attempt else None
    if _cause_to_suspend(draft):
        return Plan(draft.status, delete=seen.pods, suspend=True)
    if last and (wait := _wait_to_restart(draft, last, seen, now)):
        return Plan(draft.status, delete=seen.pods, look_again_at=wait)
    if attempt is None or attempt.verdict:
        attempt = Attempt(number=attempt.number + 1 if attempt else 0, spec_digest=job.digest)
        draft.update(attempt=attempt, state="Pending", active=0)
    pods = roster.current(attempt, seen.pods)
    if attempt.spec_digest != job.digest and membership.may_scale(job, spec, attempt, seen):
        attempt = membership.scale(job, spec, draft)
        pods = roster.current(attempt, seen.pods)
    if attempt.spec_digest != job.digest:
        changed = _disrupted(draft, reasons.SPEC_CHANGED, "the spec was changed")
        return _conclude(job, draft, attempt, changed, seen, now)
    if attempt.workers is None and not sizing.is_whole(spec, attempt, pods):
        return _create(job, spec, draft, attempt, pods, seen, now)
    attempt = sizing.record_workers(draft, spec, attempt, pods)
    if seen.give_way and not attempt.release_time and not any(p.world_size for p in pods.values()):
        withdrawn = _disrupted(draft, reasons.WITHDRAWN, seen.give_way)
        return _conclude(job, draft, attempt, withdrawn, seen, now)
    attempt = membership.observe(draft, attempt, seen)
    attempt_state.describe(draft, attempt, roster.current(attempt, seen.pods), spec)
    found = _judge(job, spec, draft, seen, now)
    attempt = draft.attempt
    if found.verdict:
        return _conclude(job, draft, attempt, found.verdict, seen, now)
    if attempt.regroups is not None:  # some may just have been given up
        attempt_state.describe(draft, attempt, roster.current(attempt, seen.pods), spec)
    stale = [pod for pod in seen.pods if pod.attempt < attempt.number]
    newcomers, due = membership.wanted(draft, spec, seen, now)
    return Plan(
        draft.status,
        add_spare=sizing.next_spare(draft.status, spec, pods),
        newcomers=newcomers,
        delete=[*stale, *membership.needless(attempt, seen.pods, now)],
        look_again_at=min(filter(None, (found.look_again_at, due)), default=None),
    )


def _judge(
    job: Job, spec: TrainingJobSpec, draft: StatusDraft, seen: Observed, now: float
) -> judge.Judgement:
    """By the pods, and then by the steps and the GPUs of an attempt in which nothing has failed."""
    found, attempt = membership.review(job, draft, seen, now), draft.attempt
    pods = roster.current(attempt, seen.pods)
    trouble_time = (attempt.trouble_time or draft.now) if found.troubled else None
    attempt = draft.update_attempt(attempt, trouble_time=trouble_time)
    if found.verdict or found.troubled:
        return found
    limit = job.policy.progress_deadline_seconds
    stalled = progress.watch(draft, attempt, pods, seen.live, limit, now)
    short = membership.watch_size(draft, spec, seen, now)
    attempt, workers = draft.attempt, list(pods.values())
    idle = time_limits.watch_idle(draft, attempt, spec, workers, seen.idle_nodes, seen.team, now)
    looks = filter(None, (found.look_again_at, stalled.look_again_at, short.look_again_at))
    return judge.Judgement(
        stalled.verdict or short.verdict or idle, look_again_at=min(looks, default=None)
    )


def _create(
    job: Job,
    spec: TrainingJobSpec,
    draft: StatusDraft,
    attempt: Attempt,
    pods: Mapping[int, Pod],
    seen: Observed,
    now: float,
) -> Plan:
    """All of the gang's pods, or none: a part would hold quota that another job could use."""
    if any(pod.world_size for pod in pods.values()):
        # The scheduler releases only whole gangs, so the missing pod did exist.
        verdict = _disrupted(draft, reasons.DISRUPTED, "a worker was deleted as the gang started")
        return _conclude(job, draft, attempt, verdict, seen, now)
    if seen.give_way:
        draft.set(Type.CREATED, False, reasons.WITHDRAWN, seen.give_way)
        return Plan(draft.status, delete=seen.pods)
    if refusal := seen.refusal:
        if refusal.final:
            return _fail(job, draft, seen, now, reasons.INVALID_SPEC, refusal.message)
        if refusal.allowance:
            attempt = sizing.shrink(draft, spec, attempt, refusal.allowance)
        draft.set(Type.CREATED, False, refusal.reason, refusal.message)
        if now < refusal.retry_at:
            return Plan(draft.status, delete=seen.pods, look_again_at=refusal.retry_at)
    if outsized := sizing.outsized(spec, attempt, pods):
        return Plan(draft.status, delete=outsized)
    wanted = range(attempt.size or spec.workers)
    return Plan(draft.status, create=[index for index in wanted if index not in pods])


def _wait_to_restart(
    draft: StatusDraft, verdict: Verdict, seen: Observed, now: float
) -> float | None:
    """Until the back-off has passed, and the old workers have saved and gone."""
    until = parse_time(verdict.time) + history.backoff_seconds(draft.status)
    for pod in seen.pods:
        # A pod that has stopped holds nothing, however long its kubelet takes to remove it.
        if not (pod.stopped and pod.gone_by) and pod.node not in seen.lost_nodes:
            until = max(until, (pod.gone_by or now) + _LINGER_SECONDS)
    return until if until > now else None


def _conclude(
    job: Job, draft: StatusDraft, attempt: Attempt, verdict: Verdict, seen: Observed, now: float
) -> Plan:
    _close(draft, attempt, verdict, seen)
    if verdict.outcome == "Succeeded":
        return _finish(job, draft, seen, now, Type.SUCCEEDED, verdict.reason, verdict.message)
    if verdict.outcome == "Failed":
        failures = (draft.status.failures or 0) + 1
        draft.update(failures=failures)
        if failures > job.policy.backoff_limit or verdict.reason == reasons.FINAL_EXIT_CODE:
            return _fail(job, draft, seen, now, verdict.reason, verdict.message)
    draft.update(state="Restarting", active=0)
    draft.set(Type.RESTARTING, True, verdict.reason, verdict.message)
    ended = f"attempt {attempt.number} has ended"
    draft.clear(Type.SCHEDULED, Type.RUNNING, reason=verdict.reason, message=ended)
    if _cause_to_suspend(draft):
        return Plan(draft.status, delete=seen.pods, suspend=True)
    wait = _wait_to_restart(draft, verdict, seen, now)
    return Plan(draft.status, delete=seen.pods, look_again_at=wait or now)


def _close(draft: StatusDraft, attempt: Attempt, verdict: Verdict, seen: Observed) -> None:
    draft.update_attempt(attempt, verdict=verdict, trouble_time=None, short_time=None)
    summaries.record(draft, seen)
    if attempt.release_time:
        ran = int(parse_time(verdict.time) - parse_time(attempt.release_time))
        draft.update(service_seconds=(draft.status.service_seconds or 0) + max(0, ran))


def _cause_to_suspend(draft: StatusDraft) -> Verdict | None:
    """A verdict that suspends the job, unless the job has been suspended since."""
    attempt = draft.status.attempt
    verdict = attempt.verdict if attempt and draft.status.state == "Restarting" else None
    return verdict if verdict and verdict.reason in _SUSPENDING else None


def _suspend(draft: StatusDraft, seen: Observed) -> Plan:
    message = "runPolicy.suspend is true"
    if cause := _cause_to_suspend(draft):
        draft.set(Type.SUSPENDED, True, cause.reason, cause.message)
    attempt = draft.status.attempt
    if attempt and not attempt.verdict:
        _close(draft, attempt, _disrupted(draft, reasons.SUSPENDED, message), seen)
    draft.update(state="Suspended", active=0, start_time=None)
    if not draft.holds(Type.SUSPENDED):
        draft.set(Type.SUSPENDED, True, reasons.SUSPENDED, message)
    busy = (Type.CREATED, Type.SCHEDULED, Type.RUNNING, Type.RESTARTING)
    draft.clear(*busy, reason=reasons.SUSPENDED, message=message)
    return Plan(draft.status, delete=seen.pods)


def _fail(
    job: Job, draft: StatusDraft, seen: Observed, now: float, reason: str, message: str
) -> Plan:
    if (attempt := draft.status.attempt) and not attempt.verdict:
        _close(draft, attempt, _disrupted(draft, reason, message), seen)
    return _finish(job, draft, seen, now, Type.FAILED, reason, message)


def _finish(
    job: Job, draft: StatusDraft, seen: Observed, now: float, end: Type, reason: str, message: str
) -> Plan:
    draft.update(state=str(end), active=0, completion_time=draft.now)
    draft.set(end, True, reason, message)
    busy = Type.RUNNING, Type.RESTARTING, Type.SUSPENDED
    draft.clear(*busy, reason=reason, message="the job has ended")
    return _clean_up(job, draft, seen, now)


def _clean_up(job: Job, draft: StatusDraft, seen: Observed, now: float) -> Plan:
    policy, attempt = job.policy.clean_pod_policy, draft.status.attempt
    failed = draft.get(Type.FAILED)
    out_of_time = failed is not None and failed.reason == reasons.TIME_LIMIT_EXCEEDED
    if policy == "None" and (job.policy.cancel or out_of_time):
        policy = "Running"
    ended = parse_time(draft.status.completion_time or draft.now)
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
    if ttl is not None and not job.owns_outputs:
        times.append(ended + ttl)
        expired = now >= times[-1]
    if expired and seen.awaited:
        expired = False
        times.append(now + _AWAITED_SECONDS)
    later = min((time for time in times if time > now), default=None)
    return Plan(draft.status, delete=doomed, delete_job=expired, look_again_at=later)


def _runs_on(pod: Pod, settled: bool) -> bool:
    """On a busy node, a pod's phase can follow its last container's exit by many seconds."""
    return not pod.stopped and (pod.exit is None or (pod.has_sidecar and settled))


def _disrupted(draft: StatusDraft, reason: str, message: str) -> Verdict:
    return Verdict(outcome="Disrupted", reason=reason, message=message, time=draft.now)
