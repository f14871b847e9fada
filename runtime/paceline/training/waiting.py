"""Leaving out of a step's compute the time that the script waits in collectives of its own.

A quick rank would otherwise look as slow as the one that it waits for.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from paceline.common.nested import tensors_in
from paceline.compat import internals
from paceline.guards.rebalancing import Rebalancing
from paceline.job.seams import DrawnBatch, Request, StepParticipant
from paceline.job.session import Session

_STEPS_TO_WATCH = 3


class OwnCollectives:
    """A part of the session. From now on, torch.distributed's calls pause the running clock."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.on_gather: Callable[[Any], None] | None = None
        """Sees what the script gives to each all_gather in a step."""
        self.on_error: Callable[[RuntimeError], None] | None = None
        """Sees what any call raises, in any thread."""
        self._plain = {
            (o, name): vars(o)[name] for o, name in internals.calls_that_wait_for_peers()
        }
        for owner, name in self._plain:
            setattr(owner, name, self._pausing(name, getattr(owner, name)))

    def close(self) -> None:
        for (owner, name), method in self._plain.items():
            setattr(owner, name, method)

    def _pausing(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            clock = self._session.clock
            try:
                # What other threads and backward's hooks send travels beside the compute.
                if (
                    clock is None
                    or clock.thread != threading.get_ident()
                    or internals.in_backward()
                ):
                    return method(*args, **kwargs)
                if self.on_gather and "all" in name and "gather" in name and len(args) > 2:
                    self.on_gather(args[2])
                with clock.pause():
                    return method(*args, **kwargs)
            except RuntimeError as error:
                if self.on_error:
                    self.on_error(error)
                raise

        return call


class Gathers(StepParticipant):
    """Notices a script that gathers a row for each sample, which needs equal shares."""

    def __init__(self, session: Session, batch: DrawnBatch, rebalancing: Rebalancing) -> None:
        self._calls, self._rank = session.part(OwnCollectives), session.peers.rank
        self._batch, self._rebalancing, self._steps = batch, rebalancing, 0

    def before_step(self, request: Request) -> None:
        self._calls.on_gather = self._look if self._steps < _STEPS_TO_WATCH else None

    def after_step(self, step: int) -> None:
        self._calls.on_gather = None
        self._steps += 1

    def _look(self, given: Any) -> None:
        rows = self._batch.shares[self._rank], self._batch.at_once
        for tensor in tensors_in(given):
            # Objects travel as bytes, and single numbers as one row.
            if (
                tensor.dtype != torch.uint8
                and tensor.ndim
                and len(tensor) > 1
                and len(tensor) in rows
            ):
                self._rebalancing.disable("the script gathers a row for each sample from all ranks")
