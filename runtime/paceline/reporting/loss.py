"""Reading a loss off a GPU without making the script wait for it."""

import torch


class LatestLoss:
    """The newest reported loss that has reached the host."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._copy: tuple[torch.Tensor, torch.cuda.Event] | None = None

    def put(self, loss: float | torch.Tensor) -> None:
        if not isinstance(loss, torch.Tensor):
            self.value = float(loss)
        elif loss.numel() != 1:
            raise ValueError(f"loss must be one number, not a tensor of shape {tuple(loss.shape)}")
        elif not loss.is_cuda:
            self.value = float(loss.item())
        elif self._collect():
            copy, arrived = loss.detach().to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record(torch.cuda.current_stream(loss.device))
            self._copy = copy, arrived

    def _collect(self) -> bool:
        """Take the copy under way if it has arrived. Returns whether another may start."""
        if self._copy is not None and self._copy[1].query():
            self.value, self._copy = float(self._copy[0].item()), None
        return self._copy is None
