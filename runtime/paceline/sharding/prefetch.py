"""Fetching the next unit while this one computes, in the order of the last pass."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.compat import internals
from paceline.compat.owned import Owned
from paceline.job import sharded
from paceline.job.session import Session
from paceline.sharding.transfers import Fetch

_RECORD = "paceline_record"


@dataclass
class _Record:
    """Kept on a parameter, so that it goes with its model."""

    number: int
    following: dict[tuple[int, bool], Sequence[Owned] | None] = field(default_factory=dict)
    """What came after the unit that it leads, by its place in a forward or a backward pass."""


class Prefetcher:
    """All ranks ask for the same units in the same order, so they guess alike too."""

    def __init__(self, session: Session) -> None:
        self._session, self._numbers = session, itertools.count()
        self.trace = self.fetched_bytes = 0
        self.held: Fetch | None = None
        """The unit that was used last."""
        self._ahead: Fetch | None = None
        self._last: tuple[_Record, tuple[int, bool]] | None = None
        self._known: weakref.WeakValueDictionary[int, Owned] = weakref.WeakValueDictionary()
        self._service = sharded.IdleService(session.peers, self._serve)
        session.part(sharded.idle_rank_servers).append(lambda: self._service.serving)

    def enrol(self, parameter: Owned) -> None:
        """In the same order on all ranks."""
        record = vars(parameter)[_RECORD] = _Record(next(self._numbers))
        self._known[record.number] = parameter

    def get(self, parameters: Sequence[Owned]) -> Fetch:
        """Collective."""
        if not (self.held and self.held.is_of(parameters)):
            self.held, self._ahead = self._ahead, None
            if self.held and not self.held.is_of(parameters):
                self.held.wait()
                self.held = None
            self.held = self.held or self._start(parameters)
        elif self._last:
            return self.held
        self._look_ahead(parameters)
        self.held.wait()
        return self.held

    def end_pass(self) -> None:
        """The parameters may now change."""
        self._followed_by(None)
        if self._ahead:
            self._ahead.wait()
        self._last = self._ahead = self.held = None

    def _look_ahead(self, parameters: Sequence[Owned]) -> None:
        self._followed_by(parameters)
        place = self._last[1][0] + 1 if self._last else 0
        record, key = self._last = _record_of(parameters[0]), (place, internals.in_backward())
        if (following := record.following.get(key)) and not self._service.is_announcing:
            self._ahead = self._start(following)

    def _followed_by(self, parameters: Sequence[Owned] | None) -> None:
        if self._last and not self._service.is_announcing:
            self._last[0].following[self._last[1]] = parameters

    def _start(self, parameters: Sequence[Owned]) -> Fetch:
        numbers = tuple(_record_of(parameter).number for parameter in parameters)
        self._service.announce(numbers)
        self.trace = hash((self.trace, numbers))
        self.fetched_bytes += sum(parameter.nbytes for parameter in parameters)
        return Fetch(self._session, parameters)

    def _serve(self, numbers: Sequence[int]) -> None:
        self._start([self._known[number] for number in numbers]).wait()


def _record_of(parameter: Owned) -> _Record:
    record: _Record = vars(parameter)[_RECORD]
    return record
