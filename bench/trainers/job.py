"""What a timed script is told."""

import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from bench.language import Language
from paceline.trainers import unedited


@dataclass
class Job:
    with_paceline: bool
    epochs: int
    steps: int
    """In each epoch."""
    pipe: Connection
    bucket_mb: float | None
    """None is DDP's default."""
    language: Language
    folder: str | None
    _paused: float = 0.0

    def pause(self) -> None:
        """A script calls this before every epoch and after the last."""
        start = time.perf_counter()
        self.pipe.send(None)
        self.pipe.recv()
        self._paused += time.perf_counter() - start

    def clock(self) -> float:
        """It stands still in a pause."""
        return time.perf_counter() - self._paused

    def run_unedited(self) -> None:
        """All that `-m paceline` does to a script."""
        if self.with_paceline:
            unedited.watch_imports()

    @property
    def ddp_options(self) -> dict[str, Any]:
        chosen = {"bucket_cap_mb": self.bucket_mb} if self.bucket_mb else {}
        return {"gradient_as_bucket_view": True, **chosen}

    @property
    def own_batch(self) -> int:
        return self.language.batch // dist.get_world_size()

    def data(self) -> Any:
        return self.language.data(self.steps)
