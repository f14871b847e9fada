"""Where the runtime's parts meet the loop, and so each other.

A work divider says who computes what. A gradient strategy makes the results one update. Step
participants act between two steps, and around an update. Every rank calls each method at the same
point, so any may be collective unless it says otherwise.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any, NotRequired, Protocol, TypedDict, runtime_checkable

from torch.optim import Optimizer

from paceline.balance.assignment import Size
from paceline.balance.shares import Shares
from paceline.balance.speed import Floats
from paceline.hardware.clock import Timing

TOLD = 8


@dataclass(frozen=True)
class Part:
    """This rank's piece of one batch."""

    batch: Any
    shares: Shares
    origin: Any = None
    """By which its source knows the whole batch."""
    dropped: int = 0
    """How many of this rank's samples the script's `collate_fn` left out."""
    is_stock: bool = False
    """Whether each rank has the samples that a converted script would have given it."""
    at_once: int = 0
    """The most samples that this rank computes together."""
    sizes: tuple[Size, ...] = ()
    """Of its pieces, if samples are dealt by their cost."""


class Scattered(dict[str, dict[int, Any]]):
    """A source's state, where each rank holds some of the entries under each name."""


class Source(Protocol):
    """Passes over a loader's data. Only `begin` and `has_next` are collective."""

    def begin(self, saved: Any = None, skip: int = 0) -> None:
        """Start a pass, or take up the one that `state` described. Then leave out some batches."""

    def has_next(self) -> bool: ...

    def take(self) -> Part: ...

    def end(self) -> None: ...

    def state(self) -> Any:
        """What is left of the pass, as plain data. Any rank's will do, unless it is `Scattered`."""


@runtime_checkable
class DataSource(Source, Protocol):
    """A source that reads a loader itself, and can be drawn from ahead of training."""

    def take_later(self, loading: Executor) -> Part:
        """Its `batch` is a future of what `take` gives. `loading` must run its calls in order."""

    def state(self, held: Sequence[Part] = ()) -> Any:
        """`held` were taken but not trained on, so they are part of what is left."""


@runtime_checkable
class Preloading(Protocol):
    """A source that may load a batch one step early."""

    preloaded_from: dict[str, Any] | None
    """The random state in which it did. A resumed pass loads its first batch in it."""


class WorkDivider(Protocol):
    """Deals out each batch, and learns from how long the ranks took."""

    @property
    def shares(self) -> Shares:
        """How much of a full batch each rank takes."""

    @property
    def computed(self) -> Shares:
        """How much of it each rank computes, once rows have been lent."""

    @property
    def weighs_by_shares(self) -> bool:
        """Whether `weight` always gives the share, so that no rank need hear another's."""

    def weight(self, part: Part) -> float:
        """What this rank's loss for the part is a mean over."""

    def stop_rebalancing(self) -> None:
        """From now on each row of a batch must stay with its rank."""

    def before_step(self, *, new_pass: bool) -> None: ...

    def after_step(self, part: Part) -> int:
        """This rank has computed it. The largest share that its memory allows."""

    def learn(self, timing: Timing) -> Sequence[float]:
        """Not collective. Take this rank's times for a step. Return what to tell the others.

        That is at most `TOLD` numbers.
        """

    def observe(
        self, shares: Shares, seconds: Floats, room: Sequence[int], told: Floats
    ) -> tuple[Sequence[float], Sequence[float]]:
        """Take all ranks' figures for a step. Return each one's part of the work, and its speed."""


Learned = list[tuple[str, int]]
"""Each rank's kind of device, and the samples of a batch that it computes."""


@runtime_checkable
class Remembering(Protocol):
    """A divider with which a restarted run begins where it had got to."""

    def learned(self) -> Learned: ...

    def recall(self, learned: Learned) -> None:
        """Alike on all ranks, before the first step."""


class DrawnBatch(Protocol):
    """What a gradient strategy or a table knows of the batch drawn last. Not collective."""

    is_active: bool
    """Whether the script is in its loop, and has not asked for the next."""
    shares: Shares
    is_stock: bool
    """Whether each rank has the samples that a converted script would have given it."""
    at_once: int
    """The most samples that this rank computes together."""
    resized: bool
    """Whether the batch before it was of the same size, and had other shares."""

    def weight(self) -> float:
        """This rank's part of its total weight."""

    def gradient_weight(self) -> float:
        """The same, asked for by a backward pass."""


class GradientStrategy(Protocol):
    """Once made, it leaves the whole batch's gradient wherever an optimiser needs it."""

    def before_step(self) -> None:
        """The script may have thawed or added parameters."""

    def share_buffers(self, src: int) -> None:
        """Make all ranks evaluate, or save, the model as rank `src` has it."""


class Team(Protocol):
    """The parts around a loop whose members can change."""

    variables: dict[str, float]
    """A number for each array that the script has made beside the model."""

    def fits_without(self, ranks: Collection[int]) -> bool:
        """Not collective. Whether the others' memory holds a whole batch."""

    def can_spare_any(self) -> bool:
        """The same, for whichever one rank."""

    def regroup(self) -> bool:
        """Divide the work between the new members. False if a batch does not fit them."""


class Supervisor(Protocol):
    """Opens a pass again, whenever a change of members has closed it."""

    has_just_joined: bool

    def supervise(self, one_pass: Callable[[], Iterator[Any]]) -> Iterator[Any]: ...


class Request(IntFlag):
    """What one rank asks all to do between two steps."""

    NONE = 0
    SAVE = auto()
    STOP = auto()
    STOP_REBALANCING = auto()
    REGROUP = auto()
    STOP_REGROUPING = auto()


class StepParticipant:
    """Acts at the loop's turning points. Each method does nothing unless it is overridden."""

    def begin_run(self) -> None:
        """A run is the loop that a checkpoint can take up again, such as that over `epochs`."""

    def request(self) -> Request:
        """Not collective. All ranks hear of it one step later."""
        return Request.NONE

    def before_step(self, request: Request) -> None:
        """The last step's update is done, and the next batch is not yet drawn."""

    def after_draw(self, batch: Any) -> None:
        """The script is about to get this rank's part of a batch."""

    def before_update(self, optimiser: Optimizer) -> None:
        """Any optimiser has its gradients, and has changed nothing. Not all ranks need step it."""

    def after_update(self, optimiser: Optimizer) -> None:
        pass

    def between_steps(self) -> None:
        """Not collective. The script is done with its batch, and no peer has been called since."""

    def after_step(self, step: int) -> None:
        pass

    def end_pass(self) -> None:
        pass

    def leave_pass(self) -> None:
        """Not collective. A pass that trained is left in any way. Its source is still open."""

    def leave_look(self) -> None:
        """The same, for a pass in which the script only looked at a batch."""

    def after_regroup(self) -> None:
        """The members have changed. All must now act alike, whatever a newcomer has not seen."""

    def end_run(self) -> None:
        """The last step has ended."""

    def leave_run(self) -> None:
        """Not collective. It was left in any way, so perhaps not by all ranks."""


class DataPlace(TypedDict):
    """Where a loop is, as a checkpoint stores it."""

    step: int
    epoch: int
    position: int
    samples: int | None
    random: list[Any]
    """Each rank's random state."""
    source: Any
    """What its source's `state` gave, or None between epochs."""
    skip: NotRequired[int]
    """The batches that were trained on since `source` was taken."""
    sizing: NotRequired["Sizing"]
    learned: NotRequired[Learned]


class Sizing(TypedDict, total=False):
    """What a script for several ranks may compute from their number."""

    ranks: int
    """So many ranks' batches make a step, whatever the number of processes."""
    batch: int | None
    """Each one's."""
    accumulated: int
    """The usual number of batches in an update."""
    last_step: int
    fixed_by: str
    """Why it would train differently on another number."""
