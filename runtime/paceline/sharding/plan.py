"""Measuring what each rank can hold, and dividing state by that."""

from paceline.balance.ownership import Ownership, targets
from paceline.collectives import communicator
from paceline.collectives.plan import MIB, format_bytes
from paceline.hardware.devices import Device
from paceline.job import speed_probe
from paceline.job.session import Session
from paceline.sampling.memory import free_bytes

_WORTH_TIMING = 16 * MIB
_MOST_LISTED = 16


class Plan(Ownership):
    """The owners of `nbytes` of state. Constructing it is collective."""

    def __init__(self, session: Session, device: Device, nbytes: int, *, taken: float) -> None:
        """Of this rank's free memory, `taken` is needed for other things."""
        peers, speed, links = session.peers, 1.0, [1.0] * session.peers.size
        if nbytes >= _WORTH_TIMING:
            speed = speed_probe.of(device, peers)
            links = communicator.shared(device.is_async).tuner.ports()
        room = free_bytes(device, session.world.local_size) - taken
        self.rooms, speeds = zip(*peers.gather((room, speed)), strict=True)
        super().__init__(targets(nbytes, self.rooms, speeds, links))

    def missing(self) -> float:
        """The bytes by which what has been assigned exceeds the ranks' rooms."""
        return float(sum(max(n - room, 0) for n, room in zip(self.held, self.rooms, strict=True)))

    def __str__(self) -> str:
        return ", ".join(f"{n / max(sum(self.held), 1):.0%}" for n in self.held[:_MOST_LISTED])


def rounded(nbytes: float) -> str:
    return format_bytes(int(nbytes) // MIB * MIB or int(nbytes))
