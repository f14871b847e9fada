"""How much of a device a partition has: NVIDIA's MIG profiles, and AMD's compute partitions."""

import math
import re

from paceline_scheduler.model.accelerators import catalogue
from paceline_scheduler.model.accelerators.catalogue import GIB

# As in 3g.20gb, 1c.3g.20gb for one compute slice of it, or 1g.10gb+me with media engines.
_MIG = re.compile(r"(?:(?P<compute>[1-9])c\.)?(?P<slices>[1-9])g\.(?P<gb>[1-9]\d{0,3})gb")
_AMD_PARTS = {"DPX": 2, "TPX": 3, "QPX": 4, "CPX": 8}
# A MIG instance has about this much less than its name says.
_MIG_RESERVE = GIB / 4


def named_in(text: str) -> str:
    """The partition that a resource's name or a label's value speaks of, if any."""
    if profile := _MIG.search(text):
        return f"MIG {profile[0]}"
    return next((mode for mode in _AMD_PARTS if f"{mode}_NPS" in text.upper()), "")


def share(model: str, partition: str) -> float:
    """Of the whole device's compute."""
    if profile := _MIG.search(partition):
        return min(1, int(profile["compute"] or profile["slices"]) / _mig_slices(model))
    return 1 / _AMD_PARTS.get(partition, 1)


def memory(partition: str, whole: float) -> float:
    """A MIG profile's name says it, which is as well: few may read the parent's memory."""
    if profile := _MIG.search(partition):
        return int(profile["gb"]) * GIB - _MIG_RESERVE
    return whole / _AMD_PARTS.get(partition, 1)


def mig_profile(model: str, instances: int, each: float, whole: float) -> str:
    """The profile of a GPU's equal instances, from their number and their memory.

    A slice of compute comes with an eighth of the memory, or with more where fewer then fit.
    """
    total = _mig_slices(model)
    slices = total // instances
    if whole:
        slices = min(slices, round(each / whole * (8 if total == catalogue.MIG_SLICES else total)))
    return f"MIG {max(1, slices)}g.{math.ceil(each / GIB)}gb"


def _mig_slices(model: str) -> int:
    listed = catalogue.look_up(model)
    return listed.mig_slices if listed else catalogue.MIG_SLICES
