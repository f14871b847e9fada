"""The strategy of a job of one process, whose gradients are whole as they come."""

import contextlib

from torch import nn

from paceline.gradients.attached import attach


class Alone:
    def __init__(self, model: nn.Module) -> None:
        attach(model, "no_sync", contextlib.nullcontext)

    def before_step(self) -> None:
        pass

    def share_buffers(self, src: int) -> None:
        pass
