"""How fast each accelerator trains, with a V100 as 1, until a workload has been measured on it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from paceline_core.contract.device_profiles import DeviceProfile
from paceline_scheduler.model.accelerators import catalogue, partitions
from paceline_scheduler.model.accelerators.record import (
    EITHER,
    UNKNOWN_GPU,
    Accelerator,
    Basis,
    from_name,
)

# What a V100 is estimated to reach in the profile: about three quarters of its peak arithmetic in
# half precision, and nine tenths of its peak memory bandwidth. This puts profiles on the table's
# scale, so models with and without one can be compared.
_V100_FLOPS, _V100_BANDWIDTH = 90e12, 800e9


class Ratings:
    """Prefers a profile of the model to the catalogue, and the catalogue to a guess."""

    def __init__(self, profiles: Iterable[DeviceProfile] = ()) -> None:
        self._profiles: dict[tuple[str, str], list[DeviceProfile]] = {}
        for profile in profiles:
            device = from_name(profile.model)
            if profile.device_type != "cpu" and device.model != UNKNOWN_GPU:
                self._profiles.setdefault((device.model, device.partition), []).append(profile)

    def rated(self, accelerator: Accelerator, whole_memory: float = 0) -> Accelerator:
        """A replica is rated as if all the others were busy, since any may be."""
        model, partition = from_name(accelerator.model).model, accelerator.partition
        share = partitions.share(model, partition)
        if score := self._measured(model, partition, accelerator.driver):
            rating, basis = score, Basis.MEASURED
        elif score := self._measured(model, "", accelerator.driver):
            rating, basis = score * share, Basis.MEASURED
        elif listed := catalogue.look_up(model):
            rating, basis = listed.rating * share, Basis.TABLE
        else:
            memory = whole_memory or accelerator.memory / share
            rating, basis = catalogue.guess(accelerator.capability, memory) * share, Basis.GUESS
        return replace(accelerator, rating=rating / accelerator.replicas, basis=basis)

    def _measured(self, model: str, partition: str, driver: str) -> float | None:
        """Under this driver, or else the latest under any. Training is bound by arithmetic and by
        memory in about equal parts, so the two count equally."""
        if not (profiles := self._profiles.get((model, partition))):
            return None
        best = max(profiles, key=lambda profile: (profile.driver == driver, profile.measured_at))
        return math.sqrt(best.matmul_flops / _V100_FLOPS * best.memory_bandwidth / _V100_BANDWIDTH)


@lru_cache(maxsize=1024)
def rating(name: str) -> float:
    """From the name alone, as for a model that a workload ran on and the cluster no longer has."""
    known = from_name(name)
    return min(Ratings().rated(replace(known, model=m)).rating for m in known.model.split(EITHER))
