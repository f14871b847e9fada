"""Cutting a batch into whole shares.

Every rank runs this on the same numbers and must get the same answer on any processor, so it uses
only correctly rounded arithmetic, and breaks ties by rank.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

UNLIMITED = 2**31
"""A limit that no share reaches."""

Shares = tuple[int, ...]
"""The samples that each rank takes from one batch."""


def grain(batch: int, ranks: int) -> int:
    """The power of two in whose multiples shares move: 16 to 32 of them make an even share.

    That is fine enough to balance within a few percent, and keeps batch shapes few and aligned.
    """
    return 1 << max(0, (batch // (ranks * 16)).bit_length() - 1)


def equalise(
    batch: int,
    fixed: Sequence[float],
    per_sample: Sequence[float],
    caps: Sequence[int],
    *,
    least: int = 1,
    unit: int = 1,
) -> Shares:
    """The shares with which the last rank finishes soonest, if each takes `fixed + per_sample * n`.

    A share is never above its cap. It is at least `least`, unless the batch is too small to give
    every rank that: then the slowest get nothing. All but a remainder is dealt in whole `unit`s.
    """
    if sum(caps) < batch:
        raise ValueError(
            f"a batch of {batch} samples does not fit: the ranks hold at most {sum(caps)} in all. "
            "Raise max_samples, add workers, or use a smaller batch with gradient accumulation."
        )
    shares = [0] * len(caps)
    floor = max(least, unit)

    def finish(rank: int, more: int) -> tuple[float, int]:
        return fixed[rank] + per_sample[rank] * (shares[rank] + more), rank

    left = batch
    for _, rank in sorted(finish(rank, floor) for rank in range(len(caps))):
        if left >= min(floor, batch):
            shares[rank] = min(floor, caps[rank], left)
            left -= shares[rank]
    if sum(cap for cap, share in zip(caps, shares, strict=True) if share) < batch:
        return equalise(batch, fixed, per_sample, caps)
    for step in (unit, 1):
        queue = [finish(rank, step) for rank, share in enumerate(shares) if share]
        heapq.heapify(queue)
        while left >= step and queue:
            _, rank = heapq.heappop(queue)
            if shares[rank] + step <= caps[rank]:
                shares[rank] += step
                left -= step
                heapq.heappush(queue, finish(rank, step))
    return tuple(shares)


def recalled(learned: Sequence[tuple[str, int]], kinds: Sequence[str], batch: int) -> Shares | None:
    """For ranks of these kinds, the mean share that each kind had in an earlier run.

    Only with the same kinds and batch is it known to fit their memory.
    """
    totals, counts = Counter[str](), Counter(kinds)
    for kind, share in learned:
        totals[kind] += share
    if Counter(kind for kind, _ in learned) != counts or abs(totals.total() - batch) > len(kinds):
        return None
    return tuple(max(totals[kind] // counts[kind], 1) for kind in kinds)


def proportional(
    batch: int, weights: Sequence[float], caps: Sequence[int], *, least: int = 1, unit: int = 1
) -> Shares:
    """Shares of `batch` in proportion to `weights`, as nearly as whole samples and caps allow."""
    tiny = math.fsum(weights) * 1e-9
    per_sample = [1 / max(weight, tiny) for weight in weights]
    # Half a unit's head start makes this round to the nearest, not in favour of large shares.
    head_start = [-cost * unit / 2 for cost in per_sample]
    return equalise(batch, head_start, per_sample, caps, least=least, unit=unit)
