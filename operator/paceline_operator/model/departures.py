"""The workers that left attempts which went on, and how long they make their replacements wait."""

from paceline_core.api.status import Departure, TrainingJobStatus, Verdict
from paceline_core.times import parse_time
from paceline_operator.model import history, reasons
from paceline_operator.model.status_draft import StatusDraft

LENGTH = 20
_MEMORY_SECONDS = 3600
_FIRST_WAIT, _LONGEST_WAIT = 5, 300
_NO_FAULT = reasons.DISRUPTED, reasons.NODE_LOST, reasons.MOVED, reasons.SPEC_CHANGED


def record(draft: StatusDraft, attempt: int, index: int, verdict: Verdict) -> None:
    failed = verdict.outcome == "Failed"
    entry = Departure(
        attempt=attempt,
        worker=index,
        node=verdict.node,
        outcome="Failed" if failed else "Disrupted",
        reason=verdict.reason,
        message=history.shorten(verdict.message),
        time=draft.now,
    )
    draft.update(departures=[*(draft.status.departures or ()), entry][-LENGTH:])
    if failed:
        draft.update(failures=(draft.status.failures or 0) + 1)


def retract(draft: StatusDraft, entry: Departure) -> Verdict:
    """The others did not go on after all. The verdict takes its place, and spends its retry."""
    rest = [each for each in draft.status.departures or () if each is not entry]
    draft.update(departures=rest or None)
    if entry.outcome == "Failed":
        draft.update(failures=(draft.status.failures or 1) - 1)
    cause = entry.model_dump(include=set(Verdict.model_fields))
    return Verdict(**cause | {"time": draft.now})


def record_return(draft: StatusDraft, index: int) -> None:
    back = [each for each in unreplaced(draft.status) if each.worker == index]
    entries = [
        each.model_copy(update={"rejoin_time": draft.now}) if each in back else each
        for each in draft.status.departures or ()
    ]
    draft.update(departures=entries or None)


def unreplaced(status: TrainingJobStatus) -> list[Departure]:
    """Those of the current attempt in whose place nobody trains."""
    number = status.attempt.number if status.attempt else None
    return [e for e in status.departures or () if e.attempt == number and not e.rejoin_time]


def since_resumed(status: TrainingJobStatus) -> list[Departure]:
    """Suspending and resuming a job gives it a fresh start: it may have been edited."""
    return [each for each in status.departures or () if each.time >= (status.start_time or "")]


def replace_at(status: TrainingJobStatus, index: int) -> float:
    """At once the first time, and later and later for a worker that keeps failing."""
    own = [each for each in since_resumed(status) if each.worker == index]
    if not own or own[-1].reason in _NO_FAULT:
        return 0
    last = parse_time(own[-1].time)
    recent = (each for each in own if parse_time(each.time) > last - _MEMORY_SECONDS)
    times = sum(each.reason not in _NO_FAULT for each in recent)
    return last + min(_LONGEST_WAIT, _FIRST_WAIT * 2.0 ** (times - 2)) if times > 1 else 0
