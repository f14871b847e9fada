"""Keeps a job's steps in its status, and notices when they stop."""

from collections.abc import Mapping, Sequence

from paceline_core.api.status import Attempt, Progress, Worker
from paceline_core.contract.worker import Outcome, Summary
from paceline_core.measurements import WorkerMeasurement
from paceline_core.times import parse_time
from paceline_operator.model import reasons, roster
from paceline_operator.model.pod import Pod
from paceline_operator.model.status_draft import StatusDraft
from paceline_operator.verdicts.blame import Cause
from paceline_operator.verdicts.judge import Judgement

REFRESH_SECONDS = 30
"""Progress alone rewrites a status no more often than this."""


def record_summaries(draft: StatusDraft, pods: Sequence[Pod]) -> None:
    summaries = [pod.exit.summary for pod in pods if pod.exit and pod.exit.summary]
    if any(pod.index == 0 and pod.started and not pod.exit for pod in pods):
        # The first worker may go on after the others have finished, and reports for itself.
        summaries = [each for each in summaries if each.outcome != Outcome.FINISHED]
    last = max(summaries, key=lambda each: (each.saved_step or 0, each.step or 0), default=None)
    old = draft.status.progress or Progress()
    if last and last.step is not None and (last.saved_step or 0) >= (old.saved_step or 0):
        draft.update(progress=_progress(last.step, last.total_steps, last.saved_step, None))


def furthest_summary(pods: Sequence[Pod]) -> Summary | None:
    """Of those that have a step or metrics. At the same step, the first worker's."""
    summaries = (pod.exit.summary for pod in pods if pod.exit and pod.exit.summary)
    stepped = (each for each in summaries if each.step is not None or each.metrics)
    return max(stepped, key=lambda each: (each.step or 0, -each.rank), default=None)


def watch(
    draft: StatusDraft,
    attempt: Attempt,
    pods: Mapping[int, Pod],
    live: Mapping[str, WorkerMeasurement],
    limit: int | None,
    now: float,
) -> Judgement:
    """Record the steps of an attempt in which nothing has failed, and end it if they stop."""
    if not (workers := roster.members(attempt.workers)):
        return Judgement()
    first = _reporter(list(workers.values()), live)
    if not first.exit_time:
        attempt = _record_live(draft, attempt, first, live, now)
    exits = [worker.exit_time for worker in workers.values() if worker.exit_time]
    signs_of_life = [*exits, attempt.step_time] if attempt.step_time else exits
    if limit is None or not signs_of_life:
        return Judgement()
    if now < (deadline := parse_time(max(signs_of_life)) + limit):
        return Judgement(look_again_at=deadline if exits else None)  # each reading brings a look
    if attempt.step_time and not first.exit_time and not _has_stopped(draft, live.get(first.pod)):
        return Judgement()
    within = f"progressDeadlineSeconds ({limit})"
    if not exits:
        message = f"no step after step {(draft.status.progress or Progress()).step} for {within}"
        return Judgement(Cause("Failed", reasons.STALLED, message).verdict(now))
    pod = next(pods[i] for i, w in workers.items() if not (w.exit_time or w.finished))
    message = (
        f"{len(exits)} of {len(workers)} workers have exited, but {pod.title} neither"
        f" exited nor reported a step for {within}"
    )
    return Judgement(Cause("Failed", reasons.STALLED, message, pod).verdict(now))


def _reporter(members: Sequence[Worker], live: Mapping[str, WorkerMeasurement]) -> Worker:
    """The lowest that trains serves the job's series. One that hangs may have been dropped."""
    stepping = (each for each in members if each.pod in live and live[each.pod].step is not None)
    return next(stepping, members[0])


def _record_live(
    draft: StatusDraft,
    attempt: Attempt,
    reporter: Worker,
    live: Mapping[str, WorkerMeasurement],
    now: float,
) -> Attempt:
    workers, first = attempt.workers or [], live.get(reporter.pod)
    if first is None or not first.step:
        return attempt
    if attempt.step_time and (
        now < parse_time(attempt.step_time) + REFRESH_SECONDS or not _has_moved(draft, first)
    ):
        return attempt
    draft.update(
        progress=_progress(first.step, first.total_steps, first.saved_step, first.step_seconds)
    )
    shares = [live[w.pod].share if w.pod in live and not w.presence else None for w in workers]
    workers = [
        worker if share is None else worker.model_copy(update={"share": round(min(share, 1), 4)})
        for worker, share in zip(workers, shares, strict=True)
    ]
    return draft.update_attempt(attempt, workers=workers, step_time=draft.now)


def _has_stopped(draft: StatusDraft, first: WorkerMeasurement | None) -> bool:
    """Only on Prometheus's word: the first worker's step is the same, or it does not answer."""
    if first is None or _has_moved(draft, first):
        return False
    return first.step is not None or first.up == 0


def _has_moved(draft: StatusDraft, first: WorkerMeasurement) -> bool:
    return first.step is not None and first.step != (draft.status.progress or Progress()).step


def _progress(
    step: float, total: float | None, saved: float | None, seconds: float | None
) -> Progress:
    return Progress(
        step=int(step),
        total_steps=int(total) if total else None,
        saved_step=None if saved is None else int(saved),
        done=f"{min(100, int(100 * step / total))}%" if total and total >= 1 else None,
        seconds_left=int(min(max(0, total - step) * seconds, 1e15)) if total and seconds else None,
    )
