"""Makes a device seem slower than it is."""

import time

import torch

# The kernel counts cycles, so its seconds are only as right as this clock rate.
_HERTZ = 1.5e9


def delay(device: torch.device, seconds: float) -> None:
    """On a GPU, a kernel spins in the current stream while the host goes on. A CPU sleeps."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * _HERTZ))
    else:
        time.sleep(seconds)
