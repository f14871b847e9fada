"""What training scripts import.

    paceline.init()
    model, loader = paceline.prepare(model, loader)

The names here, and the callbacks in `paceline.huggingface` and `paceline.lightning`, are public.
"""

from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.resume import checkpoint
from paceline.collectives import all_reduce, broadcast, reduce_scatter
from paceline.reporting.process import report
from paceline.session import init
from paceline.training.preparation import prepare, split

__all__ = [
    "CheckpointError",
    "all_reduce",
    "broadcast",
    "checkpoint",
    "init",
    "prepare",
    "reduce_scatter",
    "report",
    "split",
]
