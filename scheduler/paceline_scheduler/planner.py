"""The leader's loop: copy the watches, decide in a thread, and hand the decisions to the writer.

The event loop also answers kube-scheduler and renews the Lease, so it never runs a cycle. The
thread sees only its copy, and writes nothing: a leader that is deposed meanwhile drops the result.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from paceline_core.contract import gang as contract
from paceline_scheduler.cluster import metrics
from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.cluster.notices import Notice, Notices
from paceline_scheduler.cluster.reporter import Findings, Reporter
from paceline_scheduler.cluster.snapshots import SnapshotBuilder
from paceline_scheduler.cluster.state import ClusterState, ClusterView, PodPlan
from paceline_scheduler.cluster.writer import Mark, Writer
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.records import RunningGang, WaitingGang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.queue import explain
from paceline_scheduler.queue.cooldowns import Cooldowns
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import RECLAIMED, Evict, Preempt, Relocate, Start, Wait
from paceline_scheduler.queue.ordering import Policy

_log = logging.getLogger(__name__)
_TICK_SECONDS = 5
# For a controller to create a worker's successor. Its room is kept for so long.
_SUCCESSOR_SECONDS = 60
# Up to here kube-scheduler looks at every node quickly enough.
_NARROW_ABOVE_NODES, _SPARES = 100, 3


@dataclass(frozen=True)
class Options:
    """How the leader plans."""

    policy: Policy = field(default_factory=Policy)
    autoscaling: bool = False


@dataclass(frozen=True)
class _Release:
    """A start, with all that is written on its pods."""

    start: Start
    reason: str
    spares: list[str] | None


@dataclass(frozen=True)
class _Outcome:
    """What a cycle's thread hands back to the event loop."""

    findings: Findings
    releases: list[_Release]
    evictions: list[Evict]
    preemptions: list[Preempt]
    notices: list[Notice]
    needy: set[str]
    """The gangs that have been given room, and are not bound in it yet."""


class Planner:
    """Runs a cycle when pods or nodes change, and every few seconds. One runs at a time."""

    def __init__(
        self,
        state: ClusterState,
        store: WorkloadStore,
        writer: Writer,
        reporter: Reporter,
        options: Options,
        clock: Callable[[], float],
    ) -> None:
        self._clock, self._reporter = clock, reporter
        self._state, self._writer, self._policy = state, writer, options.policy
        self._snapshots = SnapshotBuilder(store)
        self._notices = Notices(autoscaling=options.autoscaling)
        self._cooldowns = Cooldowns()

    async def run(self) -> None:
        state, ticked = self._state, 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await state.changed.wait()
            state.changed.clear()
            began = time.monotonic()
            if tick := began >= ticked + _TICK_SECONDS:
                ticked = began
            if tick or state.ended or state.anyone_waits:
                await self.cycle(tick=tick)
            # Pods change in bursts, and the watches need their share of the interpreter.
            await asyncio.sleep(min(max(0.05, time.monotonic() - began), 1))

    async def cycle(self, *, tick: bool) -> None:
        """Only on a `tick` does it learn from running gangs, look for one to move, and report."""
        with metrics.CYCLE_SECONDS.time():
            outcome = await asyncio.to_thread(self._decide, await self._state.view(), tick)
        now, cycle, groups = self._clock(), outcome.findings.cycle, outcome.findings.groups
        self._cooldowns = cycle.snapshot.cooldowns.after(cycle.decisions, self._policy, now)
        for evict in outcome.evictions:
            self._evict(evict, groups[evict.gang.name], now)
        self._preempt(outcome.preemptions, now)
        for move in (each for each in cycle.decisions if isinstance(each, Relocate)):
            self._relocate(move, groups[move.gang.name], now)
        for release in outcome.releases:
            self._release(release, groups[release.start.gang.name], now)
            await asyncio.sleep(0)
        self._writer.expire_holds(outcome.needy, now)
        for notice in outcome.notices:
            self._writer.notify(notice)
        if tick:
            self._reporter.offer(outcome.findings)

    def _decide(self, view: ClusterView, tick: bool) -> _Outcome:
        now = self._clock()
        snapshot, groups = self._snapshots.build(view, self._cooldowns, now, learn_live=tick)
        snapshot = replace(snapshot, recently_borrowed=self._reporter.recently_borrowed)
        cycle = Cycle(snapshot, self._policy)
        decisions = cycle.decide(may_move=tick)
        starts = [each for each in decisions if isinstance(each, Start)]
        waits = explain.waiting(cycle, [each for each in decisions if isinstance(each, Wait)])
        admitted = sum(isinstance(start.gang, WaitingGang) for start in starts)
        metrics.WAITING.set(len(snapshot.waiting) - admitted)
        metrics.MEASURED.set(sum(each.measured for each in snapshot.survey.profiles.values()))
        needy = {start.gang.name for start in starts}
        needy |= {wait.gang.name for wait in waits if wait.clearing}
        needy |= {gang.name for gang in snapshot.running if gang.unbound_since is not None}
        undersized = {
            gang.name: explain.not_growing(gang, snapshot, self._policy)
            for gang in snapshot.running
            if gang.min_size <= _size(gang, groups[gang.name]) < gang.size
            and gang.unbound_since is None
            and gang.is_steady(now)
        }
        return _Outcome(
            findings=Findings(view, cycle, groups, waits),
            releases=[_explained(cycle.ledger, start) for start in starts],
            evictions=[each for each in decisions if isinstance(each, Evict)],
            preemptions=[each for each in decisions if isinstance(each, Preempt)],
            notices=self._notices.due(waits, undersized, groups, now),
            needy=needy,
        )

    def _release(self, release: _Release, group: PodGroup, now: float) -> None:
        gang, placement = release.start.gang, release.start.placement
        _log.info("%s starts on %s", gang.name, release.reason)
        notes = {}
        if isinstance(gang, WaitingGang):
            notes[contract.PLACEMENT] = release.reason
            notes[contract.PREDICTED_STEP] = f"{placement.prediction.step:.4g}"
            metrics.STARTS.inc()
            metrics.WAIT_SECONDS.observe(max(0, now - group.unplanned[0].member.created_at))
        gated = {w.member.index: w for w in group.workers if w.live and not w.node}
        workers = [gated[index] for index in release.start.succeeding] or group.unplanned
        for worker, node in zip(workers, placement.nodes, strict=False):
            plan = PodPlan(node, group.world_size or len(placement.nodes), now)
            self._writer.release(worker, plan, notes, release.spares)
            notes = {}

    def _relocate(self, move: Relocate, group: PodGroup, now: float) -> None:
        _log.info("%s is moved in place, %s", move.gang.name, move.message)
        workers = (each for each in group.workers if each.live and each.booking in move.leaving)
        for worker, node in zip(workers, move.nodes, strict=False):
            self._writer.ask_to_move(worker, node, now + _SUCCESSOR_SECONDS)

    def _evict(self, evict: Evict, group: PodGroup, now: float) -> None:
        workers = [each for each in group.workers if each.live and each.node]
        key, who = contract.EVICTED, evict.gang.name
        if evict.only:
            workers = [each for each in workers if each.booking in evict.only]
            key, who = contract.EVICTED_ALONE, f"a part of {who}"
        _log.info("%s is evicted %s", who, evict.message)
        mark = Mark(key, f"{evict.reason}: {evict.message}")
        for worker in workers:
            if evict.reason == RECLAIMED:
                self._writer.take_back(worker, mark, now)
            else:
                self._writer.evict(worker, mark)
        metrics.EVICTIONS.labels(evict.reason).inc()

    def _preempt(self, preemptions: list[Preempt], now: float) -> None:
        for each in preemptions:
            if pod := self._state.pods.records.get(each.pod.uid):
                _log.info(
                    "the pod %s/%s is preempted by %s", pod.namespace, pod.name, each.gang.name
                )
                self._writer.preempt(pod, each.gang.name, now, reclaims=each.reclaims)


def _size(gang: RunningGang, group: PodGroup) -> int:
    return len(gang.bookings) if gang.regrouping else group.world_size


def _explained(ledger: Ledger, start: Start) -> _Release:
    reason = explain.placed(ledger, start.gang, start.placement)
    return _Release(start, reason, _spares(ledger, start))


def _spares(ledger: Ledger, start: Start) -> list[str] | None:
    """A few nodes that could stand in for a planned one. None if any node may."""
    gang = start.gang
    if len(ledger.hosts) <= _NARROW_ABOVE_NODES or gang.demands:
        return None
    like = ledger.hosts[start.placement.nodes[0]].model_for(gang)
    hosts = reversed(ledger.vacant(gang))
    roomy = (h for h in hosts if h.model_for(gang) == like and h.slots(gang.demand.footprint))
    return [host.node.name for host in islice(roomy, _SPARES)]
