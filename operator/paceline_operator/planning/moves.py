"""A worker's move: a successor with its index starts elsewhere and joins, and then it leaves.

The scheduler asks for that on the worker's pod, up to a time. A successor that fails has cost the
gang nothing, so it spends no retry.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paceline_core.api.status import Attempt
from paceline_core.contract.worker import Outcome
from paceline_operator.model.pod import Pod

# For a successor to start and join, from the end of the request.
_JOIN_SECONDS = 600


class Move(NamedTuple):
    old: Pod
    until: float
    successor: Pod | None

    def lacks_successor(self, now: float) -> bool:
        """Kueue would delete it as one too many."""
        return not self.successor and now < self.until and not self.old.in_kueue

    @property
    def has_left(self) -> bool:
        """By itself, which it does only when its successor has joined."""
        return self.old.outcome == Outcome.LEFT and not (self.old.gone_by or self.old.disruption)

    @property
    def ends_at(self) -> float:
        """When the successor is deleted. Before the request ends, another would follow it."""
        coming = self.successor and self.successor.world_size and not self.successor.exit
        return self.until + (_JOIN_SECONDS if coming else 0)


def of(attempt: Attempt, pods: Sequence[Pod]) -> Iterator[Move]:
    """Those that were asked for or have a successor, whether or not their time is up."""
    own = {(pod.index, pod.generation): pod for pod in pods if pod.attempt == attempt.number}
    for index, worker in enumerate(attempt.workers or ()):
        generation = worker.generation or 0
        old, successor = own.get((index, generation)), own.get((index, generation + 1))
        if old and worker.presence != "Absent" and (old.move_until or successor):
            yield Move(old, old.move_until or 0, successor)
