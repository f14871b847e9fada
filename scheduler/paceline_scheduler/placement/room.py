"""Counts how many of a gang's workers fit, node by node.

The count is exact for workers that are alike and unconstrained. For others it is an upper bound:
roles may want the same room, and rules may reach beyond one node.
"""

from collections import Counter
from collections.abc import Collection

from paceline_scheduler.model.records import Gang
from paceline_scheduler.placement.ledger import Ledger


class Room:
    """One gang's room, kept up to date as bookings come and go."""

    def __init__(self, ledger: Ledger, gang: Gang) -> None:
        self._gang = gang
        self._roles = [_RoleRoom(ledger, role.gang) for role in gang.roles]

    @property
    def workers(self) -> int:
        if len(self._roles) == 1:
            return self._roles[0].workers
        return sum(min(role.workers, role.gang.size) for role in self._roles)

    @property
    def enough(self) -> bool:
        return self.workers >= self._gang.min_size

    def recount(self, nodes: Collection[str]) -> None:
        for role in self._roles:
            role.recount(nodes)


def has_room(ledger: Ledger, gang: Gang) -> bool:
    """As `Room.enough`, but it stops counting as soon as it knows."""
    if gang.demands:
        return Room(ledger, gang).enough
    counts: Counter[str] = Counter()
    for host in ledger.eligible(gang).values():
        if slots := host.slots(gang.demand.footprint):
            pool = "" if gang.mixes else host.model_for(gang)
            counts[pool] += slots
            if counts[pool] >= gang.min_size:
                return True
    return False


class _RoleRoom:
    """The room for workers that are alike, on each GPU model."""

    def __init__(self, ledger: Ledger, gang: Gang) -> None:
        self.gang, self._hosts = gang, ledger.eligible(gang)
        self._slots: dict[str, int] = {}
        self._by_model: Counter[str] = Counter()
        self.recount([host.node.name for host in ledger.vacant(gang)])

    @property
    def workers(self) -> int:
        counts = self._by_model.values()
        return sum(counts) if self.gang.mixes else max(counts, default=0)

    def recount(self, nodes: Collection[str]) -> None:
        gang, footprint = self.gang, self.gang.demand.footprint
        for name in nodes:
            if (host := self._hosts.get(name)) and (
                change := host.slots(footprint) - self._slots.get(name, 0)
            ):
                self._slots[name] = self._slots.get(name, 0) + change
                self._by_model[host.model_for(gang)] += change
