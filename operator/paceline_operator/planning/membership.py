"""Workers that leave and join within an attempt, while the others train on.

Once a script has said that it can regroup, every index that nobody holds gets a newcomer. That
pod waits behind the gate until the scheduler has room for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from paceline_core.api.spec import TrainingJobSpec
from paceline_core.api.status import Attempt, Verdict, Worker
from paceline_core.measurements import WorkerMeasurement
from paceline_core.times import parse_time
from paceline_operator.model import departures, reasons, roster
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod
from paceline_operator.model.roster import Newcomer
from paceline_operator.model.status_draft import StatusDraft
from paceline_operator.planning import moves
from paceline_operator.planning.records import Observed
from paceline_operator.verdicts import alone, judge
from paceline_operator.verdicts.blame import Cause
from paceline_operator.verdicts.judge import Judgement

ROOM_SECONDS = 60
"""How long a gang that lacks workers trains on while their replacements have no node."""
JOIN_SECONDS = 600
"""How long it does so in all."""


def observe(draft: StatusDraft, attempt: Attempt, seen: Observed) -> Attempt:
    """Record whether the gang can regroup, its newcomers, and which of them have joined."""
    if not attempt.release_time:
        return attempt
    own = [pod for pod in seen.pods if pod.attempt == attempt.number]
    members = roster.members(attempt.workers).values()
    said = (seen.live[worker.pod].regroups for worker in members if worker.pod in seen.live)
    gauge = next((each for each in said if each is not None), None)
    if gauge is not None and (gauge or attempt.regroups) and all(pod.in_place for pod in own):
        attempt = draft.update_attempt(attempt, regroups=bool(gauge))
    if attempt.regroups is None:
        return attempt
    for move in moves.of(attempt, own):
        new = move.successor
        if new and new.started and (move.has_left or _trains(seen.live.get(new.name))):
            _take_over(draft, move.old, new)
    attempt = draft.attempt
    for pod in sorted(own, key=lambda pod: (pod.index, pod.generation)):
        is_next = pod.generation == _next_generation(attempt, pod.index)
        if is_next and _is_vacant(attempt, pod.index):
            attempt = _put(draft, pod.index, _listed(pod, presence="Joining"))
    pods = roster.current(attempt, own)
    workers = [
        _followed(draft, index, worker, pods.get(index), seen.live.get(worker.pod))
        for index, worker in enumerate(attempt.workers or ())
    ]
    return draft.update_attempt(attempt, workers=workers)


def may_scale(job: Job, spec: TrainingJobSpec, attempt: Attempt, seen: Observed) -> bool:
    """The pods state the gang's least size, and Kueue's its size, and neither can change."""
    is_elastic = spec.min_workers and spec.workers > 1 and not any(p.in_kueue for p in seen.pods)
    stay = [index for index in roster.members(attempt.workers) if index < spec.workers]
    return bool(job.is_scaled and is_elastic and attempt.regroups and stay)


def scale(job: Job, spec: TrainingJobSpec, draft: StatusDraft) -> Attempt:
    """The workers past the new number leave. New indices get newcomers, as any vacant one does."""
    message = f"the job was scaled to {spec.workers} workers"
    verdict = Cause("Disrupted", reasons.SPEC_CHANGED, message).verdict(parse_time(draft.now))
    for index, worker in enumerate(draft.attempt.workers or ()):
        if index >= spec.workers and worker.presence:
            _put(draft, index, _absent(worker))
        elif index >= spec.workers:
            _give_up(draft, index, verdict)
    return draft.update_attempt(draft.attempt, spec_digest=job.digest)


def _take_over(draft: StatusDraft, old: Pod, new: Pod) -> None:
    moved = Cause("Disrupted", reasons.MOVED, f"{old.title} was moved to {new.node}", old)
    _give_up(draft, old.index, moved.verdict(parse_time(draft.now)))
    _put(draft, new.index, _listed(new, release_time=draft.now))
    departures.record_return(draft, new.index)


def _listed(pod: Pod, **fields: Any) -> Worker:
    return Worker(pod=pod.name, uid=pod.uid, generation=pod.generation, **fields)


def _followed(
    draft: StatusDraft, index: int, worker: Worker, pod: Pod | None, said: WorkerMeasurement | None
) -> Worker:
    fields: dict[str, Any] = {}
    if worker.presence == "Joining":
        if pod and pod.world_size:
            fields["release_time"] = worker.release_time or draft.now
        elif not worker.release_time and (not pod or pod.gone_by):
            return _absent(worker)  # it never ran, so it is no departure
    if pod is None:
        return worker
    if worker.presence and ((pod.started and _trains(said)) or judge.is_done(worker, pod)):
        fields["presence"] = None
        departures.record_return(draft, index)
    if worker.presence:
        troubled = bool(pod.obstacle and pod.node and not pod.started)
    else:
        troubled = worker.share is not None and said is not None and said.up == 0
    fields["trouble_time"] = (worker.trouble_time or draft.now) if troubled else None
    return worker.model_copy(update=fields)


def _trains(said: WorkerMeasurement | None) -> bool:
    """A newcomer serves no series until it has joined."""
    return said is not None and (said.share is not None or said.step is not None)


def review(job: Job, draft: StatusDraft, seen: Observed, now: float) -> Judgement:
    """Give up each worker that the others can do without. A verdict is the whole attempt's."""
    looks = _review_newcomers(job, draft, seen, now)
    if looks.verdict:
        return looks
    while True:
        attempt = draft.attempt
        pods = roster.current(attempt, seen.pods)
        found = judge.judge(attempt, pods, seen.lost_nodes, job, now)
        if not found.verdict and (silent := alone.judge_silence(attempt, pods, now)).verdict:
            found = silent
        if not (verdict := found.verdict):
            times = filter(None, (found.look_again_at, looks.look_again_at))
            return replace(found, look_again_at=min(times, default=None))
        if verdict.outcome == "Succeeded" and 0 not in roster.members(attempt.workers):
            return _without_first(pods, now)
        origin, index = alone.origin(found, draft.status, now), found.worker
        goes_on = index is not None and (
            index not in roster.members(attempt.workers)
            or alone.others_go_on(attempt, index, pods, seen.lost_nodes)
        )
        if origin and (found.echo or not goes_on):
            return Judgement(departures.retract(draft, origin))
        if origin and origin.outcome == "Failed":
            verdict = verdict.model_copy(update={"outcome": "Disrupted"})
        if index is None or not goes_on or not alone.is_affordable(verdict, draft.status, job):
            return found
        _give_up(draft, index, verdict)


def _review_newcomers(job: Job, draft: StatusDraft, seen: Observed, now: float) -> Judgement:
    attempt, looks = draft.attempt, []
    pods = roster.current(attempt, seen.pods)
    for index, worker in enumerate(attempt.workers or ()):
        if worker.presence != "Joining" or not worker.release_time:
            continue
        # The members' own verdict follows.
        if (pod := pods.get(index)) and pod.with_gang:
            continue
        found = alone.judge_newcomer(index, worker, pods, seen.lost_nodes, job, now)
        if not (verdict := found.verdict):
            looks.append(found.look_again_at)
            continue
        if _is_ending(draft):
            verdict = verdict.model_copy(update={"outcome": "Disrupted"})
        if not alone.is_affordable(verdict, draft.status, job):
            return found
        _give_up(draft, index, verdict)
    return Judgement(look_again_at=min(filter(None, looks), default=None))


def _without_first(pods: Mapping[int, Pod], now: float) -> Judgement:
    """The others have succeeded, but what a script does at its end is usually worker 0's to do."""
    if 0 in pods and pods[0].started and not pods[0].exit:
        return Judgement()  # it may have joined since the last reading
    message = "the other workers came to the end without worker 0"
    return Judgement(Cause("Disrupted", reasons.TOO_FEW_WORKERS, message).verdict(now))


def watch_size(draft: StatusDraft, spec: TrainingJobSpec, seen: Observed, now: float) -> Judgement:
    """End an attempt that has lacked workers for too long. It then saves, and queues whole."""
    attempt = draft.attempt
    workers, least = attempt.workers or [], spec.min_workers or spec.workers

    def suffice(indices: set[int]) -> bool:
        return 0 in indices and len(indices) >= least

    members, pods = set(roster.members(workers)), roster.current(attempt, seen.pods)
    short = attempt.regroups is not None and not suffice(members) and not _is_ending(draft)
    since = (attempt.short_time or draft.now) if short else None
    if since != attempt.short_time:
        draft.update_attempt(attempt, short_time=since)
    if since is None:
        return Judgement()
    # Without readings, nobody can tell whether a newcomer that runs has joined.
    heard = any(_trains(seen.live.get(workers[index].pod)) for index in members)
    if not heard and suffice(members | {index for index, pod in pods.items() if pod.started}):
        return Judgement()
    placed = suffice(members | {index for index, pod in pods.items() if pod.world_size})
    limit = JOIN_SECONDS if placed else ROOM_SECONDS
    if now < (deadline := parse_time(since) + limit):
        return Judgement(look_again_at=deadline)
    message = f"no replacement {'joined' if placed else 'found room'} within {limit} s"
    if gone := departures.unreplaced(draft.status):
        message += f", after {gone[-1].message}"
    return Judgement(Cause("Disrupted", reasons.TOO_FEW_WORKERS, message).verdict(now))


def wanted(
    draft: StatusDraft, spec: TrainingJobSpec, seen: Observed, now: float
) -> tuple[list[Newcomer], float | None]:
    """The newcomers to create now, and when to look again."""
    attempt = draft.attempt
    own = [pod for pod in seen.pods if pod.attempt == attempt.number]
    size = roster.first_size(own)
    if attempt.regroups is None or not size or _is_ending(draft):
        return [], None
    made = {(pod.index, pod.generation) for pod in own}
    # Kueue deletes a pod that its group has no place for.
    counted = {pod.index for pod in own if pod.in_kueue and not pod.stopped}
    due, later = [], []
    for index in range(spec.workers):
        generation = _next_generation(attempt, index)
        listed = index < len(attempt.workers or ())
        if (listed and not _is_vacant(attempt, index)) or (index, generation) in made:
            continue
        if (at := departures.replace_at(draft.status, index)) > now:
            later.append(at)
        elif index not in counted:
            due.append(Newcomer(index, generation, size))
    for move in moves.of(attempt, own):
        if move.lacks_successor(now):
            due.append(Newcomer(move.old.index, move.old.generation + 1, size))
        if move.ends_at > now:
            later.append(move.ends_at)
    return due, min(later, default=None)


def needless(attempt: Attempt, pods: Sequence[Pod], now: float) -> list[Pod]:
    """Spares, which cannot join, and pods that were given up. The last to stop keeps its log."""
    if attempt.regroups is None:
        return []
    workers = attempt.workers or []

    def goes(pod: Pod) -> bool:
        if pod.index >= len(workers):
            return not pod.generation
        worker = workers[pod.index]
        behind = (worker.generation or 0) - pod.generation
        given_up = behind > 0 or (behind == 0 and worker.presence == "Absent")
        return given_up and not (pod.stopped and behind <= 1)

    late = [m.successor for m in moves.of(attempt, pods) if m.successor and now >= m.ends_at]
    return [pod for pod in pods if pod.attempt == attempt.number and goes(pod)] + late


def _is_ending(draft: StatusDraft) -> bool:
    progress, members = draft.status.progress, roster.members(draft.attempt.workers)
    done = bool(progress and progress.total_steps and progress.step == progress.total_steps)
    return (done and 0 in members) or any(worker.finished for worker in members.values())


def _give_up(draft: StatusDraft, index: int, verdict: Verdict) -> None:
    attempt = draft.attempt
    worker = (attempt.workers or [])[index]
    departures.record(
        draft, attempt.number, index, verdict.model_copy(update={"node": worker.node})
    )
    _put(draft, index, _absent(worker))


def _absent(worker: Worker) -> Worker:
    return Worker(pod=worker.pod, uid=worker.uid, generation=worker.generation, presence="Absent")


def _is_vacant(attempt: Attempt, index: int) -> bool:
    """The list has no gaps, so a new index must follow the last."""
    workers = attempt.workers or []
    return workers[index].presence == "Absent" if index < len(workers) else index == len(workers)


def _next_generation(attempt: Attempt, index: int) -> int:
    workers = attempt.workers or []
    return (workers[index].generation or 0) + 1 if index < len(workers) else 1


def _put(draft: StatusDraft, index: int, worker: Worker) -> Attempt:
    attempt = draft.attempt
    return draft.update_attempt(attempt, workers=roster.with_worker(attempt, index, worker))
