"""What `paceline profile` measured of each model of device, as it is stored for the scheduler.

The ConfigMap is in Paceline's namespace. The command makes it, not the chart, so upgrading or
uninstalling leaves it alone.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

CONFIG_MAP = "paceline-device-profiles"
KEY = "profiles.v1.json"
"""Holds a list of profiles. Fields may be added; any other change needs a new key beside it."""

_TEXTS = ("model", "driver", "device_type", "dtype", "node", "torch_version", "measured_at")
_RATES = ("matmul_flops", "memory_bandwidth", "host_to_device", "device_to_host")


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """The throughput of one model under one driver. Bandwidths are in bytes per second."""

    model: str
    """The name under which the scheduler rates it, which tells a MIG slice from its whole GPU."""
    driver: str = ""
    """The driver's version. Empty if nothing reports one, and for a CPU."""
    device_type: str
    """As torch names it: `cpu`, or `cuda` for both NVIDIA's and AMD's GPUs."""
    dtype: str
    """The type of the matrices: the one that training would use on this device."""
    matmul_flops: float
    memory_bandwidth: float
    """Bytes read plus bytes written, in a copy within the device."""
    host_to_device: float | None = None
    """From pinned memory. A CPU has no such copy."""
    device_to_host: float | None = None
    node: str = ""
    torch_version: str = ""
    measured_at: str = ""
    """RFC 3339 in UTC, so that later times sort later."""


def parse_profiles(text: str | None) -> list[DeviceProfile]:
    """Every profile that can be read. Never raises, since anyone may have edited the text."""
    return [profile for entry in _entries(text) if (profile := read_profile(entry))]


def read_profile(entry: object) -> DeviceProfile | None:
    """None unless the required fields are sound. Other fields that are not count as absent."""
    if not isinstance(entry, dict):
        return None
    fields: dict[str, Any] = {name: entry[name] for name in _TEXTS if _is_text(entry.get(name))}
    fields |= {name: float(entry[name]) for name in _RATES if _is_rate(entry.get(name))}
    try:
        return DeviceProfile(**fields)
    except TypeError:
        return None


def with_profile(text: str | None, profile: DeviceProfile) -> str:
    """The stored text with this profile in place of any for the same model and driver.

    Other entries stay as they are, so an older release keeps what a newer one wrote.
    """
    kept = [
        entry
        for entry in _entries(text)
        if (entry.get("model"), entry.get("driver", "")) != (profile.model, profile.driver)
    ]
    added = {name: value for name, value in asdict(profile).items() if value is not None}
    return json.dumps([*kept, added], indent=1) + "\n"


def _entries(text: str | None) -> list[dict[str, Any]]:
    try:
        data = json.loads(text or "")
    except (ValueError, RecursionError):
        return []
    return [entry for entry in data if isinstance(entry, dict)] if isinstance(data, list) else []


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != "" and value.isprintable()


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 1 <= value < 1e30
