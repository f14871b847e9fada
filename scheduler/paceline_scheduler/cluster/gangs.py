"""Groups pods into gangs, and says what state each is in."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from paceline_scheduler.cluster.objects import Budget, Member, Pod
from paceline_scheduler.model import resources
from paceline_scheduler.model.records import Claim, Demand, Gang
from paceline_scheduler.model.rules import matches


class Worker(NamedTuple):
    pod: Pod
    member: Member

    @property
    def live(self) -> bool:
        return not (self.pod.ended or self.pod.terminating)

    @property
    def node(self) -> str | None:
        """Where it is, or is planned to go."""
        return self.pod.node or (None if self.pod.terminating else self.member.planned)


@dataclass
class Group:
    """The pods that carry one gang label, in order of index."""

    workers: list[Worker]
    gang: Gang | None = None
    """None if there is nothing to decide yet."""
    unplanned: Sequence[Worker] = ()
    """Those that a start would release, in this order."""
    world_size: int = 0
    obstacle: str = ""
    """Why the gang is not even in the queue."""


def form(workers: list[Worker], budgets: Iterable[Budget]) -> Group:
    workers.sort(key=lambda w: (w.member.index is None, w.member.index, w.pod.name))
    group = Group(workers)
    live = [worker for worker in workers if worker.live]
    # Once a worker has succeeded the gang's size is settled, and its spares must never start.
    done = [worker.member.world_size for worker in workers if worker.pod.succeeded]
    if settled := max(done, default=0):
        live = [worker for worker in live if worker.node or (worker.member.index or 0) < settled]
    if not live or (settled and len(done) >= settled):
        return group
    placed = [worker for worker in live if worker.node]
    wishes = live[0].member.wishes
    if placed:
        group.gang = _released(group, live, placed, budgets)
    elif wishes.mistake:
        group.obstacle = wishes.mistake
    elif gate := next(filter(None, (worker.member.foreign_gate for worker in live)), None):
        group.obstacle = f"the pods wait for another scheduling gate, {gate}"
    elif len(live) >= (wanted := settled - len(done) if settled else wishes.size):
        group.unplanned, group.world_size = live[:wanted], settled
        group.gang = _gang(group.unplanned)
        if settled:  # another controller retries the workers that failed
            group.gang.size = group.gang.min_size = wanted
    else:
        group.obstacle = f"only {len(live)} of its {wishes.size} pods exist"
    return group


def _gang(workers: Sequence[Worker]) -> Gang:
    pod, first = workers[0]
    wishes = first.wishes
    return Gang(
        name=f"{pod.namespace}/{first.gang}",
        namespace=pod.namespace,
        demand=_demand([worker.member.demand for worker in workers]),
        size=wishes.size,
        min_size=wishes.min_size,
        priority=min(worker.member.priority for worker in workers),
        may_preempt=first.may_preempt,
        queued_at=min(first.created_at, wishes.queued_at or first.created_at),
        service_seconds=wishes.service_seconds,
        steps_left=wishes.steps_left,
    )


def _demand(demands: list[Demand]) -> Demand:
    """Other controllers' pods may differ. Planning each as the largest is wasteful, but safe."""
    first = demands[0]
    if all(
        d.footprint.requests == first.footprint.requests and d.rules == first.rules for d in demands
    ):
        return first
    requests = reduce(resources.largest, (demand.footprint.requests for demand in demands))
    most = max(demands, key=lambda demand: demand.gpus)
    return replace(
        first,
        footprint=replace(first.footprint, requests=requests),
        gpus=most.gpus,
        gpu_resource=most.gpu_resource,
        rules=tuple(dict.fromkeys(rules for demand in demands for rules in demand.rules)),
    )


def _released(
    group: Group, live: list[Worker], placed: list[Worker], budgets: Iterable[Budget]
) -> Gang:
    group.world_size = size = max(worker.member.world_size for worker in placed) or len(placed)
    lacking = size - len(placed) - sum(worker.pod.succeeded for worker in group.workers)
    group.unplanned = [
        worker
        for worker in live
        if not worker.node and not worker.member.foreign_gate and (worker.member.index or 0) < size
    ][: max(0, lacking)]
    gang = _gang(group.unplanned or placed)
    gang.claims = tuple(Claim(worker.node or "", worker.pod.footprint) for worker in placed)
    gang.released_at = min(
        worker.member.planned_at or worker.member.created_at for worker in placed
    )
    gang.unplanned = len(group.unplanned)
    if unbound := [worker for worker in (*placed, *group.unplanned) if not worker.pod.node]:
        gang.unbound_since = max(gang.released_at, *(w.member.created_at for w in unbound))
    gang.leaving = lacking > gang.unplanned and any(w.pod.terminating for w in group.workers)
    covered = Counter(
        budget
        for budget in budgets
        for worker in placed
        if matches(budget.selector, worker.pod.footprint.labels)
    )
    gang.protected = any(count > budget.allowed for budget, count in covered.items())
    return gang
