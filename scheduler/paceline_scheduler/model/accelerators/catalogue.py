"""What is known of each GPU model before any is measured.

The ratings are estimates for mixed-precision training, with a V100 as 1. They follow the makers'
figures for arithmetic and memory bandwidth, and are not measurements.
"""

import re
from functools import lru_cache
from typing import NamedTuple

GIB = 2**30
MIG_SLICES = 7


class Datasheet(NamedTuple):
    """A row of the catalogue."""

    rating: float
    gibibytes: float
    """About what the driver reports. Of the smallest variant, unless the row names another."""
    capability: float = 0
    mig_slices: int = MIG_SLICES


# The first whose words all occur in the name wins.
_MODELS = {
    "GB300": Datasheet(13.0, 277, 10.3),
    "B300": Datasheet(12.0, 268, 10.3),
    "GB200": Datasheet(12.0, 184, 10.0),
    "B200": Datasheet(11.0, 179, 10.0),
    "GB10": Datasheet(0.9, 119, 12.1),
    "GH200": Datasheet(6.5, 95, 9.0),
    "H200": Datasheet(6.5, 140, 9.0),
    "H100 PCIE": Datasheet(4.2, 79.6, 9.0),
    "H100 NVL": Datasheet(5.5, 93, 9.0),
    "H100": Datasheet(5.5, 79.6, 9.0),
    "H800": Datasheet(5.5, 79.6, 9.0),
    "H20": Datasheet(1.8, 95, 9.0),
    "PRO 6000": Datasheet(3.6, 95, 12.0, mig_slices=4),
    "A100 80GB": Datasheet(2.4, 80, 8.0),
    "A100": Datasheet(2.4, 40, 8.0),
    "A800 80GB": Datasheet(2.4, 80, 8.0),
    "A800": Datasheet(2.4, 40, 8.0),
    "5090": Datasheet(3.2, 31.8, 12.0),
    "4090": Datasheet(2.2, 24, 8.9),
    "L40S": Datasheet(2.2, 45, 8.9),
    "6000 ADA": Datasheet(2.0, 48, 8.9),
    "L40": Datasheet(1.6, 45, 8.9),
    "A6000": Datasheet(1.3, 48, 8.6),
    "A40": Datasheet(1.2, 45, 8.6),
    "A30": Datasheet(1.2, 24, 8.0, mig_slices=4),
    "3090": Datasheet(1.2, 24, 8.6),
    "A5000": Datasheet(1.0, 24, 8.6),
    "V100 32GB": Datasheet(1.0, 32, 7.0),
    "V100": Datasheet(1.0, 16, 7.0),
    "V100S": Datasheet(1.1, 32, 7.0),
    "A10": Datasheet(0.9, 22.5, 8.6),
    "A10G": Datasheet(0.8, 22.5, 8.6),
    "L4": Datasheet(0.7, 22.5, 8.9),
    "2080": Datasheet(0.65, 8, 7.5),
    "P100 12GB": Datasheet(0.5, 12, 6.0),
    "P100": Datasheet(0.5, 16, 6.0),
    "T4": Datasheet(0.4, 15, 7.5),
    "T4G": Datasheet(0.4, 15, 7.5),
    "1080": Datasheet(0.35, 8, 6.1),
    "1070": Datasheet(0.25, 8, 6.1),
    "P4": Datasheet(0.2, 7.5, 6.1),
    "K80": Datasheet(0.15, 11.2, 3.7),
    "MI355X": Datasheet(11.0, 288),
    "MI350X": Datasheet(10.0, 288),
    "MI325X": Datasheet(6.0, 256),
    "MI300X": Datasheet(5.5, 192),
    "MI300A": Datasheet(4.5, 128),
    # Each of the two dies of an MI250 is a device of its own.
    "MI250X": Datasheet(1.5, 64),
    "MI250": Datasheet(1.4, 64),
    "MI210": Datasheet(1.4, 64),
    "MI100": Datasheet(1.1, 32),
    "W7900": Datasheet(1.0, 45),
    "7900": Datasheet(1.0, 20),
    "V520": Datasheet(0.25, 8),
}
# The rating that a GPU of 32 GiB would have, from each compute capability on.
_GENERATIONS = {10: 3.0, 9: 2.5, 8.9: 1.5, 8: 1.2, 7: 0.9, 6: 0.7, 0: 0.3}
_USUAL_GIB, _LARGE_GIB = 24, 80


@lru_cache(maxsize=1024)
def look_up(model: str) -> Datasheet | None:
    words = set(re.findall(r"[A-Z0-9]+", model.upper()))
    return next((row for name, row in _MODELS.items() if words >= set(name.split())), None)


def guess(capability: float, memory: float) -> float:
    """A rating for a model that is not listed. Within a generation, faster GPUs have more memory.

    Either figure may be 0 for unknown, and is then taken to be usual for the other.
    """
    if not capability and not memory:
        return 1
    gibibytes = memory / GIB or (_LARGE_GIB if capability >= 9 else _USUAL_GIB)
    capability = capability or (9 if gibibytes >= _LARGE_GIB else 8)
    generation = next(rating for since, rating in _GENERATIONS.items() if capability >= since)
    return generation * float((gibibytes / 32) ** 0.75)
