"""Says in the status how far a live attempt has come."""

from collections.abc import Mapping

from paceline_core.api.spec import TrainingJobSpec
from paceline_core.api.status import Attempt, Worker
from paceline_core.api.status import ConditionType as Type
from paceline_operator.model import reasons, roster
from paceline_operator.model.pod import Pod
from paceline_operator.model.status_draft import StatusDraft
from paceline_operator.verdicts import judge

_NAMED = 16
_UNHEARD = "the gang waits for the Paceline scheduler"


def describe(
    draft: StatusDraft, attempt: Attempt, pods: Mapping[int, Pod], spec: TrainingJobSpec
) -> Attempt:
    trainers = enumerate(roster.trainers(attempt, pods))
    workers = [_worker(worker, pods.get(index), spec, draft.now) for index, worker in trainers]
    members = roster.members(workers)
    live = [pods[index] for index in members if index in pods]
    explanation = pods[0].explanation if 0 in pods else ""
    draft.update(active=sum(pod.started and not pod.exit for pod in live))
    if not any(pod.world_size for pod in live) and attempt.regroups is None:
        draft.update(state="Queued")
        draft.set(Type.SCHEDULED, False, reasons.WAITING, explanation or _UNHEARD)
        return attempt
    attempt = draft.update_attempt(
        attempt, workers=workers, release_time=attempt.release_time or draft.now
    )
    obstacle = next((judge.describe_obstacle(p) for p in live if p.obstacle and not p.started), "")
    if not all(worker.node for worker in members.values()):
        draft.update(state="Starting")
        draft.set(Type.SCHEDULED, False, reasons.WAITING, obstacle or "the pods are being bound")
        return attempt
    if explanation or not draft.holds(Type.SCHEDULED):
        draft.set(Type.SCHEDULED, True, reasons.PLACED, explanation or "the pods are bound")
    if not all(pod.started for pod in live):
        draft.update(state="Starting")
        reason = reasons.CANNOT_START if obstacle else reasons.STARTING
        draft.set(Type.RUNNING, False, reason, obstacle or "the containers are starting")
        return attempt
    message = f"{len(members)} of {spec.workers} workers have started"
    if joining := [str(i) for i, each in enumerate(workers) if each.presence and each.release_time]:
        message += f". Still to join: {', '.join(joining[:_NAMED])}"
    elif attempt.short_time:
        message += ". They train on for a while, in case a replacement finds room"
    elif len(members) < spec.workers:
        message += _not_growing(attempt, pods, spec)
    draft.update(state="Running")
    draft.set(Type.RUNNING, True, reasons.WORKERS_RUNNING, message + _idle_gpus(spec))
    draft.clear(Type.RESTARTING, reason=reasons.WORKERS_RUNNING, message=_last_restart(draft))
    return attempt


def _worker(worker: Worker, pod: Pod | None, spec: TrainingJobSpec, now: str) -> Worker:
    if pod is None or pod.uid != worker.uid:
        return worker
    share = worker.share
    if pod.exit and (summary := pod.exit.summary) and summary.ranks:
        processes = max(1, summary.world_size // (pod.world_size or spec.workers))
        mine = (rank.share for rank in summary.ranks if rank.rank // processes == pod.index)
        share = round(sum(mine), 4)
    finished = worker.finished or judge.is_done(worker, pod) or None
    exit_time = worker.exit_time or (now if pod.exit else None)
    fields = {"node": pod.node, "finished": finished, "share": share, "exit_time": exit_time}
    return worker.model_copy(update=fields)


def _not_growing(attempt: Attempt, pods: Mapping[int, Pod], spec: TrainingJobSpec) -> str:
    why = pods[0].not_growing if 0 in pods else ""
    if not why and attempt.quota and len(pods) < spec.workers:
        why = f"the quota {attempt.quota} had no room for more"
    return f". It does not grow, since {why}" if why else ""


def _last_restart(draft: StatusDraft) -> str:
    """Keep saying why it restarted: the pods that showed it are gone."""
    condition = draft.get(Type.RESTARTING)
    return condition.message if condition else ""


def _idle_gpus(spec: TrainingJobSpec) -> str:
    trainer = spec.template.spec.trainer
    plain = trainer.program.startswith("python") and "-m" not in trainer.words
    if plain and spec.processes > 1 and spec.launcher != "mpi":
        return (
            f". Each is meant to run {spec.processes} processes, but its command starts one:"
            " use `torchrun` in place of `python`, unless the script starts the others itself"
        )
    return ""
