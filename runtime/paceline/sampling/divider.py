"""Shares of each batch that follow the ranks' speeds, within their memory."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from paceline.balance.balancer import Balancer
from paceline.balance.costs import FIGURES, Costs
from paceline.balance.shares import UNLIMITED, Shares, proportional, recalled
from paceline.balance.speed import Floats
from paceline.common.log import logger
from paceline.hardware.cgroup import cpu_quota
from paceline.hardware.clock import Timing
from paceline.hardware.devices import Device
from paceline.job.seams import Learned, Part
from paceline.job.session import Session
from paceline.sampling.by_cost import CostDealer
from paceline.sampling.deal import Deal, Pieces, evenly
from paceline.sampling.memory import Memory, presumed_rooms

Weight = Callable[[Any], float | torch.Tensor]


@dataclass(frozen=True)
class Sharing:
    """The rules by which batches are divided."""

    weight: Weight | None = None
    follow_speed: bool = True
    converted: bool = False
    """Whether the script was written for even shares. It starts at them, and is held to them."""
    least: int = 1
    """No rank takes fewer samples, if it takes any."""
    most: int = UNLIMITED
    """The largest share of this rank."""
    piece: int | None = None
    """If set, a share is cut into pieces of at most so many samples. `UNLIMITED` is what fits."""
    whole_pieces: bool = False
    """Whether pieces are the script's own micro-batches, which the trainer deals itself."""
    by_cost: bool = False
    """Whether the script gives each sample's cost."""

    @property
    def is_declared(self) -> bool:
        """Whether the script has said that its loss is a mean, so that samples can be dealt."""
        is_told = self.weight or self.piece or self.by_cost
        return not self.whole_pieces and bool(is_told or not self.converted)


class SampleDivider:
    """The work divider for samples. Constructing it is collective."""

    def __init__(self, session: Session, device: Device, rules: Sharing, *, may_drop: bool) -> None:
        self._session, self._progress, self._rules = session, session.progress, rules
        self._follow_speed = rules.follow_speed and rules.is_declared
        self.device = device
        self.by_cost = rules.by_cost
        """Whether work is dealt by `costs`, here or by a trainer. Set alike on all ranks."""
        self.weighs_by_shares = rules.weight is None and not may_drop
        self._memory = Memory(device, sharers=session.world.local_size)
        self._gibibytes = round(device.capacity() / 2**30)
        self.room, self._speed = UNLIMITED, 0.0
        self.growth = 1.0
        """Of this rank's largest piece over the script's own, if a trainer has dealt the step."""
        self._balancer: Balancer | None = None
        self._held = self._started = self._told_of_memory = False
        self._meet()

    def _meet(self) -> None:
        """Collective."""
        session, rules = self._session, self._rules
        self._rank, self.costs = session.peers.rank, Costs(session.peers.size)
        self._dealer: CostDealer | None = None
        if rules.by_cost:
            rows, in_pieces = rules.piece or rules.most, bool(rules.piece)
            self._dealer = CostDealer(
                session, self.costs, rows, in_pieces=in_pieces, follow_speed=rules.follow_speed
            )
        # Before any step has shown what fits, a GPU's memory is the safest guide to its share.
        cores = "" if self.device.is_async else cpu_quota() / session.world.local_size
        own = self._gibibytes, rules.most, f"{self.device.name} {self._gibibytes} {cores}"
        self._capacities, self._limits, self._kinds = zip(*session.peers.gather(own), strict=True)
        by_memory = rules.follow_speed and all(self._capacities) and not rules.converted
        self._start_weights = self._capacities if by_memory else None
        self._rooms: Sequence[int] = self._limits

    def regroup(self) -> bool:
        """Collective. Start from what each member has shown. False if a batch does not fit."""
        room = UNLIMITED if self._rules.piece or self.by_cost else self.room
        own = sum(self.shares), self._speed, room
        self._meet()
        batches, speeds, rooms = zip(*self._session.peers.gather(own), strict=True)
        self._rooms = [*map(min, self._limits, presumed_rooms(rooms, speeds, self._capacities))]
        if sum(self._rooms) < (batch := max(batches)):
            return False
        known = [speed for speed in speeds if speed] or [1.0]
        weights = [speed or math.fsum(known) / len(known) for speed in speeds]
        self._start(batch, proportional(batch, weights, self._rooms, least=self._rules.least))
        return True

    def learned(self) -> Learned:
        return [*zip(self._kinds, self.computed, strict=False)]

    def recall(self, learned: Learned) -> None:
        if self._follow_speed and (shares := recalled(learned, self._kinds, sum(self.shares))):
            self._start(sum(self.shares), shares)

    def fits_without(self, ranks: Collection[int]) -> bool:
        rooms = [room for rank, room in enumerate(self._rooms) if rank not in ranks]
        return bool(rooms) and sum(rooms) >= sum(self.shares)

    def fits_evenly(self, ranks: int) -> bool:
        """Whether so many ranks like the smallest hold a batch."""
        return ranks > 0 and (
            self._rules.whole_pieces or ranks * min(self._rooms) >= sum(self.shares)
        )

    def can_spare_any(self) -> bool:
        rooms = self._rooms
        return len(rooms) == 1 or sum(rooms) - max(rooms) >= sum(self.shares)

    @property
    def shares(self) -> Shares:
        if not self._balancer:
            return ()
        if self.by_cost:
            return proportional(self._balancer.batch, self.costs.speeds.tolist(), self._limits)
        return self._balancer.shares

    @property
    def computed(self) -> Shares:
        return self.shares

    def stop_rebalancing(self) -> None:
        if self._held:
            return
        self._held, self._follow_speed, self._progress.balanced = True, False, False
        self.by_cost = False
        if self._balancer and self._rules.converted:
            self._start(sum(self.shares), None)
        elif self._balancer:
            self._balancer.follow_speed = False

    def deal(
        self, size: int, stock: Shares | None = None, costs: Sequence[float] | None = None
    ) -> Deal:
        """The first size asked for counts as that of a full batch."""
        # A batch sampler need not state its size, and its first batch may be an unusual one.
        if self._balancer is None or size >= 2 * self._balancer.batch:
            self._start(size, self.shares if all(self.shares) else None)
        if self._dealer and self.by_cost and costs:
            return self._dealer.deal(costs)
        shares = stock if stock and self._keeps(stock) else self._cut(size)
        pieces = self._pieces(shares, as_stock=shares == stock or len(set(shares)) == 1)
        return Deal(shares, self._rank, self._rules.least, shares == stock, pieces)

    def weight(self, part: Part) -> float:
        if isinstance(pieces := part.batch, Pieces):
            pieces.weights = list(map(self._weigh, pieces.batches, pieces.samples))
            return math.fsum(pieces.weights)
        return self._weigh(part.batch, max(part.shares[self._rank] - part.dropped, 0))

    def before_step(self, *, new_pass: bool) -> None:
        if not self._started:
            self._started = True
            self._memory.before_training()
        if new_pass:
            self._memory.before_pass()
        self._memory.before_step()

    def after_step(self, part: Part) -> int:
        if part.sizes:  # Rounded down, so that memory is judged at few sizes.
            tokens = max(int(max(size.tokens for size in part.sizes)), 1)
            return self._memory.after_step(tokens & -1 << max(tokens.bit_length() - 3, 0))
        self.room = self._memory.after_step(max(int(part.at_once * self.growth), 1))
        return UNLIMITED if self._rules.piece else self.room

    def learn(self, timing: Timing) -> Sequence[float]:
        return self.costs.learn(timing.pieces, timing.compute)

    def observe(
        self, shares: Shares, seconds: Floats, room: Sequence[int], told: Floats
    ) -> tuple[Sequence[float], Sequence[float]]:
        if self.by_cost:
            self.costs.hear(told[:, :FIGURES])
            if self._dealer:
                self._dealer.room = room
            speeds = self.costs.speeds if self.costs.is_known else np.array(shares) / seconds
            self._speed = float(speeds[self._rank])
            return self.costs.parts, speeds.tolist()
        balancer = self._balancer
        assert balancer is not None
        if (as_if_full := balancer.as_full_batch(shares, seconds)) is not None:
            balancer.observe(as_if_full, room=room)
        if self._rank in balancer.short_of_memory and not self._told_of_memory:
            self._told_of_memory = True
            logger.info(
                "rank %d is quick enough for a larger share, but has memory for about %d samples",
                *(self._rank, room[self._rank]),
            )
        estimate = balancer.estimate
        speeds = np.array(shares) / seconds
        if estimate:
            speeds = estimate.samples / estimate.seconds
        self._speed, self._rooms = float(speeds[self._rank]), [*map(min, self._limits, room)]
        return [share / balancer.batch for share in balancer.shares], speeds.tolist()

    def expect(self, size: int) -> None:
        """The samples of a full batch, before the first step."""
        self._start(size, None)

    def _start(self, size: int, known: Shares | None) -> None:
        self._balancer = Balancer(
            size,
            limits=self._limits,
            weights=known or self._start_weights,
            least=self._rules.least,
            follow_speed=self._follow_speed,
        )
        self._progress.global_batch = size

    def _keeps(self, stock: Shares) -> bool:
        """DDP weighs ranks alike, so moving samples between unequal batches would reweigh them."""
        fixed = not self._rules.is_declared
        even = not fixed and len(set(self.shares)) == 1
        return len(stock) == len(self._limits) and (fixed or even or len(set(stock)) > 1)

    def _cut(self, size: int) -> Shares:
        assert self._balancer is not None
        if self._held and size < self._balancer.batch and not self._rules.converted:
            ends = [min(end, size) for end in accumulate(self.shares, initial=0)]
            return tuple(end - start for start, end in pairwise(ends))
        if self._rules.whole_pieces:  # The job was resized.
            piece = self._rules.piece if self._rules.piece and not size % self._rules.piece else 1
            return tuple(count * piece for count in evenly(size // piece, len(self._limits)))
        return self._balancer.cut(size)

    def _pieces(self, shares: Shares, *, as_stock: bool) -> Shares | None:
        rules, share = self._rules, shares[self._rank]
        if rules.piece is None:
            return None
        if rules.whole_pieces or (as_stock and rules.converted and rules.piece != UNLIMITED):
            # The script's own micro-batches, of which only the last is short.
            starts = range(0, max(shares) if rules.whole_pieces else max(share, 1), rules.piece)
            return tuple(min(max(share - start, 0), rules.piece) for start in starts)
        # A size that the script has stated is known to fit.
        piece = self.room if rules.piece == UNLIMITED else rules.piece
        return evenly(share, -(-max(share, 1) // piece))

    def _weigh(self, batch: Any, samples: int) -> float:
        weight = float(self._rules.weight(batch) if self._rules.weight and samples else samples)
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight(batch) must be finite and not negative, but is {weight}")
        return weight
