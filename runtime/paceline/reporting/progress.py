"""What this process knows of the job. Training writes it; the metrics and the summary read it."""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass, field

import torch

from paceline.reporting.loss import LatestLoss


@dataclass(frozen=True)
class RankProgress:
    share: float
    samples_per_second: float
    samples: float
    compute_seconds: float
    communication_seconds: float
    waiting_seconds: float
    loading_seconds: float


@dataclass(frozen=True)
class Hang:
    """The rank that did not arrive where the others wait."""

    rank: int
    stack: str | None

    def describe(self) -> str:
        text = f"rank {self.rank} did not arrive where the other ranks wait"
        if self.stack is None:
            return f"{text}, and does not answer: it is frozen, cut off or holds Python's lock."
        return f"{text}. It is at:\n{self.stack.rstrip()}"


@dataclass
class TableProgress:
    """One rank's counts for one embedding table."""

    rows: float = 0
    hits: float = 0
    misses: float = 0
    bytes_to_cache: float = 0
    bytes_to_host: float = 0
    bytes_sent: float = 0
    loading_stall_seconds: float = 0
    cache_stall_seconds: float = 0


@dataclass(kw_only=True)
class Progress:
    """Fields are replaced whole, never changed in place, so another thread needs no lock."""

    rank: int
    world_size: int
    local_rank: int
    devices: dict[int, str]
    """The device of each rank for which this pod answers."""
    seats: tuple[int, ...] | None = None
    """The rank with which each member started, once they have changed. None are, before a join."""
    step: int | None = None
    total_steps: int | None = None
    saved_step: int | None = None
    resumed_step: int | None = None
    resumable: bool | None = None
    has_fixed_size: bool = False
    """Whether the job may be given another size, at which it would not resume."""
    saves_last: bool = True
    """Whether they outlive the pod. If not, nobody outside is told of a save or a resume."""
    last_step_time: float | None = None
    step_seconds: float | None = None
    even_seconds: float | None = None
    """`latest_seconds`, when the shares were last even."""
    global_batch: int | None = None
    gradient_bytes: int | None = None
    gathered_bytes: int | None = None
    sharded_bytes: int | None = None
    unit_bytes: int | None = None
    """What each rank needs beside its part and its activations, if parts follow memory."""
    balanced: bool = False
    tokens: tuple[float, float] = (0.0, 0.0)
    """With padding: those that the stock run would have computed, and those that were."""
    regroups: bool | None = None
    regroup_seconds: float | None = None
    interrupted: bool = False
    has_left: bool = False
    has_failed: bool = False
    """With no exception to show it."""
    hang: Hang | None = None
    ranks: tuple[RankProgress, ...] = ()
    tables: dict[str, tuple[TableProgress, ...]] = field(default_factory=dict)
    allreduce: dict[str, object] = field(default_factory=dict)
    tuning: bool = False
    """Whether the gradient exchange is still racing its plans."""
    own_loss: LatestLoss = field(default_factory=LatestLoss)
    mean_loss: float | None = None
    """Over all ranks. Only a prepared loader works it out."""
    loss_not_finite_since: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=32))
    _stepped_at: float | None = None
    _was_tuning: bool = False

    @property
    def loss(self) -> float | None:
        return self.own_loss.value if self.mean_loss is None else self.mean_loss

    @property
    def latest_seconds(self) -> float | None:
        """Of the last few steps, which follow a change of shares sooner than `step_seconds`."""
        return statistics.median([*self._recent][-5:]) if self._recent else None

    @property
    def padding_saved(self) -> float | None:
        stock, computed = self.tokens
        return 1 - computed / stock if computed < stock else None

    @property
    def is_first(self) -> bool:
        return self.rank == 0 if self.seats is None else self.rank in self.seats[:1]

    def by_seat(self) -> dict[int, RankProgress]:
        ranks = self.ranks
        return dict(zip(self.seats or range(len(ranks)), ranks, strict=False))

    def count_tokens(self, stock: float, computed: float) -> None:
        self.tokens = self.tokens[0] + stock, self.tokens[1] + computed

    def claim(self, step: int | None) -> int | None:
        return step if self.saves_last else None

    def reach(self, step: int) -> None:
        """Record that `step` steps are done."""
        if step == self.step:
            return
        if self.loss is None or math.isfinite(self.loss):
            self.loss_not_finite_since = None
        elif self.loss_not_finite_since is None:
            self.loss_not_finite_since = self.step
        now = time.perf_counter()
        if self._was_tuning and not self.tuning:
            self._recent.clear()  # Losing plans made those steps slower than the rest will be.
        elif self._stepped_at is not None and self.step is not None and step > self.step:
            self._recent.append((now - self._stepped_at) / (step - self.step))
            self.step_seconds = statistics.median(self._recent)
            if len({rank.share for rank in self.ranks}) == 1:
                self.even_seconds = self.latest_seconds
        self._was_tuning = self.tuning
        self.step, self._stepped_at, self.last_step_time = step, now, time.time()


def gradient_bytes(model: torch.nn.Module) -> int:
    return sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
