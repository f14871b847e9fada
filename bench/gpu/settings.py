"""All that decides how much a case measures. Nothing is repeated for the sake of its result."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from bench.gpu.model import Shape

Samples = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    shape: Shape
    share: int
    """Sequences per rank in a step, when shares are even."""
    steps: int
    """In an epoch, which gives one sample."""
    settling: int
    """Untimed epochs in which Paceline finds its shares and tunes its exchange."""
    rounds: int
    bucket_mbs: tuple[int, ...] = (25, 100, 400)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return cls(**fields | tuples | {"shape": Shape(**fields["shape"])})


@dataclass(frozen=True, kw_only=True)
class StepSettings(Settings):
    """For a plain loop, against DDP."""

    compiler: str | None = None
    """The back end of torch.compile, or None for eager mode."""
    gain: bool = False
    """Whether shares follow speed. That can gain only if each rank has a device of its own."""


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(Settings):
    """For a Hugging Face Trainer, against the stock one."""

    lengths: str | None = None
    """The file of the samples' lengths. Without one they are generated."""
    passes: tuple[int, ...] = (1, 2, 4, 8)
    """The numbers of micro-batches to try for a share."""
