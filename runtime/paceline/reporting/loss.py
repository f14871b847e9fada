"""Reading a loss off a GPU without making the script wait for it."""

import torch

from paceline.hardware import devices


class LatestLoss:
    """The newest reported loss that has reached the host."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._copy: tuple[torch.Tensor, devices.Mark] | None = None

    def put(self, loss: float | torch.Tensor) -> None:
        if not isinstance(loss, torch.Tensor):
            self.value = float(loss)
        elif loss.numel() != 1:
            raise ValueError(f"loss must be one number, not a tensor of shape {tuple(loss.shape)}")
        elif self._collect():
            device = devices.of(loss.device)
            self._copy = device.to_host(loss), device.mark()
            self._collect()

    def _collect(self) -> bool:
        """Take the copy under way if it has arrived. Returns whether another may start."""
        if self._copy is not None and self._copy[1].reached():
            self.value, self._copy = float(self._copy[0].item()), None
        return self._copy is None
