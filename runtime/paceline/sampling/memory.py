"""How many samples this rank's memory would hold, judged from the steps that it has run."""

import resource
from collections.abc import Sequence
from pathlib import Path

from paceline.balance.shares import UNLIMITED
from paceline.hardware.cgroup import CGROUP, Resident, cgroup_limit, free_memory, resident
from paceline.hardware.devices import Device

USABLE = 0.9
"""The rest is left for fragmentation, and for batches that need more than those seen so far."""


def free_bytes(device: Device, sharers: int) -> float:
    """On a CPU, so many processes share the container's limit."""
    if device.is_async:
        return float(device.capacity() - device.allocated())
    return free_memory(sharers)


def room(*, samples: int, resting: int, peak: int, capacity: int) -> int:
    """The samples that fit in `capacity` bytes, if `samples` took memory from `resting` to `peak`.

    All that a step adds counts as growing with the samples, so the answer errs low.
    """
    if peak <= resting:
        return UNLIMITED
    fits = int(samples * (USABLE * capacity - resting) / (peak - resting))
    return min(max(fits, samples), UNLIMITED)


def presumed_rooms(
    rooms: Sequence[int], has_trained: Sequence[float], capacities: Sequence[int]
) -> list[int]:
    """A rank that has not trained yet may hold as much for each byte as the least of the others."""
    ranks = [*zip(rooms, has_trained, capacities, strict=True)]
    known = [(room, size) for room, trained, size in ranks if trained and room < UNLIMITED]

    def presumed(own: int) -> int:
        each = (room * own // size if own and size else room for room, size in known)
        return max(min(each, default=UNLIMITED), 1)

    return [room if trained else presumed(size) for room, trained, size in ranks]


class Memory:
    """Watches a GPU's memory, or on a CPU this process's part of its container's limit."""

    def __init__(self, device: Device, *, sharers: int, cgroup: Path = CGROUP) -> None:
        self._device = device
        self._largest = 0
        self._peak = 0
        self._resting = 0
        self._before = Resident(0, 0, 0)
        self._room = UNLIMITED
        self._sizes: set[int] = set()
        """The shares that have had their first step."""
        self._disturbed = False
        """Whether the device's peak may come from something other than an ordinary step."""
        self._provisional = False
        """Whether the room rests on such a peak, and so errs low until the next step."""
        limit = cgroup_limit(cgroup)
        self._host_capacity = limit and limit // sharers

    def capacity(self) -> int | None:
        return self._device.capacity() if self._device.is_async else self._host_capacity

    def before_training(self) -> None:
        if self._device.is_async:
            self._resting = self._device.allocated()
        elif self._host_capacity:
            self._before = resident()
            self._resting = sum(self._before)

    def before_pass(self) -> None:
        """The script may have evaluated on larger batches since the last."""
        self._disturbed = True

    def before_step(self) -> None:
        # Only when it must be, since the script may be logging the same figure.
        if self._disturbed and self._device.peak() > self._peak:
            self._device.reset_peak()
        self._disturbed = False

    def after_step(self, samples: int) -> int:
        """The room, given that a step of so many samples has just run."""
        if self._device.is_async:
            peak = self._device.peak()
            # At a new shape, cuDNN and torch.compile try out kernels in all the memory there is.
            self._disturbed = samples not in self._sizes
            self._sizes.add(samples)
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if peak > self._peak or samples > self._largest or self._provisional:
            peak, samples = max(peak, self._peak), max(samples, self._largest)
            self._provisional = self._disturbed
            if not self._provisional:
                self._peak, self._largest = peak, samples
            if capacity := self.capacity():
                self._room = self._room_in(capacity, samples, peak)
        return self._room

    def _room_in(self, capacity: int, samples: int, peak: int) -> int:
        resting = self._resting
        if not self._device.is_async:
            # Neither grows with the share: an embedding table's rows, which are in shared memory,
            # and mapped files, whose pages the kernel takes back when it needs them.
            now = resident()
            resting += max(now.shared - self._before.shared, 0)
            peak -= max(now.files - self._before.files, 0)
        return room(samples=samples, resting=resting, peak=peak, capacity=capacity)
