"""A first guess at a rank's speed, for what must be divided before any step has been timed."""

import time

import torch

from paceline.hardware.devices import Device
from paceline.job.peers import Peers

_LEAST_BYTES = 16 << 20
# Less would fit in a GPU's cache, and a pass would take about as long as its launch.
_MOST_BYTES = 512 << 20
# A container's quota shows only over several of its periods.
_SECONDS = 0.4


def of(device: Device, peers: Peers) -> float:
    """Collective. Bytes per second in passes over memory, which is what an update is."""
    room = (device.capacity() - device.allocated()) // 4  # A CPU states none.
    values = torch.ones(
        min(max(room, _LEAST_BYTES), _MOST_BYTES) // 4, dtype=torch.float32, device=device.place
    )
    peers.gather(None)  # Or a rank that came early would time an idle machine.
    passes, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _SECONDS:
        for _ in range(8):
            values.mul_(1.0)
        device.mark().wait()
        passes += 8
    return passes * values.nbytes / seconds
