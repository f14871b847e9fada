"""Keeps other schedulers out of the room that a gang has preempted, with a passing taint.

A preempted pod's controller makes a new one at once, and the default scheduler would bind it the
moment that the room is free. It honours only its own pods' nominations, but it honours any taint.
This needs the right to patch nodes, which the chart does not grant. Without it nothing is held.
"""

import asyncio
import logging
from collections.abc import Collection

from paceline_core.kube import ApiError, Kube, path
from paceline_scheduler.model.records import Node
from paceline_scheduler.model.rules import HOLD_TAINT

TOLERATION = {"key": HOLD_TAINT, "operator": "Exists", "effect": "NoSchedule"}
_log = logging.getLogger(__name__)
# A pod that is stuck while terminating must not close its node for ever.
_LONGEST_SECONDS = 600
_TRIES = 3


class NodeHolds:
    """Which nodes should have the taint. Any other that has it loses it, whoever put it there."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._wanted: dict[str, dict[str, float]] = {}
        """By node and gang, until when."""
        self._tainted: set[str] = set()
        self._writing = asyncio.Lock()

    def __contains__(self, node: str) -> bool:
        return node in self._wanted or node in self._tainted

    def add(self, node: str, gang: str, now: float) -> None:
        self._wanted.setdefault(node, {})[gang] = now + _LONGEST_SECONDS

    def expire(self, nodes: Collection[Node], needy: Collection[str], now: float) -> set[str]:
        """Keep only the holds of `needy` gangs. Returns the nodes whose taint should now go."""
        self._wanted = {
            node: kept
            for node, gangs in self._wanted.items()
            if (kept := {g: until for g, until in gangs.items() if g in needy and now < until})
        }
        self._tainted = {n.name for n in nodes for taint in n.taints if taint.key == HOLD_TAINT}
        return self._tainted - self._wanted.keys()

    async def sync(self, node: str) -> None:
        """Add or remove the node's taint. If that fails, preemption goes on without it."""
        async with self._writing:
            for _ in range(_TRIES):
                try:
                    await self._write(node)
                    return
                except ApiError as error:
                    if error.status == 403:
                        _log.info("%s is not held for its gang: no right to patch nodes", node)
                        return
                    if error.status != 409:
                        _log.warning("writing the taints of %s: %s", node, error)
                        return

    async def _write(self, node: str) -> None:
        body = await self._kube.get(path("nodes", None, node))
        present = body["spec"].get("taints", [])
        taints = [taint for taint in present if taint["key"] != HOLD_TAINT]
        if node in self._wanted:
            taints.append({"key": HOLD_TAINT, "effect": "NoSchedule"})
        if len(taints) != len(present):
            # The list is replaced whole, so the version guards other writers' taints.
            version = {"resourceVersion": body["metadata"]["resourceVersion"]}
            change = {"metadata": version, "spec": {"taints": taints}}
            await self._kube.patch(path("nodes", None, node), change)
