"""One pass over the queue: records in, decisions out, the clock passed in."""

from itertools import chain

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.placement.gangs import place_gang
from paceline_scheduler.placement.sharding import lacking, with_room_for_state
from paceline_scheduler.queue import auction, guarantees, joins
from paceline_scheduler.queue.admission import Admission
from paceline_scheduler.queue.decisions import Decision
from paceline_scheduler.queue.eviction import incomplete, move
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import Policy
from paceline_scheduler.queue.snapshot import Snapshot

# A start looks at every node. After this many looks the snapshot is old, and a new cycle goes on.
_NODES_A_CYCLE = 500_000


class Cycle:
    """One decision on one snapshot. Afterwards `ledger` has the gangs that start booked too."""

    def __init__(self, snapshot: Snapshot, policy: Policy) -> None:
        self.snapshot, self.occupancy = snapshot, Occupancy(snapshot, policy)
        self.ledger, self.quotas = self.occupancy.ledger, self.occupancy.quotas
        self.decisions = self.occupancy.decisions

    def decide(self, *, may_move: bool = True) -> list[Decision]:
        self._run_steps(may_move)
        self.occupancy.drop_reservations()
        return self.decisions

    def _run_steps(self, may_move: bool) -> None:
        occupancy = self.occupancy
        waiting = [with_room_for_state(self.ledger, gang) for gang in self.snapshot.waiting]

        # 1. Start the gangs that were moved, and auction the GPU models among the rest. Evicted
        # gangs still bid, so the awards hold while they save.
        admission = Admission(occupancy)
        waiting = [g for g in waiting if not (g.destination and admission.complete_move(g))]
        away = occupancy.cooldowns.due_back(
            chain(self.snapshot.waiting, occupancy.running), occupancy.now
        )
        homeless = (each.gang.waiting() for each in away if not each.has_destination)
        admission.awards = auction.hold(occupancy, [*waiting, *homeless])

        # 2. Complete or evict the gangs that run in part, and replace the workers that are lost.
        for running in list(occupancy.running):
            self._repair(running)
        leaving = len(occupancy.leaving)

        # 3. Serve the gangs that are within their team's guarantee.
        guarantees.serve(admission, waiting)

        # 4. Start the gangs that were shrunk, in the room that was kept for them.
        for gang in waiting:
            if gang.shrunk and gang.name not in admission.served:
                admission.start(admission.relaxed(gang))

        # 5. Serve the rest in order. Each starts, or evicts, or reserves room, or waits.
        for gang in admission.in_order(waiting):
            if len(occupancy.started) * len(self.ledger.hosts) >= _NODES_A_CYCLE:
                return
            admission.serve(gang)

        # 6. Let the gangs that regroup grow into the room that is left.
        joins.grow(occupancy, admission.blocked)

        # 7. Move one running gang to better room, unless room is being cleared already.
        if not may_move or len(occupancy.leaving) != leaving:
            return
        if relocation := move.in_place(occupancy, admission.awards, admission.blocked):
            self.decisions.append(relocation)
        else:
            for eviction in move.evictions(occupancy, admission.awards, admission.blocked):
                occupancy.evict(eviction)

    def _repair(self, gang: RunningGang) -> None:
        occupancy = self.occupancy
        if gang.unplanned and (placement := place_gang(self.ledger, lacking(self.ledger, gang))):
            occupancy.complete(gang, placement)
        elif eviction := incomplete.eviction(gang, occupancy.policy, occupancy.now):
            occupancy.evict(eviction)
        else:
            joins.serve(occupancy, gang)
