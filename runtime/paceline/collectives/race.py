"""The tuner's decisions. They are pure: ranks that are given the same timings decide alike."""

from collections.abc import Hashable, Sequence
from statistics import median
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

# A challenger must be this much faster, so that noise does not unseat the library's own call.
_MARGIN = 0.97
_MIN_ROUNDS = 3
_MAX_ROUNDS = 25
# Short calls are noisy and cheap to repeat: go on until an entrant has run for this long.
_ENOUGH_SECONDS = 0.15
# Long calls average out their own noise, and come too seldom to repeat much.
_PLENTY_SECONDS = 1.0
_PATIENT_ROUNDS = 7


class Race(Generic[T]):
    """Times entrants in interleaved rounds and drops the hopeless. The first is the incumbent."""

    def __init__(self, entrants: Sequence[T], *, patient: bool = False) -> None:
        """A `patient` race is for timings that are noisy however long they are."""
        self._incumbent, self._patient = entrants[0], patient
        self._times: dict[T, list[float]] = {entrant: [] for entrant in entrants}
        self._running = list(self._times)
        self._rounds = 0
        self.finished = len(self._running) == 1

    @property
    def lineup(self) -> list[T]:
        """The next round. The order turns, since a call inherits queues from the one before."""
        turn = self._rounds % len(self._running)
        order = self._running[turn:] + self._running[:turn]
        return order[::-1] if self._rounds // len(order) % 2 else order

    @property
    def leader(self) -> T:
        if not self._rounds:
            return self._incumbent
        best = min(self._running, key=self.seconds)
        return best if self._incumbent not in self._running or self._wins(best) else self._incumbent

    def seconds(self, entrant: T) -> float:
        return median(self._times[entrant])

    def score(self, seconds: Sequence[float]) -> None:
        """Take one time for each entrant of `lineup`."""
        for entrant, taken in zip(self.lineup, seconds, strict=True):
            self._times[entrant].append(taken)
        self._rounds += 1
        if self._rounds >= _MIN_ROUNDS or (self._has_run(_ENOUGH_SECONDS) and not self._patient):
            # Noise only adds time, so an entrant's best run is the fair one to judge it by.
            limit = (1.4 if self._rounds == 1 else 1.15) * self._best_seconds()
            self._running = [e for e in self._running if min(self._times[e]) <= limit]
        self.finished = len(self._running) == 1 or self._is_long_enough()

    def _is_long_enough(self) -> bool:
        least = _PATIENT_ROUNDS if self._patient else _MIN_ROUNDS
        return (
            self._rounds >= _MAX_ROUNDS
            or (self._rounds >= least and self._has_run(_ENOUGH_SECONDS))
            or (self._has_run(_PLENTY_SECONDS) and not self._patient)
        )

    def _has_run(self, seconds: float) -> bool:
        return self._best_seconds() * self._rounds >= seconds

    def _best_seconds(self) -> float:
        return min(map(self.seconds, self._running))

    def _wins(self, challenger: T) -> bool:
        rounds = zip(self._times[challenger], self._times[self._incumbent], strict=True)
        return sum(ours < _MARGIN * theirs for ours, theirs in rounds) >= 2 / 3 * self._rounds


class Drift:
    """Notices when a settled plan's time changes for good, as it does when a link changes."""

    _CHANGE = 1.3

    def __init__(self, predicted: float | None = None) -> None:
        """`predicted` is what the measured links imply. They may have changed during tuning."""
        self._predicted = predicted
        self._usual: float | None = None
        self._strikes = 0
        self._patience = 2

    def changed(self, seconds: float) -> bool:
        """Take the typical time since the last look."""
        if self._usual is None:
            self._usual = seconds
            low, high = sorted((seconds, self._predicted or seconds))
            # The model is rough, and rougher still for short calls.
            return high > max(2 * low, 0.1)
        if seconds > self._usual * self._CHANGE:
            self._strikes = max(self._strikes, 0) + 1
        elif seconds < self._usual / self._CHANGE:
            self._strikes = min(self._strikes, 0) - 1
        else:
            self._strikes = 0
        if abs(self._strikes) < self._patience:
            return False
        # If this object lives on, the links had not changed; a noisy machine should ask less often.
        self._usual, self._strikes, self._patience = seconds, 0, min(2 * self._patience, 16)
        return True
