"""Finds the other agents, and picks the few that this one measures."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from paceline_core.contract import node
from paceline_core.kube import ApiError, Kube, path
from paceline_core.pods import Json

_log = logging.getLogger(__name__)
_EACH_TIER, _AT_LEAST = 2, 4


@dataclass(frozen=True)
class Peer:
    node: str
    address: str
    zone: str = ""


def choose(me: Peer, others: Iterable[Peer], rack: Collection[str]) -> list[Peer]:
    """At most six: two in the rack, two elsewhere in the zone, and two in other zones.

    Each agent takes those that follow it on a ring, so within a tier each also serves as many.
    """
    start = _position(me)
    ring = sorted(others, key=lambda peer: (_position(peer) - start) % 2**64)
    tiers: dict[tuple[bool, bool], list[Peer]] = {}
    for peer in ring:
        near = peer.zone == me.zone
        tiers.setdefault((near, near and peer.node in rack), []).append(peer)
    chosen = [peer for tier in tiers.values() for peer in tier[:_EACH_TIER]]
    spare = [peer for peer in ring[: 2 * _AT_LEAST] if peer not in chosen]
    return chosen + spare[: max(0, _AT_LEAST - len(chosen))]


def _position(peer: Peer) -> int:
    return int.from_bytes(hashlib.sha256(peer.node.encode()).digest()[:8])


class Directory:
    """Reads the agents' Service. It asks less often as the cluster grows and the answer with it,
    so that the cost to each node stays flat."""

    def __init__(self, kube: Kube, namespace: str, service: str, node_name: str) -> None:
        self._kube, self._namespace, self._service, self._node = kube, namespace, service, node_name
        self._addresses: frozenset[str] = frozenset()
        self._doubted = False
        self.chosen: list[Peer] | None = None
        """None until the first answer."""
        self.own_node: Json | None = None

    def admits(self, address: str) -> bool:
        known = address in self._addresses
        self._doubted |= not known
        return known

    def doubt(self) -> None:
        """A peer has gone: look again soon."""
        self._doubted = True

    async def run(self) -> None:
        started = time.monotonic()
        while True:
            self._doubted = False
            try:
                await self._refresh()
            except ApiError as error:
                _log.warning("cannot list the other agents: %s", error)
                self._doubted = True
            soonest = max(2, len(self._addresses) / 10)
            # Agents of a new installation arrive together, so look often at first.
            for _ in range(1 if time.monotonic() < started + 30 else 30):
                await asyncio.sleep(soonest)
                if self._doubted:
                    break

    async def _refresh(self) -> None:
        slices = path("endpointslices", self._namespace, group="discovery.k8s.io/v1")
        selector = f"kubernetes.io/service-name={self._service}"
        agents = {
            endpoint["nodeName"]: Peer(
                endpoint["nodeName"], endpoint["addresses"][0], endpoint.get("zone", "")
            )
            async for page in self._kube.pages(slices, labelSelector=selector)
            for item in page["items"]
            for endpoint in item.get("endpoints") or ()
            if "nodeName" in endpoint and not endpoint["conditions"].get("terminating")
        }
        self.own_node = await self._kube.get(path("nodes", None, self._node))
        labels = self.own_node["metadata"].get("labels", {})
        rack = set()
        if node.RACK in labels:
            query = {"labelSelector": f"{node.RACK}={labels[node.RACK]}", "resourceVersion": "0"}
            mates = await self._kube.get(path("nodes"), **query)
            rack = {mate["metadata"]["name"] for mate in mates["items"]}
        self._addresses = frozenset(agent.address for agent in agents.values())
        agents.pop(self._node, None)
        self.chosen = choose(Peer(self._node, "", labels.get(node.ZONE, "")), agents.values(), rack)
