"""Counts the GPUs that a trainer gets through resource claims, to start a process for each."""

from contextlib import suppress
from urllib.parse import quote

from paceline_core import pods
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.gpu_resources import DRA_DRIVERS
from paceline_core.kube import Kube, path
from paceline_core.pods import Json

_GROUP = "resource.k8s.io/v1"


class UnusableError(Exception):
    """A claim cannot serve the job, or an object that it needs does not exist."""


async def claimed_gpus(kube: Kube, namespace: str, spec: TrainingJobSpec) -> int:
    """Where a claim leaves the number open, the least that it may come to."""
    total = 0
    for source, request_name in _used(spec.template.to_json()["spec"]):
        for request in await _requests(kube, namespace, source):
            if request_name in (None, request["name"]):
                total += await _gpus(kube, request)
    return total


def _used(pod: Json) -> list[tuple[Json, str | None]]:
    """The pod's claims that the trainer names, each with the one request that it takes of it."""
    with suppress(LookupError, TypeError, AttributeError):  # the API server will name the mistake
        sources = {each["name"]: each for each in pod.get("resourceClaims", ())}
        named = pods.trainer_of(pod).get("resources", {}).get("claims", ())
        return [(sources[each["name"]], each.get("request")) for each in named]
    return []


async def _requests(kube: Kube, namespace: str, source: Json) -> list[Json]:
    template = source.get("resourceClaimTemplateName")
    kind = "ResourceClaimTemplate" if template else "ResourceClaim"
    name = str(template or source.get("resourceClaimName"))
    if (found := await _find(kube, f"{kind.lower()}s", namespace, name)) is None:
        if await kube.find(f"/apis/{_GROUP}") is None:
            return []
        raise UnusableError(f"the {kind} {name} does not exist")
    claim = found["spec"]["spec"] if template else found["spec"]
    return list(claim.get("devices", {}).get("requests", ()))


async def _gpus(kube: Kube, request: Json) -> int:
    counts: list[int] = []
    for option in request.get("firstAvailable") or [request["exactly"]]:
        name = option["deviceClassName"]
        if (device_class := await _find(kube, "deviceclasses", None, name)) is None:
            raise UnusableError(f"the DeviceClass {name} does not exist")
        # A class says which driver it is for only in its selectors.
        is_gpu = any(driver in str(device_class["spec"]) for driver in DRA_DRIVERS)
        counts.append(option.get("count", 1) if is_gpu else 0)
    return min(counts)


async def _find(kube: Kube, resource: str, namespace: str | None, name: str) -> Json | None:
    return await kube.find(path(resource, namespace, quote(name, safe=""), group=_GROUP))
