"""Writes a profile into the ConfigMap that the scheduler reads."""

import asyncio
import random

from paceline_core.contract.device_profiles import CONFIG_MAP, KEY, DeviceProfile, with_profile
from paceline_core.kube import ApiError, Kube, path

_ATTEMPTS = 30


async def store(kube: Kube, namespace: str, profile: DeviceProfile) -> None:
    """A write succeeds only on the version that was read, so concurrent runs lose nothing."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            await _write(kube, namespace, profile)
            return
        except ApiError as error:
            if attempt == _ATTEMPTS or not (error.status == 409 or error.passing):
                raise
        await asyncio.sleep(random.uniform(0, 0.05 * attempt))


async def _write(kube: Kube, namespace: str, profile: DeviceProfile) -> None:
    own = path("configmaps", namespace, CONFIG_MAP)
    if stored := await kube.find(own):
        data = stored.get("data", {})
        await kube.replace(
            own, stored | {"data": data | {KEY: with_profile(data.get(KEY), profile)}}
        )
    else:
        body = {"metadata": {"name": CONFIG_MAP}, "data": {KEY: with_profile(None, profile)}}
        await kube.create(path("configmaps", namespace), body)
