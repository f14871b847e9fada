"""Joins gangs to what their runs report: learns from it, and fills in what the planner needs."""

from collections.abc import Sequence
from dataclasses import replace

from paceline_core.contract.worker import Outcome, Summary
from paceline_scheduler.cluster.gangs import Group, Worker
from paceline_scheduler.cluster.measurements import Measurements
from paceline_scheduler.learning.reports import Report, learn
from paceline_scheduler.learning.store import Memory
from paceline_scheduler.model.records import Claim, Gang
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.ledger import Ledger

# The first steps include warming up, tuning and finding the shares.
_STEPS_TO_SETTLE = 10


def inform(group: Group, memory: Memory, measurements: Measurements, now: float) -> None:
    """Set what the pods alone do not say."""
    if (gang := group.gang) is None:
        return
    gang.workload = _recall(group.workers[0], memory, now)
    if gang.steps_left is None:
        gang.steps_left = gang.workload.total_steps
    if gang.released_at is None:
        gang.resumable = gang.workload.resumes
        return
    gang.service_seconds += now - gang.released_at
    gang.unsaved_seconds = now - gang.released_at
    report = _live_report(_placed(group.workers), measurements)
    if report is None or report.step is None:
        return
    if report.total_steps:
        gang.steps_left = max(0, report.total_steps - report.step)
    saved = max(report.saved_step or 0, report.resumed_step or 0)
    if saved and report.step_seconds:
        gang.unsaved_seconds = max(0, report.step - saved) * report.step_seconds
        gang.resumable = gang.workload.resumes


def learn_from_running(
    group: Group, ledger: Ledger, memory: Memory, measurements: Measurements, now: float
) -> None:
    workers = _placed(group.workers)
    report = _live_report(workers, measurements)
    if report and group.gang and len(group.gang.claims) == len(workers) == group.world_size:
        _learn(workers, group.gang.claims, report, ledger, memory, now)


def learn_from_ended(
    workers: Sequence[Worker], booked: Sequence[Claim], ledger: Ledger, memory: Memory, now: float
) -> None:
    """`booked` are the claims that the gang still has in the ledger."""
    workers = _placed(workers)
    ends = [(worker, worker.member.summary) for worker in workers if worker.member.summary]
    if not ends:
        return
    summary = max((s for _, s in ends), key=lambda s: (s.step_seconds is not None, s.step or 0))
    report = _from_summary(summary, len(workers))
    starved = (w.pod.node for w, s in ends if s.outcome == Outcome.FAILED and s.out_of_memory)
    report.out_of_memory_on = next(starved, None)
    if len(workers) != workers[0].member.world_size:
        report.step_seconds = None
    _learn(workers, booked, report, ledger, memory, now)


def _learn(
    workers: Sequence[Worker],
    booked: Sequence[Claim],
    report: Report,
    ledger: Ledger,
    memory: Memory,
    now: float,
) -> None:
    first = workers[0]
    if (report.step or 0) - (report.resumed_step or 0) < _STEPS_TO_SETTLE:
        report = replace(report, step_seconds=None)
    size = len(workers)
    known = _recall(first, memory, now, hinted=False)
    gang = Gang(name="", demand=first.member.demand, size=size, min_size=size, workload=known)
    if report.gradient_bytes is None and known.gradient_bytes is None:
        gang.workload = replace(known, gradient_bytes=first.member.wishes.gradient_bytes)
    with ledger.without(booked):
        learned = learn(ledger, gang, [worker.node or "" for worker in workers], report)
    memory.remember(first.pod.namespace, _name(first), learned, now)


def _recall(worker: Worker, memory: Memory, now: float, *, hinted: bool = True) -> Workload:
    wishes = worker.member.wishes
    hints = Workload(gradient_bytes=wishes.gradient_bytes, hinted_seconds=wishes.step_seconds)
    return memory.recall(worker.pod.namespace, _name(worker), hints if hinted else Workload(), now)


def _name(worker: Worker) -> str:
    return worker.member.wishes.workload or worker.member.gang


def _placed(workers: Sequence[Worker]) -> list[Worker]:
    return sorted((w for w in workers if w.node), key=lambda w: (w.member.index or 0, w.pod.name))


def _live_report(workers: Sequence[Worker], measurements: Measurements) -> Report | None:
    keys = [(worker.pod.namespace, worker.pod.name) for worker in workers]
    report = next((measurements.reports[key] for key in keys if key in measurements.reports), None)
    speeds = {
        i: measurements.speeds[key] for i, key in enumerate(keys) if key in measurements.speeds
    }
    return report and replace(report, speeds=speeds)


def _from_summary(summary: Summary, workers: int) -> Report:
    processes = max(1, summary.world_size // workers)
    speeds: dict[int, list[float]] = {}
    for rank in summary.ranks:
        speeds.setdefault(rank.rank // processes, []).append(rank.samples_per_second)
    return Report(
        step=summary.step,
        total_steps=summary.total_steps
        or (summary.step if summary.outcome == Outcome.FINISHED else None),
        resumed_step=summary.resumed_step,
        step_seconds=summary.step_seconds,
        global_batch=summary.global_batch,
        gradient_bytes=summary.gradient_bytes,
        balanced=summary.balanced if summary.step else None,
        speeds={index: sum(each) for index, each in speeds.items() if len(each) == processes},
    )
