"""Keeps a job's steps in its status, and notices when they stop."""

from collections.abc import Iterable, Mapping

from paceline_core.api.status import Attempt, Progress, Verdict
from paceline_core.times import parse_time
from paceline_operator import reasons
from paceline_operator.pod import Live, Pod
from paceline_operator.report import Report

REFRESH_SECONDS = 30
"""Progress alone rewrites a status no more often than this."""


def record_summaries(report: Report, pods: Iterable[Pod]) -> None:
    summaries = (pod.exit.summary for pod in pods if pod.exit and pod.exit.summary)
    last = max(summaries, key=lambda each: (each.saved_step or 0, each.step or 0), default=None)
    old = report.status.progress or Progress()
    if last and last.step is not None and (last.saved_step or 0) >= (old.saved_step or 0):
        report.update(progress=_progress(last.step, last.total_steps, last.saved_step, None))


def record_live(report: Report, attempt: Attempt, live: Mapping[str, Live], now: float) -> Attempt:
    workers = attempt.workers or []
    first = live.get(workers[0].pod) if workers else None
    if first is None or not first.step:
        return attempt
    if attempt.step_time and (
        now < parse_time(attempt.step_time) + REFRESH_SECONDS or not _has_moved(report, first)
    ):
        return attempt
    report.update(
        progress=_progress(first.step, first.total_steps, first.saved_step, first.step_seconds)
    )
    shares = [live[w.pod].share if w.pod in live else None for w in workers]
    workers = [
        worker if share is None else worker.model_copy(update={"share": round(min(share, 1), 4)})
        for worker, share in zip(workers, shares, strict=True)
    ]
    return report.update_attempt(attempt, workers=workers, step_time=report.now)


def stall(
    report: Report, attempt: Attempt, live: Mapping[str, Live], limit: int | None, now: float
) -> Verdict | None:
    """Only on Prometheus's word: the first worker's step is the same, or it does not answer."""
    if limit is None or attempt.step_time is None or not attempt.workers:
        return None
    first = live.get(attempt.workers[0].pod)
    overdue = now >= parse_time(attempt.step_time) + limit
    if first is None or not overdue or _has_moved(report, first):
        return None
    if first.step is None and first.up != 0:  # the answer lacks the step
        return None
    step = (report.status.progress or Progress()).step
    message = f"no step after step {step} for progressDeadlineSeconds ({limit})"
    return Verdict(outcome="Failed", reason=reasons.STALLED, message=message, time=report.now)


def _has_moved(report: Report, first: Live) -> bool:
    return first.step is not None and first.step != (report.status.progress or Progress()).step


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
