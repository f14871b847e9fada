"""What training scripts import.

    paceline.init()
    model, loader = paceline.prepare(model, loader)

The names here are public, and so are those that `paceline.huggingface`, `paceline.lightning` and
`paceline.accelerate` list.
"""

import importlib
from types import ModuleType

from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.resume import checkpoint
from paceline.checkpoints.weights import load_weights
from paceline.collectives import all_reduce, broadcast, reduce_scatter
from paceline.job.session import init
from paceline.reporting.process import report
from paceline.trainers.sharded import shard_model, shard_optimizer
from paceline.training.preparation import prepare, split

__all__ = [
    "CheckpointError",
    "all_reduce",
    "broadcast",
    "checkpoint",
    "init",
    "load_weights",
    "prepare",
    "reduce_scatter",
    "report",
    "shard_model",
    "shard_optimizer",
    "split",
]


def __getattr__(name: str) -> ModuleType:
    """Each of these imports its library, which takes seconds and need not be installed."""
    if name not in ("accelerate", "huggingface", "lightning"):
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return importlib.import_module(f"paceline.{name}")
