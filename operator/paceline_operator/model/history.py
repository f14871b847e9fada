"""The attempts that have ended, and how long they make the next one wait."""

from collections.abc import Sequence
from typing import Any

from paceline_core.api.status import Attempt, PastAttempt, Progress, TrainingJobStatus, Verdict
from paceline_core.contract.worker import Summary
from paceline_core.measurements import even_step_seconds
from paceline_core.times import parse_time
from paceline_operator.model import reasons
from paceline_operator.model.status_draft import StatusDraft

LENGTH = 10
HEALTHY_SECONDS = 600
"""An attempt that ran this long was no part of a loop, as for a kubelet's own back-off."""
_MAX_NODES, _MAX_MESSAGE = 16, 600
_BY_REQUEST = (reasons.SUSPENDED, reasons.SPEC_CHANGED, reasons.WITHDRAWN)
_FIGURES = {"step", "loss", "metrics", "step_seconds", "even_step_seconds"}
_FIRST_WAIT, _LONGEST_WAIT = 5, 300
# Such an attempt has held its nodes for minutes, and done nothing with them.
_FIRST_WAIT_TO_START = 60
# A drain or a preemption can well hit the gang that follows it, too.
_DISRUPTIONS_WITHOUT_WAIT = 2


def record(draft: StatusDraft, attempt: Attempt, verdict: Verdict, summary: Summary | None) -> None:
    """Add the attempt, or bring it up to date: its workers may still save after the verdict."""
    history = draft.status.history or []
    earlier = [each for each in history if each.number < attempt.number]
    progress = draft.status.progress or Progress()
    saved = progress.saved_step or (earlier[-1].saved_step if earlier else None)
    before = next((each for each in history if each.number == attempt.number), None)
    lost = before.steps_lost if before else None
    # Otherwise the progress is an earlier attempt's.
    if (summary or attempt.step_time or lost is not None) and progress.step is not None:
        lost = max(0, progress.step - (saved or 0))
    nodes = dict.fromkeys(worker.node for worker in attempt.workers or () if worker.node)
    entry = PastAttempt(
        number=attempt.number,
        start_time=attempt.release_time,
        end_time=verdict.time,
        nodes=list(nodes)[:_MAX_NODES] or None,
        outcome=verdict.outcome,
        reason=verdict.reason,
        message=shorten(verdict.message),
        worker=verdict.worker,
        node=verdict.node,
        saved_step=saved,
        steps_lost=None if verdict.outcome == "Succeeded" else lost,
        **_figures(summary, before),
    )
    draft.update(history=[*earlier, entry][-LENGTH:])


def _figures(summary: Summary | None, before: PastAttempt | None) -> dict[str, Any]:
    """The pods go one by one, so what is stored stays unless a summary adds to it."""
    kept = before.model_dump(include=_FIGURES, exclude_none=True) if before else {}
    if summary is None or (summary.step or 0) < kept.get("step", 0):
        return kept
    seconds, batch = summary.step_seconds, summary.global_batch
    ranks = [(rank.share, rank.samples_per_second) for rank in summary.ranks]
    even = even_step_seconds(seconds, batch, ranks) if seconds and batch else None
    found: dict[str, Any] = {"step": summary.step, "loss": summary.loss, "step_seconds": seconds}
    found["metrics"] = summary.metrics or None
    found["even_step_seconds"] = even and float(f"{even:.4g}")
    if summary.step == kept.get("step"):
        return found | kept
    return found


def made_progress(history: Sequence[PastAttempt], position: int) -> bool:
    """It succeeded, saved a new step, or ran for long."""
    entry = history[position]
    before = history[position - 1].saved_step if position else entry.number and entry.saved_step
    ran = parse_time(entry.end_time) - parse_time(entry.start_time or entry.end_time)
    idle = entry.reason == reasons.CANNOT_START
    return (
        entry.outcome == "Succeeded"
        or (entry.saved_step or 0) > (before or 0)
        or (ran >= HEALTHY_SECONDS and not idle)
    )


def is_current(entry: PastAttempt, status: TrainingJobStatus) -> bool:
    """Suspending and resuming a job gives it a fresh start: it may have been edited."""
    return entry.end_time >= (status.start_time or "")


def streak(status: TrainingJobStatus) -> list[PastAttempt]:
    """The attempts since the last that made progress, or that the user ended."""
    history = status.history or []
    for position, entry in reversed(list(enumerate(history))):
        by_request = entry.reason in _BY_REQUEST or not is_current(entry, status)
        if by_request or made_progress(history, position):
            return history[position + 1 :]
    return history


def backoff_seconds(status: TrainingJobStatus) -> float:
    """From the end of the last attempt to the start of the next."""
    if not (loop := streak(status)):
        return 0
    last = loop[-1]
    # Failures and free retries are counted apart, so that neither slows the other's first try.
    times = sum(each.outcome == last.outcome for each in loop)
    if last.reason in (reasons.DISRUPTED, reasons.NODE_LOST):
        times -= _DISRUPTIONS_WITHOUT_WAIT
    first = _FIRST_WAIT_TO_START if last.reason == reasons.CANNOT_START else _FIRST_WAIT
    return min(_LONGEST_WAIT, first * 2.0 ** (times - 1)) if times > 0 else 0


def shorten(message: str) -> str:
    """The start names the worker, and the end has the exception."""
    half = _MAX_MESSAGE // 2
    return message if len(message) <= _MAX_MESSAGE else f"{message[:half]} … {message[-half:]}"
