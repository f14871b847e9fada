"""What a node's agent sees of its GPUs."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceGroup:
    """A node's GPUs of one model, either all whole or all split by MIG. Each figure is the worst
    device's, and 0 if the driver does not give it."""

    model: str
    count: float = 1
    capability: float = 0
    driver: str = ""
    memory: float = 0
    link: float = 0
    health: float = 1
    memory_errors: float = 0
    mig_instances: float = 0
    """In the whole group."""
    mig_memory: float = 0


@dataclass(frozen=True, slots=True)
class Telemetry:
    """One agent's view of its GPUs."""

    groups: tuple[DeviceGroup, ...] = ()
    lost: int = 0
    """Devices that do not answer, and so are in no group."""
