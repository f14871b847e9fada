"""Choosing between two ways to run a step, by timing the job's own steps. Pure."""

from statistics import median


class Trial:
    """Tries the usual way and another in turn, and keeps the other only if it is clearly faster.

    Trials recur, ever more seldom: the cache warms up, and neighbours on the device come and go.
    """

    STEPS = 12
    _MARGIN = 0.97
    _FIRST_REST, _LONGEST_REST = 100, 1600

    def __init__(self) -> None:
        self.other_wins = False
        self._times: dict[bool, list[float]] = {False: [], True: []}
        self._tried = self._resting = 0
        self._rest = self._FIRST_REST

    @property
    def is_resting(self) -> bool:
        return bool(self._resting)

    def next(self) -> bool:
        """Whether the step that starts goes the other way."""
        if self._resting:
            self._resting -= 1
            return self.other_wins
        self._tried += 1
        return self._tried % 4 >= 2  # No, yes, yes, no: a steady drift favours neither.

    def observe(self, other: bool, seconds: float) -> None:
        """Take a step's time for each unit of work. It may come some steps late."""
        if self._resting or not self._tried:
            return
        self._times[other].append(seconds)
        if min(map(len, self._times.values())) >= self.STEPS // 2:
            self.other_wins = median(self._times[True]) < self._MARGIN * median(self._times[False])
            self._times, self._tried = {False: [], True: []}, 0
            self._resting, self._rest = self._rest, min(2 * self._rest, self._LONGEST_REST)
