"""Stores the record of usage, and what users may know of it, of their teams and of the nodes."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from paceline_core.api import node_summary, team_summary, usage_record
from paceline_core.api.node_summary import NodeSummary
from paceline_core.api.team_quota import DeviceCount
from paceline_core.api.team_summary import TeamSummary
from paceline_core.api.usage_record import Span, UsageRecord
from paceline_core.gpu_resources import gpus_in
from paceline_core.kube import ApiError, Kube, path
from paceline_core.measurements import best_links
from paceline_scheduler.cluster.state import ClusterView
from paceline_scheduler.model.teams import Allotment

_log = logging.getLogger(__name__)
# A day of minutes. While the record cannot be written, older ones are given up.
_MAX_UNWRITTEN = 1440


class Publisher:
    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube, self._home = kube, namespace
        self._unwritten: list[Span] = []
        self._troubles: dict[str, str] = {}

    async def publish(self, span: Span, view: ClusterView) -> None:
        self._unwritten = [*self._unwritten[-_MAX_UNWRITTEN:], span]
        await self._try("the record of usage", self._record())
        await self._try("the summary of the nodes", self._nodes(view, span.end))
        await self._try("the summaries of the teams", self._teams(view))

    async def _record(self) -> None:
        """A damaged record is left for someone to mend, and a cluster without GPUs is not kept."""
        spans = [span for span in self._unwritten if span.entries]
        if not spans:
            self._unwritten = []
            return
        own = path("configmaps", self._home, usage_record.CONFIG_MAP)
        stored, start = await self._kube.find(own), spans[0].start
        record = await asyncio.to_thread(usage_record.read, stored)
        record = record or UsageRecord(since=start, detailed_since=start, through=start)
        record = await asyncio.to_thread(record.extended(spans).compact)
        data = {usage_record.KEY: record.model_dump_json()}
        if stored:
            await self._kube.patch(own, {"data": data | {usage_record.FIRST_KEY: None}})
        else:
            await self._kube.store(self._home, usage_record.CONFIG_MAP, data)
        self._unwritten = []
        for namespace in {row.namespace for span in spans for row, _ in span.entries} - {""}:
            copy = await asyncio.to_thread(record.of_namespace, namespace)
            await self._hand_out(
                namespace, usage_record.COPY, usage_record.KEY, copy.model_dump_json()
            )

    async def _nodes(self, view: ClusterView, now: float) -> None:
        text = await asyncio.to_thread(lambda: summarise_nodes(view, now).encode())
        await self._kube.store(self._home, node_summary.CONFIG_MAP, {node_summary.KEY: text})

    async def _teams(self, view: ClusterView) -> None:
        name, key, wanted = team_summary.CONFIG_MAP, team_summary.KEY, summarise_teams(view)
        pages = self._kube.pages(path("configmaps"), fieldSelector=f"metadata.name={name}")
        stored = {
            each["metadata"]["namespace"]: (each.get("data") or {}).get(key)
            async for page in pages
            for each in page["items"]
        }
        for namespace in stored.keys() - wanted.keys():
            await self._kube.delete(path("configmaps", namespace, name), None)
        for namespace, text in wanted.items():
            if stored.get(namespace) != text:
                await self._hand_out(namespace, name, key, text)

    async def _hand_out(self, namespace: str, name: str, key: str, text: str) -> None:
        # A namespace may be absent, on its way out, or have no room for a ConfigMap.
        with suppress(ApiError):
            await self._kube.store(namespace, name, {key: text})

    async def _try(self, what: str, write: Awaitable[None]) -> None:
        try:
            await write
            self._troubles.pop(what, None)
        except (ApiError, ValueError) as error:
            if self._troubles.get(what) != str(error):
                _log.warning("cannot write %s: %s", what, error)
            self._troubles[what] = str(error)


def summarise_nodes(view: ClusterView, now: float) -> NodeSummary:
    free = {n.name: {r: c for r, c in gpus_in(n.allocatable).items() if c} for n in view.nodes}
    for node, pod in view.bookings:
        for resource in (own := free.get(node, {})):
            own[resource] = max(0, own[resource] - pod.requests.get(resource, 0))
    links = best_links(view.measured)
    return NodeSummary(
        at=now,
        measured={
            name: replace(each, bandwidth_from={name: links[name]} if name in links else {})
            for name, each in view.measured.items()
            if name in free
        },
        free_gpus={name: counts for name, counts in free.items() if counts},
        suspected={
            name: suspicion.model_copy(update={"message": "ask an administrator why"})
            for each in view.suspects
            for name, suspicion in each.at(now).items()
        },
    )


def summarise_teams(view: ClusterView) -> Mapping[str, str]:
    """By namespace. One that several teams name is the oldest's."""
    found: dict[str, str] = {}
    for stored in reversed(view.team_quotas):
        summary = TeamSummary(
            name=stored.team.name,
            namespaces=list(stored.team.namespaces),
            guaranteed=_counts(stored.team.guaranteed),
            limit=_counts(stored.team.limit),
            models=stored.status.models or [],
            waiting=stored.status.waiting or 0,
        )
        found |= dict.fromkeys(summary.namespaces, summary.model_dump_json(exclude_none=True))
    return found


def _counts(allotments: Iterable[Allotment]) -> list[DeviceCount]:
    return [DeviceCount(model=each.model or None, count=each.count) for each in allotments]
