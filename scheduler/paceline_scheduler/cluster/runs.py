"""Joins gangs to what their runs report: learns from it, and fills in what the planner needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline_core.contract.worker import Outcome, Summary
from paceline_core.measurements import PodKey, WorkerMeasurement
from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.cluster.objects import GangPod
from paceline_scheduler.learning.reports import RunReport, learn
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.records import AnyGang, Booking, Gang, RunningGang, WaitingGang
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.placement.ledger import Ledger

# The first steps include warming up, tuning and finding the shares.
_STEPS_TO_SETTLE = 10
# Until a gang has measured its own.
_REGROUP_SECONDS = 1.0

LiveReports = Mapping[PodKey, WorkerMeasurement]


def recall_waiting(
    gang: WaitingGang, first: GangPod, store: WorkloadStore, now: float
) -> WaitingGang:
    """With what earlier runs showed."""
    workload = _recall(first, store, now)
    steps_left = workload.total_steps if gang.steps_left is None else gang.steps_left
    return _updated(gang, workload, workload.resumes, steps_left=steps_left)


def recall_running(
    gang: RunningGang,
    workers: Sequence[GangPod],
    store: WorkloadStore,
    live: LiveReports,
    now: float,
) -> RunningGang:
    """With what earlier runs showed, and how far this one has come."""
    workload, ran = _recall(workers[0], store, now), now - gang.released_at
    steps_left = workload.total_steps if gang.steps_left is None else gang.steps_left
    unsaved, resumable = ran, False
    report = _live_report(_placed(workers), live)
    if report and report.step is not None:
        if report.total_steps:
            steps_left = max(0, report.total_steps - report.step)
        saved = max(report.saved_step or 0, report.resumed_step or 0)
        if saved and report.step_seconds:
            unsaved = max(0, report.step - saved) * report.step_seconds
            resumable = workload.resumes if report.resumable is None else report.resumable
    seconds = {"service_seconds": gang.service_seconds + ran, "unsaved_seconds": unsaved}
    return _updated(gang, workload, resumable, steps_left=steps_left, **seconds)


def regroup_seconds(
    workers: Sequence[GangPod], live: LiveReports, last: float | None
) -> float | None:
    """What a change of workers costs the gang. 0 if it can only restart, None if nobody has said.

    The last word stands while its series move to another pod. Before any, newcomers show that its
    controller has had one.
    """
    if not workers[0].member.annotations.in_place:
        return None
    for worker in _placed([each for each in workers if each.live]):
        said = live.get((worker.pod.namespace, worker.pod.name))
        if said and said.regroups is not None:
            return (said.regroup_seconds or last or _REGROUP_SECONDS) if said.regroups else 0
    return _REGROUP_SECONDS if last is None and any(w.is_newcomer for w in workers) else last


def _updated(
    gang: AnyGang, workload: Workload, resumable: bool, **progress: float | None
) -> AnyGang:
    """While only its progress changes, the last cycle's record serves, with its cache."""
    last: AnyGang | None = gang.cache.get(Gang)
    if last is None or last.resumable != resumable or last.workload != workload:
        last = replace(gang, workload=workload, resumable=resumable)
    gang.cache[Gang] = updated = last.progressed(**progress)
    return updated


def learn_from_running(
    group: PodGroup, ledger: Ledger, store: WorkloadStore, live: LiveReports, now: float
) -> None:
    if isinstance(gang := group.gang, RunningGang):
        workers = _placed([w for w in group.workers if w.live or not gang.regrouping])
        if not (report := _live_report(workers, live)):
            return
        # A newcomer has a speed once it has joined.
        size = len(report.speeds) if gang.regrouping else group.world_size
        if len(gang.bookings) == len(workers) == size:
            _learn(workers, gang.bookings, report, ledger, store, now)


def learn_from_ended(
    workers: Sequence[GangPod],
    booked: Sequence[Booking],
    ledger: Ledger,
    store: WorkloadStore,
    now: float,
) -> None:
    """`booked` is what the gang still holds in the ledger."""
    regrouped, workers = any(worker.is_newcomer for worker in workers), _placed(workers)
    summaries = ((worker, worker.member.summary) for worker in workers)
    ends = [(worker, each) for worker, each in summaries if each and each.outcome != Outcome.LEFT]
    if not ends:
        return
    summary = max(
        (s for _, s in ends),
        key=lambda s: (s.step_seconds is not None, s.step or 0, s.unit_bytes is not None),
    )
    report = _from_summary(summary, len(workers))
    starved = (w.pod.node for w, s in ends if s.outcome == Outcome.FAILED and s.out_of_memory)
    report.out_of_memory_on = next(starved, None)
    report.partial = regrouped or len(workers) != workers[0].member.world_size
    _learn(workers, booked, report, ledger, store, now)


def _learn(
    workers: Sequence[GangPod],
    booked: Sequence[Booking],
    report: RunReport,
    ledger: Ledger,
    store: WorkloadStore,
    now: float,
) -> None:
    first = workers[0]
    if (steps := (report.step or 0) - (report.resumed_step or 0)) < _STEPS_TO_SETTLE:
        report = replace(report, step_seconds=None, balanced=report.balanced if steps else None)
    size = len(workers)
    known = _recall(first, store, now, hinted=False)
    if report.gradient_bytes is None and known.gradient_bytes is None:
        known = replace(known, gradient_bytes=first.member.annotations.gradient_bytes)
    silent = report.gradient_bytes is None and report.unit_bytes is None
    if silent and first.member.annotations.state_bytes and not known.divided_bytes:
        # By its own word it divides its state, so no one GPU model is to blame.
        report = replace(report, out_of_memory_on=None)
    nodes = [] if report.partial else [worker.node or "" for worker in workers]
    gang = Gang(name="", demand=first.member.demand, size=size, min_size=size, workload=known)
    with ledger.without(booked):
        learned = learn(ledger, gang, nodes, report)
    store.remember(first.pod.namespace, _name(first), learned, now, first.member.annotations.script)


def _recall(worker: GangPod, store: WorkloadStore, now: float, *, hinted: bool = True) -> Workload:
    annotations, namespace = worker.member.annotations, worker.pod.namespace
    state = annotations.state_bytes if hinted else 0
    hints = Workload(
        sharded_bytes=state,
        unit_bytes=0 if state else None,
        gradient_bytes=annotations.gradient_bytes if hinted else None,
        hinted_seconds=annotations.step_seconds if hinted else None,
        balanced=annotations.balances,
        said_to_balance=annotations.balances,
    )
    known = store.recall(namespace, _name(worker), hints, now)
    return store.first_guess(namespace, annotations.script, known) if hinted else known


def _name(worker: GangPod) -> str:
    return worker.member.annotations.workload or worker.member.gang


def _placed(workers: Sequence[GangPod]) -> list[GangPod]:
    return sorted((w for w in workers if w.node), key=lambda w: (w.member.index or 0, w.pod.name))


def _live_report(workers: Sequence[GangPod], live: LiveReports) -> RunReport | None:
    said = [live.get((worker.pod.namespace, worker.pod.name)) for worker in workers]
    first = next((each for each in said if each and each.step is not None), None)
    if first is None:
        return None
    return RunReport(
        step=first.step,
        total_steps=first.total_steps,
        saved_step=first.saved_step,
        resumed_step=first.resumed_step,
        resumable=None if first.resumable is None else bool(first.resumable),
        step_seconds=first.step_seconds,
        global_batch=first.global_batch,
        gradient_bytes=first.gradient_bytes,
        gathered_bytes=first.gathered_bytes,
        sharded_bytes=first.sharded_bytes,
        unit_bytes=first.unit_bytes,
        balanced=None if first.balanced is None else bool(first.balanced),
        speeds={index: each.speed for index, each in enumerate(said) if each and each.speed},
    )


def _from_summary(summary: Summary, workers: int) -> RunReport:
    processes = max(1, summary.world_size // workers)
    speeds: dict[int, list[float]] = {}
    for rank in summary.ranks:
        speeds.setdefault(rank.rank // processes, []).append(rank.samples_per_second)
    return RunReport(
        step=summary.step,
        total_steps=summary.total_steps
        or (summary.step if summary.outcome == Outcome.FINISHED else None),
        resumed_step=summary.resumed_step,
        step_seconds=summary.step_seconds,
        global_batch=summary.global_batch,
        gradient_bytes=summary.gradient_bytes,
        gathered_bytes=summary.gathered_bytes,
        sharded_bytes=summary.sharded_bytes,
        unit_bytes=summary.unit_bytes,
        balanced=summary.balanced if summary.step else None,
        speeds={index: sum(each) for index, each in speeds.items() if len(each) == processes},
    )
