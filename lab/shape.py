"""The standard shape of the lab. The product never reads it: it must measure the differences."""

from dataclasses import dataclass

SYSTEM = "system"
SYSTEM_TAINT = "node-role.kubernetes.io/control-plane"


@dataclass(frozen=True)
class Limits:
    """None is no limit."""

    cores: float | None = None
    bits_per_second: float | None = None


STANDARD = {
    SYSTEM: Limits(),
    "fast": Limits(0.8, 1e9),
    "medium": Limits(0.4, 1e9),
    "slow": Limits(0.2, 1e9),
    "far": Limits(0.8, 1e8),
}
