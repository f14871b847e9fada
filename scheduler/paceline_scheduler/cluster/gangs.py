"""Groups pods into gangs, and says what state each is in."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from paceline_core.contract import kueue
from paceline_core.contract.gang import ATTEMPT
from paceline_scheduler.cluster import waves
from paceline_scheduler.cluster.objects import GangPod
from paceline_scheduler.cluster.volumes import Volumes
from paceline_scheduler.model.records import (
    DisruptionBudget,
    Regrouping,
    RunningGang,
    Transfer,
    WaitingGang,
)
from paceline_scheduler.model.rules import matches


@dataclass(frozen=True)
class PodGroup:
    """The pods that carry one gang label, in order of index, and the gang that they make."""

    workers: Sequence[GangPod]
    gang: WaitingGang | RunningGang | None = None
    """None if there is nothing to decide yet."""
    unplanned: Sequence[GangPod] = ()
    """Those that a start would release, in this order."""
    world_size: int = 0
    """How many workers it began with."""
    obstacle: str = ""
    """Why the gang is not even in the queue."""
    last_wave: bool = False
    """It has fewer pods than its size. It may start once no more are coming."""
    newest: GangPod | None = None
    """The pod whose annotations stand for the gang's, if that is not the first."""


def form(
    pods: Iterable[GangPod],
    budgets: Iterable[DisruptionBudget],
    volumes: Volumes,
    regroup_seconds: float | None = None,
) -> PodGroup:
    """`regroup_seconds` is above 0 for a gang whose workers can leave and join now."""
    every = sorted(pods, key=lambda w: (w.member.index is None, w.member.index, w.pod.name))
    if regroup_seconds or any(worker.is_newcomer for worker in every):
        return _regrouping(every, budgets, volumes, regroup_seconds or None)
    workers, before = waves.current(every)
    live = [worker for worker in workers if worker.live]
    # Once a worker has succeeded the gang's size is settled, and its spares must never start.
    done = [worker.member.world_size for worker in workers if worker.pod.succeeded]
    if settled := max(done, default=0):
        live = [w for w in live if w.node or (w.member.index or 0) < before + settled]
    if not live:
        return PodGroup(every)
    if any(worker.node for worker in live):
        return _released(workers, live, before, budgets, volumes)
    wanted = settled - len(done) if settled else _size(live)
    last_wave = bool(before) and not settled and len(live) < wanted
    if last_wave:
        wanted = len(live)
    if obstacle := _obstacle(live, wanted, volumes, elastic=not settled):
        return PodGroup(workers, obstacle=obstacle)
    gang = replace(_gang(live[:wanted], volumes), size=wanted)
    if settled or last_wave:  # another controller retries the workers that failed, or has no more
        gang = replace(gang, min_size=wanted)
    return PodGroup(workers, gang, live[:wanted], settled, last_wave=last_wave)


def _size(workers: Sequence[GangPod]) -> int:
    """A spare that is added later states a larger size than the first pods."""
    return max(worker.member.annotations.size for worker in workers)


def _obstacle(live: Sequence[GangPod], wanted: int, volumes: Volumes, *, elastic: bool) -> str:
    annotations = live[0].member.annotations
    if annotations.mistake:
        return annotations.mistake
    if gate := next(filter(None, (worker.member.foreign_gate for worker in live)), None):
        if gate.startswith(kueue.PREFIX):
            queue = live[0].pod.footprint.labels.get(kueue.QUEUE, "")
            return f"it waits for Kueue to admit it to the queue {queue}".rstrip()
        return f"the pods wait for another scheduling gate, {gate}"
    if len(live) < wanted:
        return f"only {len(live)} of its {_size(live)} pods exist"
    needed = live[: annotations.min_size if elastic else wanted]
    obstacles = [volumes.obstacle(pod.namespace, member.volume_claims) for pod, member in needed]
    # Even a spare's claims count: until they are read, it would seem to need no device.
    obstacles += (worker.member.obstacle for worker in live)
    return next(filter(None, obstacles), "")


def _gang(workers: Sequence[GangPod], volumes: Volumes) -> WaitingGang:
    pod, first = workers[0]
    annotations, attempt = first.annotations, pod.footprint.labels.get(ATTEMPT, "")
    demands = tuple(volumes.narrow(w.member.demand, w.member.volume_claims) for w in workers)
    alike = all(demand.role == demands[0].role for demand in demands[1:])
    name = f"{pod.namespace}/{first.gang}"
    return WaitingGang(
        name=name,
        job_name=name.removesuffix(f"-{attempt}") if attempt else "",
        namespace=pod.namespace,
        demand=max(demands, key=lambda demand: (demand.gpus, bool(demand.unchecked))),
        demands=() if alike else demands,
        size=annotations.size,
        min_size=annotations.min_size,
        priority=min(worker.pod.priority for worker in workers),
        may_preempt=first.may_preempt,
        queued_at=min(first.created_at, annotations.queued_at or first.created_at),
        service_seconds=annotations.service_seconds,
        time_limit=annotations.time_limit,
        steps_left=annotations.steps_left,
        attempt=int(attempt) if attempt.isdecimal() else 0,
    )


def _released(
    workers: list[GangPod],
    live: list[GangPod],
    before: int,
    budgets: Iterable[DisruptionBudget],
    volumes: Volumes,
) -> PodGroup:
    placed = [worker for worker in live if worker.node]
    size = max(worker.member.world_size for worker in placed) or len(placed)
    lacking = size - len(placed) - sum(worker.pod.succeeded for worker in workers)
    unplanned = [
        worker
        for worker in live
        if not worker.node
        and not (worker.member.foreign_gate or worker.member.obstacle)
        and (worker.member.index or 0) < before + size
    ][: max(0, lacking)]
    bookings = tuple(worker.booking for worker in placed)
    released_at = min(worker.member.planned_at or worker.member.created_at for worker in placed)
    unbound = [w.member.created_at for w in (*placed, *unplanned) if not w.pod.node]
    gang = _gang(unplanned or placed, volumes).running(bookings, released_at)
    gang = replace(
        gang.first(size) if before else replace(gang, size=max(size, _size(live))),
        unplanned=len(unplanned),
        unbound_since=max(released_at, *unbound) if unbound else None,
        leaving=lacking > len(unplanned) and any(worker.pod.terminating for worker in workers),
    )
    return PodGroup(workers, _with_budgets(gang, placed, budgets), unplanned, size)


def _regrouping(
    workers: list[GangPod],
    budgets: Iterable[DisruptionBudget],
    volumes: Volumes,
    seconds: float | None,
) -> PodGroup:
    """A worker that goes leaves only a gap. Newcomers can fill gaps, and never start a gang."""
    placed = [worker for worker in workers if worker.live and worker.node]
    if not placed:
        return PodGroup(workers)
    held = {worker.member.index for worker in placed}
    if ending := any(w.pod.succeeded or (w.pod.terminating and w.member.evicted) for w in workers):
        seconds = None
    gated = [w for w in workers if w.live and not w.node and not w.member.foreign_gate]
    spares = [w for w in gated if w.member.index not in held and not w.member.obstacle]
    newcomers = [worker for worker in spares if worker.is_newcomer]
    if 0 not in held and newcomers and newcomers[0].member.index:
        newcomers = []  # the next room is worker 0's
    # The newest pod knows of the latest bad nodes, and is not yet held to a volume's zone.
    newest = max([*placed, *newcomers], key=lambda w: (w.member.created_at, w.is_newcomer))
    own = newest.member.annotations
    released = [worker.member.planned_at or worker.member.created_at for worker in placed]
    unbound = [worker for worker in placed if not worker.pod.node]
    gang = replace(
        _gang([newest], volumes).running(
            tuple(worker.booking for worker in placed), own.running_since or min(released)
        ),
        size=max(own.min_size, len(held) + len(spares)),
        unbound_since=max(released) if unbound else None,
        leaving=any(worker.pod.terminating and worker.member.evicted for worker in workers),
        regrouping=Regrouping(
            seconds=seconds,
            newcomers=len(newcomers),
            needed=0 if ending else max(own.min_size - len(held), int(0 not in held)),
            unbound=tuple(worker.booking for worker in unbound),
            changed_at=max(released),
            may_overlap=kueue.MANAGED not in newest.pod.footprint.labels,
            transfers=tuple(_transfers(workers, placed, gated)),
            overlapping=len(held) < len(placed),
        ),
    )
    size = max(worker.member.world_size for worker in placed)
    return PodGroup(workers, _with_budgets(gang, placed, budgets), newcomers, size, newest=newest)


def _transfers(
    workers: Sequence[GangPod], placed: Sequence[GangPod], gated: Sequence[GangPod]
) -> Iterator[Transfer]:
    for worker in placed:
        for node, until in worker.member.annotations.move_to[:1]:
            index, generation = worker.member.index or 0, worker.member.annotations.generation
            same = (w for w in workers if w.member.index == index)
            successors = [w for w in same if w.member.annotations.generation > generation]
            waits = any(each in gated for each in successors)
            yield Transfer(index, node, until, waits, any(each.node for each in successors))


def _with_budgets(
    gang: RunningGang, placed: Sequence[GangPod], budgets: Iterable[DisruptionBudget]
) -> RunningGang:
    covered = Counter(
        budget
        for budget in budgets
        for worker in placed
        if matches(budget.selector, worker.pod.footprint.labels)
    )
    protected = any(count > budget.allowed for budget, count in covered.items())
    return replace(gang, protected=protected, budgets=tuple(covered.elements()))
