"""The node's network cards and RDMA ports."""

from collections.abc import Iterator
from pathlib import Path

from paceline_agent.collectors import Reading, number
from paceline_core.contract import node

_DIRECTIONS = {"receive": "rx_bytes", "transmit": "tx_bytes"}


def collect(sys: Path) -> Iterator[Reading]:
    for card in _cards(sys):
        # A card that is down, or virtual, reports -1 or cannot be read.
        if (megabits := number(card / "speed") or 0) > 0:
            yield Reading(node.NETWORK_SPEED, megabits * 1e6 / 8, {"device": card.name})
        for direction, file in _DIRECTIONS.items():
            if (count := number(card / "statistics" / file)) is not None:
                labels = {"device": card.name, "direction": direction}
                yield Reading(node.NETWORK_BYTES, count, labels)
    for port in sorted(sys.glob("class/infiniband/*/ports/*")):
        active = (port / "state").read_text().strip().endswith(": ACTIVE")
        gigabits = (number(port / "rate") or 0) if active else 0
        labels = {"device": port.parent.parent.name, "port": port.name}
        yield Reading(node.RDMA_SPEED, gigabits * 1e9 / 8, labels)


def bytes_moved(sys: Path) -> float:
    files = (card / "statistics" / file for card in _cards(sys) for file in _DIRECTIONS.values())
    return sum(number(file) or 0 for file in files)


def _cards(sys: Path) -> list[Path]:
    """Real cards, without bridges and pods' links. A node that is a container has only `eth0`."""
    devices = sorted(sys.glob("class/net/*"))
    real = [device for device in devices if (device / "device").exists()]
    return real or [device for device in devices if device.name.startswith("eth")]
