"""Chooses a plan for each kind and size of call, by timing the job's own calls.

A trial does real work, so tuning costs only what a losing plan takes over the winner. The ranks
make the same calls in the same order and share every timing, so they always agree.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Generic, NamedTuple

import numpy as np

from paceline.collectives.cost import CostModel
from paceline.collectives.link_watch import LinkWatch
from paceline.collectives.links import Links
from paceline.collectives.plan import KIB, LIBRARY, Operation, Plan, format_bytes
from paceline.collectives.race import Drift, Race, T
from paceline.collectives.readings import ByRank, SharedReadings
from paceline.collectives.transports.base import Stopwatch, Transport

log = logging.getLogger("paceline.collectives")

# From this size on, link rates matter more than latency: links are measured and watched.
LARGE_BYTES = 128 * KIB
# At this rate, 20 Gbit/s, a plan of ours can save about as long as the host takes to queue it.
_FAST = 2.5e9
_EVEN = 1.3
_MAX_RACES = 4
_RUN_UP = 4
_WINDOW = 5
_SECONDS_BETWEEN_LOOKS = 3.0
# The peers' timings are read this late. A host is at most two steps ahead, so the read never waits.
_READ_DELAY_STEPS = 3

_Calls = list[tuple[Stopwatch, float]]
"""Each call's stopwatch and `_scale`."""


class SizeClass(NamedTuple):
    operation: Operation
    bits: int
    """Of the size in bytes, so each class spans a factor of two."""
    src: int
    background: bool
    """Whether the call shares the processor with backward."""


class Trials(Generic[T]):
    """Feeds a race with timings that all ranks share, never waiting for a device to read one."""

    def __init__(
        self,
        transport: Transport,
        race: Race[T],
        combine: Callable[[Sequence[float]], float],
        run_up: int = 0,
    ) -> None:
        """So many calls of an entrant come before those that count, which are as many, or one."""
        self.run_up = run_up
        self.race = race
        self._transport = transport
        self._combine = combine
        self._run: _Calls = []
        self._timed: list[_Calls] = []
        self._readings = SharedReadings(transport, lambda: list(map(_cost, self._timed)))

    def up_next(self) -> T | None:
        """None once the race is over, and while a round's timings are still on the device."""
        lineup = self.race.lineup
        waiting = self.race.finished or len(self._timed) == len(lineup)
        return None if waiting else lineup[len(self._timed)]

    def record(self, stopwatch: Stopwatch, scale: float = 1.0) -> None:
        self._run.append((stopwatch, scale))
        if len(self._run) == max(1, 2 * self.run_up):
            self._timed.append(self._run[self.run_up :])
            self._run = []

    def settle(self) -> None:
        """Collective. Score the round if it is complete."""
        if len(self._timed) == len(self.race.lineup) and (times := self._readings.poll()):
            seconds = [self._combine(by_rank) for by_rank in times]
            if self._transport.rank == 0:
                for entrant, taken in zip(self.race.lineup, seconds, strict=True):
                    log.debug("trial: %.3f ms for %s", 1e3 * taken, entrant)
            self.race.score(seconds)
            self._timed.clear()


@dataclass(slots=True)
class _State:
    nbytes: int
    plan: Plan
    trials: Trials[Plan] | None = None
    tried: set[Plan] = field(default_factory=set)
    races: int = 0
    settled: bool = False
    unwatched: float = 0
    """How many more calls need no attention."""
    window: _Calls = field(default_factory=list)
    drift: Drift = field(default_factory=Drift)
    window_opened: float = 0.0
    calls_since_opened: int = 0
    readings: SharedReadings | None = None
    """Of a full window."""


class Tuner:
    def __init__(self, transport: Transport, pinned: Plan | None = None) -> None:
        self._transport = transport
        self._pinned = pinned
        self._states: dict[tuple[Operation, int, int, bool], _State] = {}
        self._watcher = LinkWatch(transport)
        self.unsettled_calls = {False: 0, True: 0}
        """Counts the calls made before their size class had a winner, by `background`."""
        self.left_to_library: set[int] = set()
        """The `bits` of foreground allreduces that need neither a plan nor watching."""
        self.generation = 0
        """Counts the times that changed links have undone all choices."""
        self.steps_to_rest = 0
        """For so many backward passes, the library gets every call and nothing is measured."""

    def links(self) -> Links:
        """Collective the first time, when the links are measured."""
        if self._watcher.links is None:
            self._watcher.measure()
        assert self._watcher.links is not None
        return self._watcher.links

    def survey_links(self) -> None:
        """Collective. Measure the links now, if any choice will depend on them."""
        if not (self._in_one_pod() or self.steps_to_rest):
            self.links()

    def ports(self) -> list[float]:
        """Collective. How fast each rank can send, in proportion."""
        return [1.0] * self._transport.size if self._in_one_pod() else self.links().ports

    def library_suffices(self, nbytes: int) -> bool:
        """Collective. Whether to leave such a call to NCCL without a race.

        A plan of ours takes the host hundreds of times as long to queue, and each pair that it
        connects keeps buffers on the device. That pays only on slow or uneven links between pods.
        """
        if not self._transport.is_stream_ordered:
            return False
        if nbytes < LARGE_BYTES or self._in_one_pod() or self.steps_to_rest:
            return True
        return _even_and_fast(self.links(), self._transport.pods)

    def end_step(self) -> None:
        """Collective. Share what the background calls have shown, once a backward pass is over."""
        if self.steps_to_rest:
            self.steps_to_rest -= 1
            self.generation += not self.steps_to_rest
            return
        for key, state in self._states.items():
            if (key := SizeClass(*key)).background:
                if state.settled:
                    self._look(state)
                elif state.trials and self._transport.is_stream_ordered:
                    self._score(key, state, state.trials)
        self._check_links()

    def _in_one_pod(self) -> bool:
        return len(set(self._transport.pods)) == 1

    def _check_links(self) -> None:
        """Collective. Call it while the ranks compute nothing, which would skew a measurement."""
        if self._watcher.refresh():
            self._states.clear()
            self.left_to_library.clear()
            self.generation += 1

    def routine(
        self, operation: Operation, nbytes: int, src: int = 0, background: bool = False
    ) -> Plan | None:
        """The plan for a call that needs no timing. If there is none, use `run`."""
        if self.steps_to_rest:
            return self._pinned if self._pinned and operation == "all_reduce" else LIBRARY
        state = self._states.get((operation, nbytes.bit_length(), src, background))
        if state is None:
            return None
        if state.unwatched:
            state.unwatched -= 1
        elif background and len(state.window) == _WINDOW:
            state.calls_since_opened += 1
        else:
            return None
        return state.plan

    def run(
        self,
        operation: Operation,
        nbytes: int,
        src: int,
        background: bool,
        perform: Callable[[Plan], None],
    ) -> Plan:
        """Collective. Perform one call, learn from it, and return the best plan so far."""
        key = SizeClass(operation, nbytes.bit_length(), src, background)
        state = self._states.get(key)
        if state is None:
            # A size that never comes again, like DDP's first bucket, should not pay for tuning.
            state = self._states[key] = self._first_state(key, nbytes)
            self.unsettled_calls[background] += not state.settled
            perform(state.plan)
        elif state.settled:
            self._watch(state, nbytes, perform)
            if not background:
                self._look(state)
                self._check_links()
        else:
            self.unsettled_calls[background] += 1
            self._try(key, state, nbytes, perform)
        return state.plan

    def _first_state(self, key: SizeClass, nbytes: int) -> _State:
        if self._pinned is not None:
            plan = self._pinned if key.operation == "all_reduce" else LIBRARY
            return _State(nbytes, plan, settled=True, unwatched=math.inf)
        if self._transport.is_stream_ordered and (nbytes < LARGE_BYTES or self._in_one_pod()):
            return _State(nbytes, LIBRARY, settled=True, unwatched=math.inf)
        return _State(nbytes, LIBRARY if self._may_block(key) else Plan("nonblocking"))

    def _may_block(self, key: SizeClass) -> bool:
        """A call that spins would look fast here, and take its processor time from backward."""
        return not (key.background and self._transport.busy_waits)

    def _model(self, key: SizeClass, state: _State) -> CostModel:
        links = self.links() if state.nbytes >= LARGE_BYTES else self._watcher.links
        links = links or Links.assumed(self._transport.size)
        return CostModel(links, key.operation, state.nbytes, key.src)

    def _try(
        self, key: SizeClass, state: _State, nbytes: int, perform: Callable[[Plan], None]
    ) -> None:
        transport = self._transport
        if state.trials is None:
            state.trials = self._start_race(key, state, self._entrants(key, state))
        trials = state.trials
        if (plan := trials.up_next()) is None:
            perform(state.plan)
        else:
            if not trials.run_up:
                transport.barrier()  # or the wait for a late rank would count against the plan
            stopwatch = transport.stopwatch(beside_compute=key.background)
            perform(plan)
            trials.record(stopwatch.stop(), _scale(state, nbytes))
        # A device's timings come steps later, and asking the peers for them makes the host wait.
        if not (key.background and transport.is_stream_ordered):
            self._score(key, state, trials)

    def _entrants(self, key: SizeClass, state: _State) -> list[Plan]:
        if self.library_suffices(state.nbytes):
            return [LIBRARY]
        model = self._model(key, state)
        entrants = model.shortlist(
            blocking=self._may_block(key), nonblocking=self._transport.nonblocking_differs
        )
        # Gloo's ring runs without Python. Trials that cannot beat it would only slow backward.
        gloos = (
            key.background
            and self._transport.progresses_in_background
            and key.operation == "all_reduce"
        )
        if gloos and state.nbytes >= LARGE_BYTES and not model.beats_a_ring(entrants):
            return [LIBRARY]
        return entrants

    def _score(self, key: SizeClass, state: _State, trials: Trials[Plan]) -> None:
        trials.settle()
        state.plan = trials.race.leader
        if trials.race.finished:
            self._advance(key, state)

    def _start_race(self, key: SizeClass, state: _State, entrants: list[Plan]) -> Trials[Plan]:
        state.tried.update(entrants)
        state.races += 1
        if key.operation == "all_reduce" and state.nbytes < LARGE_BYTES and not key.background:
            # One such call fits in a link's burst, and a rank may find all its data waiting. So a
            # run of them is timed, at the script's own pace, on the rank that waited least.
            return Trials(self._transport, Race(entrants), min, _RUN_UP)
        return Trials(self._transport, Race(entrants), max)

    def _advance(self, key: SizeClass, state: _State) -> None:
        """After the algorithms' race, climb through segment sizes and depths while that helps."""
        near = self._model(key, state).neighbours(state.plan, self._transport.eager_bytes)
        others = [plan for plan in near if plan not in state.tried]
        if others and state.races < _MAX_RACES:
            state.trials = self._start_race(key, state, [state.plan, *others])
            return
        state.trials, state.settled = None, True
        if key.operation == "all_reduce" and not self._watcher.confirmed:
            state.drift = Drift(predicted=self._model(key, state).seconds(state.plan))
        if state.nbytes < LARGE_BYTES:
            state.unwatched = math.inf
            if state.plan == LIBRARY and key.operation == "all_reduce" and not key.background:
                self.left_to_library.add(key.bits)
        if self._transport.rank == 0:
            sizes = f"{format_bytes(1 << key.bits - 1)} to {format_bytes(1 << key.bits)}"
            level = logging.INFO if state.nbytes >= LARGE_BYTES else logging.DEBUG
            log.log(level, "%s of %s: %s", key.operation, sizes, state.plan)

    def _watch(self, state: _State, nbytes: int, perform: Callable[[Plan], None]) -> None:
        """Time a few calls every few seconds."""
        if not state.window:
            state.window_opened, state.calls_since_opened = time.monotonic(), 0
        state.calls_since_opened += 1
        if len(state.window) == _WINDOW:
            perform(state.plan)
            return
        stopwatch = self._transport.stopwatch()
        perform(state.plan)
        state.window.append((stopwatch.stop(), _scale(state, nbytes)))

    def _look(self, state: _State) -> None:
        """Suspect the links if the times of a full window have moved."""
        if len(state.window) < _WINDOW:
            return
        if state.readings is None:
            delay = _READ_DELAY_STEPS if self._transport.is_stream_ordered else 0
            state.readings = SharedReadings(self._transport, lambda: self._read(state), delay=delay)
        if shared := state.readings.poll():
            self._judge(state, *shared)

    def _read(self, state: _State) -> list[float]:
        period = (time.monotonic() - state.window_opened) / state.calls_since_opened
        times = (stopwatch.read() * scale for stopwatch, scale in state.window)
        return [period, self._watcher.rested(), *times]

    def _judge(self, state: _State, periods: ByRank, rested: ByRank, *times: ByRank) -> None:
        calls = int(_SECONDS_BETWEEN_LOOKS / max(*periods, 1e-6))
        state.unwatched = max(0, calls - state.calls_since_opened)
        # The rank that came last to a call waited least, so its time is the call's own.
        self._watcher.review(state.drift.changed(median(map(min, times))), all(rested))
        state.window.clear()


def _even_and_fast(links: Links, pods: Sequence[object]) -> bool:
    homes = np.array(pods or range(links.size))
    between = np.array(links.rates)[homes[:, np.newaxis] != homes]
    return bool(between.min() >= max(_FAST, between.max() / _EVEN))


def _cost(calls: _Calls) -> float:
    return sum(stopwatch.cost() * scale for stopwatch, scale in calls)


def _scale(state: _State, nbytes: int) -> float:
    """Makes the times of different sizes in one class comparable."""
    return (state.nbytes + LARGE_BYTES) / (nbytes + LARGE_BYTES)
