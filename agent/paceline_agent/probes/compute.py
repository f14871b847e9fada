"""Times a short burst of arithmetic, and a copy of memory.

A quota shows nowhere in a node's advertised size. It shows here, as a thread that gets less
processor time than passes on the clock.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median_high

import numpy as np

_SIDE = 192  # three such matrices fit in a core's own cache
_BURST_SECONDS = 0.1
_COPY_BYTES = 8 << 20
# A thread that gets this much of a core is not being held back.
_UNHINDERED = 0.9
_KEPT, _MAX_DOUBTED = 3, 12


@dataclass(frozen=True)
class Burst:
    core_flops: float
    """While the thread was running."""
    usable_cores: float


class Cores:
    """What pods can get, from a series of bursts.

    A hypervisor takes its time in lumps about as long as a burst. One that it cut into shows only
    that the node has at least so much, and would otherwise rank equal nodes by chance.
    """

    def __init__(self) -> None:
        self._believed: deque[float] = deque(maxlen=_KEPT)
        self._doubted: list[float] = []

    @property
    def settled(self) -> bool:
        return len(self._believed) == _KEPT

    @property
    def usable(self) -> float:
        return median_high(self._believed)

    def add(self, cores: float, *, disturbed: bool) -> None:
        self._doubted.append(cores)
        low = disturbed and self.settled and cores <= min(self._believed)
        if low and len(self._doubted) < _MAX_DOUBTED:
            return
        if disturbed and self.settled and not low:
            self._believed.remove(min(self._believed))
        self._believed.append(max(self._doubted) if low else cores)
        self._doubted.clear()


def burst(pod_seconds: Callable[[], float | None]) -> Burst:
    left = np.ones((_SIDE, _SIDE), np.float32)
    right, product = left.copy(), left.copy()
    # A quota lets a thread that was idle run ahead for a moment.
    _multiply(left, right, product, _BURST_SECONDS / 5)
    began, own, pods = time.perf_counter(), time.thread_time(), pod_seconds()
    quickest = _multiply(left, right, product, _BURST_SECONDS)
    pods_after, elapsed = pod_seconds(), time.perf_counter() - began
    granted = (time.thread_time() - own) / elapsed
    together = (pods_after - pods) / elapsed if pods and pods_after else 0
    return Burst(2 * _SIDE**3 / quickest, usable_cores(granted, together, os.cpu_count() or 1))


def usable_cores(granted: float, together: float, online: int) -> float:
    """`granted` is the probe's part of a core, and `together` what all pods used meanwhile.

    If the probe was held back, the node had no more to give: so what it gave is all it has.
    """
    return online if granted >= _UNHINDERED else min(online, max(granted, together))


def memory_bandwidth() -> float:
    """Bytes read and written a second by one core."""
    source, target = np.ones(_COPY_BYTES, np.uint8), np.ones(_COPY_BYTES, np.uint8)
    began = time.thread_time()
    np.copyto(target, source)
    return 2 * _COPY_BYTES / max(time.thread_time() - began, 1e-6)


def _multiply(left: np.ndarray, right: np.ndarray, product: np.ndarray, seconds: float) -> float:
    """Return the time of the quickest product, which nothing interrupted."""
    quickest, last = float("inf"), time.perf_counter()
    end = last + seconds
    while last < end:
        np.matmul(left, right, out=product)
        now = time.perf_counter()
        quickest, last = min(quickest, now - last), now
    return quickest
