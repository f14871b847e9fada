"""A first guess at a rank's speed, for what must be divided before any step has been timed."""

import time

import torch

from paceline.devices import Device
from paceline.peers import Peers

_ELEMENTS = 4 << 20
# A container's quota shows only over several of its periods.
_SECONDS = 0.4


def of(device: Device, peers: Peers) -> float:
    """Collective. Passes per second over memory, which is what an update is."""
    values = torch.ones(_ELEMENTS, dtype=torch.float32, device=device.place)
    peers.gather(None)  # Or a rank that came early would time an idle machine.
    passes, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _SECONDS:
        for _ in range(8):
            values.mul_(1.0)
        device.mark().wait()
        passes += 1
    return passes / seconds
