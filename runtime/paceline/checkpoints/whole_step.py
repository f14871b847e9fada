"""The last step that a rank finished, and the way back to it from the middle of the next.

No peer is needed for that: its place in the data is one that all had agreed on, and a number of
batches to skip.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.checkpoints.boundary import Boundary
from paceline.checkpoints.snapshot import snapshot
from paceline.job.seams import DataPlace
from paceline.sampling import randomness
from paceline.training import places
from paceline.training.loop import Loop

_EARLY_STEP = 3


class _Agreed(NamedTuple):
    place: DataPlace
    random: randomness.State
    """This rank's own, at that place."""


class WholeStep(NamedTuple):
    step: int
    epoch: int
    position: int
    updates: int
    random: randomness.State
    agreed: _Agreed


class WholeSteps:
    def __init__(self, loop: Loop, items: Mapping[str, Any]) -> None:
        self._loop, self._step, self._items = loop, loop.current_step, items
        self.boundary = Boundary(items)
        self.last: WholeStep | None = None
        self.unlike_first_rank: set[str] = set()
        """The items that were seen to differ from rank 0's."""
        self._agreed: _Agreed | None = None
        self._before_epoch: tuple[WholeStep | None, Boundary] | None = None
        self._agreed_at, self._steps, self._has_just_begun = (0, 0), 0, False

    def before_step(self, saved_step: int) -> None:
        """Collective."""
        self._steps += 1
        occasion = self._loop.passes, saved_step
        is_due = occasion != self._agreed_at or self._steps == _EARLY_STEP
        if is_due and not self._has_just_begun:
            self.agree()
        self._agreed_at, self._has_just_begun = occasion, False

    def between_steps(self) -> None:
        if self._agreed_at[0] == self._loop.passes and self._loop.can_be_resumed:
            self.note()

    def agree(self) -> None:
        """Collective."""
        loop, boundary = self._loop, Boundary(self._items)
        place = snapshot(places.join(own := loop.place(), loop.peers), "the loader").result()
        firsts = loop.peers.from_first(digests := boundary.digests())
        self.unlike_first_rank |= {name for name in digests if digests[name] != firsts.get(name)}
        self._agreed = _Agreed(place, own["random"][0])
        self.note(boundary)

    def begin_at(self, place: DataPlace) -> None:
        """The state is now that of this place, which all ranks were given."""
        self._loop.restore(place)
        self._step.begin_run()
        self._agreed, self._agreed_at = _Agreed(place, self._random()), (0, 0)
        self._steps, self._has_just_begun = _EARLY_STEP, bool(place["source"])
        self.note(Boundary(self._items))

    def note(self, boundary: Boundary | None = None) -> None:
        loop, step = self._loop, self._step
        if self._agreed and not step.is_accumulating:
            with step.lock:
                self.boundary, self._before_epoch = boundary or self.boundary, None
                self.boundary.note()
                where = loop.step, loop.epoch, loop.position
                self.last = WholeStep(*where, step.updates, self._random(), self._agreed)

    def note_new_epoch(self) -> None:
        """The script has been through the end of an epoch, and perhaps some peer has not."""
        before = self.last, self.boundary
        self.note(Boundary(self._items))
        self._before_epoch = before

    @property
    def is_at_new_epoch(self) -> bool:
        return self._before_epoch is not None

    def forget_new_epoch(self) -> None:
        """A run that resumes will go through the end of the epoch before it again."""
        self.last, self.boundary = self._before_epoch or (self.last, self.boundary)

    def problem(self) -> str | None:
        """Why there is no way back."""
        if not self.last:
            return "no optimiser has stepped"
        if self.last.updates != self._step.updates or not self.boundary.is_intact():
            return "this rank was stopped between an update and the step's end"
        return None

    def go_back(self) -> DataPlace:
        """Put the state back. Returns where a run would go on from it."""
        assert self.last is not None
        self.boundary.put_back()
        whole, (agreed, random) = self.last, self.last.agreed
        place = agreed.copy()
        place["random"] = [randomness.presumed(e, random, whole.random) for e in agreed["random"]]
        place["step"], place["epoch"], place["position"] = whole.step, whole.epoch, whole.position
        if whole.epoch == agreed["epoch"]:
            place["skip"] = agreed.get("skip", 0) + whole.position - agreed["position"]
        else:
            place["source"], place["skip"] = None, 0
        return place

    def _random(self) -> randomness.State:
        return randomness.capture(randomness.generators_of(self._loop.loader))
