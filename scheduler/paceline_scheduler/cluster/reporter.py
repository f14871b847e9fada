"""Tells what a cycle found: the TeamQuotas' status, the queue's listings, and usage."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from typing import NamedTuple

from paceline_core.api import API_VERSION, queue_listing, team_quota
from paceline_core.api.team_quota import TeamQuotaStatus
from paceline_core.api.usage_record import Entry
from paceline_core.kube import ApiError, Kube, path
from paceline_scheduler.cluster import accounting, listings, metrics, teams, usage
from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.cluster.objects import WatchedPod
from paceline_scheduler.cluster.publisher import Publisher
from paceline_scheduler.cluster.state import ClusterView
from paceline_scheduler.model.records import Gang
from paceline_scheduler.queue import forecast, team_shares
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Wait
from paceline_scheduler.queue.quotas import Quotas

_log = logging.getLogger(__name__)
# An expected start is told again once it has moved by this part of the wait, or by so many seconds.
_DRIFT, _DRIFT_SECONDS = 0.05, 30
_REFUSED_SECONDS = 60
_FRESH_SECONDS = 300
# Forecasts and accounting share the interpreter with the planner, so each gets this part of a core.
_LOAD = 0.05
_LONGEST_PAUSE = 30


class Findings(NamedTuple):
    """What one cycle knew and decided."""

    view: ClusterView
    cycle: Cycle
    groups: Mapping[str, PodGroup]
    waits: Mapping[Wait, str]


class _Changes(NamedTuple):
    statuses: dict[str, TeamQuotaStatus]
    listings: dict[str, str]
    """By namespace. Empty where nothing waits any more."""


class Reporter:
    """Works in the background, one report at a time, so that no cycle waits for it."""

    def __init__(self, kube: Kube, scrape_seconds: float = 0, namespace: str = "paceline") -> None:
        self._kube, self._meter = kube, usage.Meter(scrape_seconds)
        self._publisher, self._period = Publisher(kube, namespace), 4 * max(1, scrape_seconds)
        self._published: float | None = None
        self.recently_borrowed: Mapping[str, float] = {}
        """By team. It is replaced whole, so a cycle's thread may read it."""
        self._latest: asyncio.Queue[Findings] = asyncio.Queue(1)
        self._reported: float | None = None
        self._starts: dict[str, float] = {}
        self._next_forecast = self._next_count = 0.0
        self._counted: float | None = None
        self._refused: dict[str, float] = {}
        """By what was to be written, when to try again."""

    def offer(self, findings: Findings) -> None:
        if self._latest.full():
            self._latest.get_nowait()
        self._latest.put_nowait(findings)

    async def run(self) -> None:
        try:
            while True:
                findings, now = await self._latest.get(), self._kube.clock.now()
                try:
                    await self._write(await asyncio.to_thread(self._changes, findings, now), now)
                    await self._publish(findings.view, now)
                except Exception:  # gangs must be planned whether or not it can be told
                    _log.exception("cannot report on the queue and the teams")
        finally:
            metrics.set_teams({}, {})
            metrics.set_idle_gpus({})
            metrics.set_utilisation({})

    async def _publish(self, view: ClusterView, now: float) -> None:
        start = self._published = self._published or now
        if now - start >= self._period:
            self._published = now
            await self._publisher.publish(self._meter.close(round(start), round(now)), view)

    def _changes(self, findings: Findings, now: float) -> _Changes:
        view, cycle, groups, waits = findings
        seconds, self._reported = max(0, now - (self._reported or now)), now
        quotas = Quotas(cycle.ledger, cycle.quotas.teams, view.bookings)
        workers = (worker.pod for group in groups.values() for worker in group.workers)
        bound = [pod for pod in (*workers, *view.ordinary) if pod.node and not pod.ended]
        metrics.set_idle_gpus(usage.idle_gpus(cycle.ledger, bound, view.working_gpus))
        self._count(findings, quotas, bound, now)
        self._remember(view, quotas, seconds)
        self._forecast(cycle, now)
        texts = dict.fromkeys(view.listings, "") | listings.listings(
            quotas, waits, self._starts, groups
        )
        return _Changes(
            self._statuses(view, quotas, waits, now),
            {ns: text for ns, text in texts.items() if text != view.listings.get(ns)},
        )

    def _count(
        self, findings: Findings, quotas: Quotas, bound: Sequence[WatchedPod], now: float
    ) -> None:
        if now < self._next_count:
            return
        view, _, groups, waits = findings
        seconds, self._counted, began = now - (self._counted or now), now, time.thread_time()
        queued = ((wait.gang, groups[wait.gang.name].workers[0].pod) for wait in waits)
        others = *accounting.waited(quotas, queued), *accounting.capacity(quotas)
        self._meter.count([*_held(view, quotas, bound, now), *others], seconds)
        self._next_count = now + min((time.thread_time() - began) / _LOAD, _LONGEST_PAUSE)

    def _remember(self, view: ClusterView, quotas: Quotas, seconds: float) -> None:
        stored = {each.team.name: each.status.recently_borrowed or 0 for each in view.team_quotas}
        recent = stored | dict(self.recently_borrowed)
        self.recently_borrowed = team_shares.averaged(recent, quotas, seconds)

    def _forecast(self, cycle: Cycle, now: float) -> None:
        if now < self._next_forecast:
            return
        told, self._starts, began = self._starts, {}, time.thread_time()
        for name, seconds in forecast.expected_starts(cycle):
            near = abs(told.get(name, 0) - now - seconds) < max(_DRIFT_SECONDS, _DRIFT * seconds)
            self._starts[name] = told[name] if near else now + seconds
        self._next_forecast = now + (time.thread_time() - began) / _LOAD

    def _statuses(
        self, view: ClusterView, quotas: Quotas, waits: Mapping[Wait, str], now: float
    ) -> dict[str, TeamQuotaStatus]:
        waiting: defaultdict[str, list[Gang]] = defaultdict(list)
        for wait in waits:
            waiting[quotas.team(wait.gang.namespace).name].append(wait.gang)
        changed, asked = {}, {}
        for stored in view.team_quotas:
            name = stored.team.name
            recently = self.recently_borrowed.get(name, 0)
            status = teams.status_of(stored, quotas, waiting[name], recently, now)
            asked[name] = status.waiting or 0
            if status != stored.status:
                changed[name] = status
        metrics.set_teams(
            {t.name: sum(each.count for each in t.guaranteed) for t in quotas.teams}, asked
        )
        return changed

    async def _write(self, changes: _Changes, now: float) -> None:
        kube = self._kube
        self._refused = {what: at for what, at in self._refused.items() if now < at}
        for name, status in changes.statuses.items():
            if (what := f"the status of the team {name}") not in self._refused:
                where = path(team_quota.PLURAL, None, name, "status", group=API_VERSION)
                await self._try(what, kube.patch(where, {"status": status.to_json()}), now)
        for namespace, text in changes.listings.items():
            if (what := f"the queue of the namespace {namespace}") not in self._refused:
                await self._try(what, self._list(namespace, text), now)

    async def _list(self, namespace: str, text: str) -> None:
        name = queue_listing.CONFIG_MAP
        if text:
            await self._kube.store(namespace, name, {queue_listing.KEY: text})
        else:
            await self._kube.delete(path("configmaps", namespace, name), None)

    async def _try(self, what: str, write: Awaitable[object], now: float) -> None:
        try:
            await write
        except ApiError as error:
            _log.warning("writing %s: %s", what, error)
            if not error.passing:
                self._refused[what] = now + _REFUSED_SECONDS


def _held(
    view: ClusterView, quotas: Quotas, bound: Sequence[WatchedPod], now: float
) -> list[Entry]:
    """Also exports the jobs' utilisation, where their nodes' agents report any."""
    idle = {
        name: each.gpus_idle
        for name, each in view.measured.items()
        if each.gpus_idle is not None and now - each.at < _FRESH_SECONDS
    }
    seen = list(accounting.held(quotas, (p for p in bound if p.node in idle), view.live, idle))
    metrics.set_utilisation(usage.utilisation(seen))
    return [
        *seen,
        *accounting.held(quotas, (p for p in bound if p.node not in idle), view.live, {}),
    ]
