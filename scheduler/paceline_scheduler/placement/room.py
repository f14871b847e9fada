"""Counts how many of a gang's workers fit, node by node.

The count is exact for workers that are alike and unconstrained. For others it is an upper bound:
roles may want the same room, and rules may reach beyond one node. No worker counts
where those that fit could not hold the gang's state together.
"""

from collections import Counter, defaultdict
from collections.abc import Collection

from paceline_scheduler.model.records import Gang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.sharding import room_on


class Room:
    """One gang's room, kept up to date as bookings come and go."""

    def __init__(self, ledger: Ledger, gang: Gang) -> None:
        self._gang = gang
        self._roles = [_RoleRoom(ledger, role.gang) for role in gang.roles]

    @property
    def workers(self) -> int:
        if len(self._roles) == 1:
            return self._roles[0].workers
        if self.missing_bytes:
            return 0
        return sum(min(role.slots, role.gang.size) for role in self._roles)

    @property
    def missing_bytes(self) -> float:
        """The state that the workers that fit could not hold, even on the largest devices."""
        if not (state := self._gang.workload.divided_bytes):
            return 0
        holding = (r for r in self._roles if r.gang.demand.gpus or not self._gang.demand.gpus)
        return max(0, state - sum(role.most_state for role in holding))

    @property
    def enough(self) -> bool:
        return self.workers >= self._gang.min_size

    def recount(self, nodes: Collection[str]) -> None:
        for role in self._roles:
            role.recount(nodes)


def has_room(ledger: Ledger, gang: Gang) -> bool:
    """As `Room.enough`, but it stops counting as soon as it knows."""
    if gang.demands or gang.workload.divided_bytes:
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
        self._state = gang.workload.divided_bytes
        self._by_room: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """For each set of models that it may use together, the slots by the state they hold."""
        self.recount([host.node.name for host in ledger.vacant(gang)])

    @property
    def slots(self) -> int:
        counts = self._by_model.values()
        return sum(counts) if self.gang.mixes else max(counts, default=0)

    @property
    def workers(self) -> int:
        if not self._state:
            return self.slots
        enough = (pool for pool in self._by_room.values() if self._held_in(pool) >= self._state)
        return max((pool.total() for pool in enough), default=0)

    @property
    def most_state(self) -> int:
        return max(map(self._held_in, self._by_room.values()), default=0)

    def recount(self, nodes: Collection[str]) -> None:
        gang, footprint = self.gang, self.gang.demand.footprint
        for name in nodes:
            if (host := self._hosts.get(name)) and (
                change := host.slots(footprint) - self._slots.get(name, 0)
            ):
                self._slots[name] = self._slots.get(name, 0) + change
                self._by_model[host.model_for(gang)] += change
                if self._state:
                    pool = "" if gang.mixes else host.model_for(gang)
                    self._by_room[pool][room_on(host, gang)] += change

    def _held_in(self, pool: Counter[int]) -> int:
        held, left = 0, self.gang.size
        for room in sorted(pool, reverse=True):
            taken = min(left, pool[room])
            held, left = held + taken * room, left - taken
        return held
