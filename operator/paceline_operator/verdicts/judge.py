"""Decides how an attempt ended.

Exit codes alone do not tell: the survivors of a disruption exit with anything, 0 included, and may
do so before the disruption shows. So disruptions are looked for first, and a failure must stand
for a moment before it counts.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from paceline_core.api.status import Attempt, Verdict, Worker
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE, Outcome
from paceline_core.times import format_time, parse_time
from paceline_operator.model import reasons, roster
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod
from paceline_operator.verdicts import bad_nodes, blame
from paceline_operator.verdicts.blame import Cause, Failure

SETTLE_SECONDS = 5
"""How long a failure must stand, in case it is the echo of a disruption or of another failure."""
STUCK_SECONDS = 120
"""How long a gang may hold its devices while the kubelet says that a worker cannot start."""
START_SECONDS = 1800
"""How long a gang may take to start with no error shown. Images of 20 GB exist."""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict | None = None
    troubled: bool = False
    """A worker is failing or cannot start, but has not been for long enough."""
    look_again_at: float | None = None
    worker: int | None = None
    """The index of the worker that the verdict is about, even if its pod has gone."""
    echo: bool = False
    """Those that failed say only that they lost a peer."""


def judge(
    attempt: Attempt,
    pods: Mapping[int, Pod],
    lost_nodes: Container[str],
    job: Job,
    now: float,
) -> Judgement:
    """`pods` are the attempt's, by index. Only the members count."""
    workers = roster.members(roster.trainers(attempt, pods))
    # Before all else, since Kueue stops the pods one by one, and some may have gone.
    if stopped := next((pod for pod in pods.values() if pod.deactivated), None):
        message = stopped.disruption or "Kueue stopped it"
        return Judgement(Cause("Disrupted", reasons.DEACTIVATED, message).verdict(now))
    for index, worker in workers.items():
        if not worker.finished and (why := disruption(index, worker, pods.get(index), lost_nodes)):
            return Judgement(Cause("Disrupted", *why, pods.get(index)).verdict(now), worker=index)
    left = [pods[index] for index, worker in workers.items() if not worker.finished]
    if all(pod.exit and pod.exit.code == 0 for pod in left):
        success = Cause("Succeeded", reasons.WORKERS_SUCCEEDED, _success(len(workers)))
        return Judgement(success.verdict(now))

    since = parse_time(attempt.trouble_time) if attempt.trouble_time else now
    failures = [
        Failure(pod, pod.exit, parse_time(workers[pod.index].exit_time or format_time(now)))
        for pod in left
        if pod.exit and pod.exit.code
    ]
    if not failures:
        return _judge_start(attempt, left, job, since, now)
    gang, culprits = list(pods.values()), blame.culprits(failures)
    if now < since + SETTLE_SECONDS and not _is_settled(left, culprits[0], job):
        return Judgement(troubled=True, look_again_at=since + SETTLE_SECONDS)
    cause = bad_nodes.behind_exit(culprits, gang, job.status, now)
    verdict = (cause or blame.find_cause(culprits, gang, job.policy)).verdict(now)
    echo = culprits[0].is_echo and verdict.reason == reasons.WORKER_FAILED
    return Judgement(verdict, worker=verdict.worker, echo=echo)


def _is_settled(pods: Sequence[Pod], first: Failure, job: Job) -> bool:
    """Once all pods have stopped, no more is to be learned. A last retry still gets its time."""
    plain = not first.is_echo and first.end.script_code != INTERRUPTED_EXIT_CODE
    retried = (job.status.failures or 0) < job.policy.backoff_limit
    return plain and retried and all(pod.stopped for pod in pods)


def _judge_start(
    attempt: Attempt, pods: Sequence[Pod], job: Job, since: float, now: float
) -> Judgement:
    late = [pod for pod in pods if not pod.started]
    if stuck := next((pod for pod in late if pod.obstacle and pod.node), None):
        if now < since + STUCK_SECONDS:
            return Judgement(troubled=True, look_again_at=since + STUCK_SECONDS)
        return Judgement(cannot_start(stuck, pods, job).verdict(now))
    if not late or not attempt.release_time:
        return Judgement()
    if now < (deadline := parse_time(attempt.release_time) + START_SECONDS):
        return Judgement(look_again_at=deadline)
    return Judgement(too_late(late[0]).verdict(now))


def cannot_start(stuck: Pod, pods: Sequence[Pod], job: Job) -> Cause:
    cause = Cause("Failed", reasons.CANNOT_START, describe_obstacle(stuck), stuck)
    if bad_nodes.blocks_start(stuck, pods, job.status):
        return cause._replace(outcome="Disrupted", reason=reasons.NODE_FAILED)
    return cause


def too_late(pod: Pod) -> Cause:
    message = f"{pod.title} did not start in {START_SECONDS} s; see the pod's events"
    return Cause("Failed", reasons.CANNOT_START, message, pod)


def is_done(worker: Worker, pod: Pod | None) -> bool:
    """Its trainer exited with 0 while nothing was wrong with its pod."""
    if pod is None or pod.uid != worker.uid or pod.gone_by or pod.disruption:
        return False
    stopped = pod.outcome in (Outcome.INTERRUPTED, Outcome.LEFT)
    return pod.exit is not None and pod.exit.code == 0 and not stopped


def describe_obstacle(pod: Pod) -> str:
    reason, message = pod.obstacle or ("", "")
    return f"{pod.title} cannot start: {reason}: {message}"


def disruption(
    index: int, worker: Worker, pod: Pod | None, lost_nodes: Container[str]
) -> tuple[str, str] | None:
    if pod is None or pod.uid != worker.uid:
        return reasons.DISRUPTED, f"worker {index} (pod {worker.pod}) was deleted"
    if pod.rejection:
        return reasons.POD_REJECTED, f"{pod.title} was refused by its kubelet: {pod.rejection}"
    if pod.disruption:
        return reasons.DISRUPTED, f"{pod.title} was evicted: {pod.disruption}"
    if pod.gone_by:
        return reasons.DISRUPTED, f"{pod.title} was deleted"
    if pod.node in lost_nodes:
        return reasons.NODE_LOST, f"{pod.title} is on a node that has stopped reporting"
    if pod.outcome == Outcome.INTERRUPTED:
        return reasons.DISRUPTED, f"{pod.title} stopped because a worker was told to"
    if pod.outcome == Outcome.LEFT:
        how = "left without being seen to train" if worker.presence else "has left the others"
        return reasons.WORKER_LEFT, f"{pod.title} {how}"
    return None


def _success(count: int) -> str:
    return "the worker exited with 0" if count == 1 else f"all {count} workers exited with 0"
