"""The leader's loop: take a snapshot, learn, run a cycle, and hand its decisions to the writer."""

import asyncio
import logging
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from paceline_core.contract import gang as contract
from paceline_scheduler.cluster import metrics
from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.cluster.snapshots import SnapshotBuilder
from paceline_scheduler.cluster.state import ClusterState, ClusterView, PodPlan
from paceline_scheduler.cluster.writer import Writer
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.records import WaitingGang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.queue import explain
from paceline_scheduler.queue.cycle import MOVED, Cycle, Evict, Start, Wait
from paceline_scheduler.queue.ordering import Policy

_log = logging.getLogger(__name__)
_TICK_SECONDS = 5
# A gang that was moved must be back in the queue before its new room is offered to another.
_BETWEEN_MOVES = 60
_RETELL_SECONDS, _TOLD_A_CYCLE = 5, 50
# Up to here kube-scheduler looks at every node quickly enough.
_NARROW_ABOVE_NODES, _SPARES = 100, 3


@dataclass(frozen=True)
class Options:
    """How the leader plans."""

    policy: Policy = field(default_factory=Policy)
    autoscaling: bool = False


class Planner:
    """Runs a cycle when pods or nodes change, and every few seconds."""

    def __init__(
        self, state: ClusterState, store: WorkloadStore, writer: Writer, options: Options
    ) -> None:
        self._state, self._writer, self._options = state, writer, options
        self._snapshots = SnapshotBuilder(store, options.policy.bind_seconds)
        self._told: dict[str, float] = {}
        self._moved = self._ticked = 0.0

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._state.changed.wait()
            self._state.changed.clear()
            began, spent = time.monotonic(), 0.0
            tick = began >= self._ticked + _TICK_SECONDS
            if tick or self._state.ended or self._anyone_waits():
                view = self._state.view()
                spent = time.monotonic() - began
                with metrics.CYCLE_SECONDS.time():
                    await self._cycle(view, tick)
            if tick:
                self._ticked = began
            # Pods change in bursts, and the extender shares this thread.
            await asyncio.sleep(max(0.05, 4 * spent))

    def _anyone_waits(self) -> bool:
        state = self._state
        pods = (state.pods.records[uid] for uid in state.pending)
        return any(state.booking_of(pod) is None for pod in pods)

    async def _cycle(self, view: ClusterView, tick: bool) -> None:
        now = time.time()
        snapshot, groups = self._snapshots.build(view, now, learn_live=tick)
        self._told = {name: at for name, at in self._told.items() if name in groups}
        waits: list[Wait] = []
        cycle = Cycle(snapshot, self._options.policy)
        ledger = cycle.ledger
        for decision in cycle.decide(move=tick and now >= self._moved + _BETWEEN_MOVES):
            if isinstance(decision, Wait):
                waits.append(decision)
                continue
            if isinstance(decision, Start):
                self._start(decision, groups[decision.gang.name], ledger, now)
            else:
                self._evict(decision, groups[decision.gang.name], now)
            await asyncio.sleep(0)
        self._tell(waits, groups, ledger, now)
        metrics.WAITING.set(len(waits))
        metrics.MEASURED.set(sum(host.profile.measured for host in ledger.hosts.values()))

    def _start(self, start: Start, group: PodGroup, ledger: Ledger, now: float) -> None:
        gang, placement = start.gang, start.placement
        message = explain.placed(ledger, gang, placement)
        _log.info("%s starts on %s", gang.name, message)
        spares = None
        if len(ledger.hosts) > _NARROW_ABOVE_NODES:
            like = ledger.hosts[placement.nodes[0]].model_for(gang)
            hosts = reversed(ledger.eligible(gang).values())
            roomy = (
                h for h in hosts if h.model_for(gang) == like and h.slots(gang.demand.footprint)
            )
            spares = [host.node.name for host in islice(roomy, _SPARES)]
        notes = {
            contract.PLACEMENT: message,
            contract.PREDICTED_STEP: f"{placement.prediction.step:.4g}",
        }
        for worker, node in zip(group.unplanned, placement.nodes, strict=False):
            plan = PodPlan(node, group.world_size or len(placement.nodes), now)
            self._writer.release(
                worker, plan, notes if isinstance(gang, WaitingGang) else {}, spares
            )
            notes = {}
        if isinstance(gang, WaitingGang):
            metrics.STARTS.inc()
            metrics.WAIT_SECONDS.observe(max(0, now - group.unplanned[0].member.created_at))

    def _evict(self, evict: Evict, group: PodGroup, now: float) -> None:
        _log.info("%s is evicted %s", evict.gang.name, evict.message)
        self._snapshots.note_eviction(evict, group, now)
        if evict.reason == MOVED:
            self._moved = now
        for worker in group.workers:
            if worker.live and worker.node:
                self._writer.evict(worker, f"{evict.reason}: {evict.message}")
        metrics.EVICTIONS.labels(evict.reason).inc()

    def _tell(
        self, waits: list[Wait], groups: dict[str, PodGroup], ledger: Ledger, now: float
    ) -> None:
        """Those told longest ago come first, so that a long queue costs few writes."""
        waiting = {wait.gang.name: wait for wait in waits}
        names = [*waiting, *(name for name, group in groups.items() if group.obstacle)]
        pause = max(_RETELL_SECONDS, len(names) / 10)
        due = (name for name in names if now >= self._told.get(name, 0) + pause)
        shortages: dict[Hashable, str] = {}
        for name in sorted(due, key=lambda name: self._told.get(name, 0))[:_TOLD_A_CYCLE]:
            group, wait = groups[name], waiting.get(name)
            first = next(worker for worker in group.workers if worker.live)
            if wait is None and now < first.member.created_at + _RETELL_SECONDS:
                continue  # its pods are probably still being created
            message = group.obstacle
            if wait:
                key = (wait.gang.shape, wait.gang.min_size)
                if key not in shortages:
                    shortages[key] = explain.shortage(ledger, wait.gang)
                message = explain.waiting(wait, shortages[key])
                for worker in group.unplanned[: wait.gang.min_size]:
                    if self._options.autoscaling and worker.member.gated and not wait.clearing:
                        self._writer.show_unschedulable(worker)
            self._told[name] = now
            if message != first.member.waiting:
                self._writer.say(first, message)
